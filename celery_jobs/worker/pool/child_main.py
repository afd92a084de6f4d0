"""How a child of the pool starts and exits, which is as a prefork child does."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
from multiprocessing.process import AuthenticationString  # type: ignore[attr-defined]
from typing import Any, NoReturn

from billiard.common import reset_signals
from celery.concurrency.prefork import process_destructor, process_initializer

from celery_jobs.execution import django_connections
from celery_jobs.execution.forks import exit_process
from celery_jobs.runtime import Runtime
from celery_jobs.worker import termination
from celery_jobs.worker.pool.child import Child
from celery_jobs.worker.pool.relay import Relay
from celery_jobs.worker.pool.slots import SlotTable

logger = logging.getLogger(__name__)


def main(runtime: Runtime, consumer: Any, slots: SlotTable, pipe: Any, relay: Relay) -> NoReturn:
    code: Any = 1
    try:
        _allow_multiprocessing()
        django_connections.close_pools()
        process_initializer(runtime.app, consumer.hostname)
        gc.freeze()  # Each full collection would walk all of the app that it was forked with.
        child = Child(runtime, consumer, slots, pipe, relay, _exit)
        reset_signals()
        termination.obey_only_the_pool(lambda: slots.is_ordered_to_exit, child.stop)
        signal.signal(signal.SIGUSR1, child.on_soft_limit)
        slots.mark_up()
        code = child.serve()
    except SystemExit as exit:
        code = exit.code
    except Exception:
        logger.exception("A child of the pool has failed")
    finally:
        _exit(code)


def _allow_multiprocessing() -> None:
    """billiard has put its own process object where the standard library looks for one."""
    process: Any = multiprocessing.current_process()
    process.daemon = False
    process._config["authkey"] = AuthenticationString(process.authkey)


def _exit(code: int) -> NoReturn:
    try:
        process_destructor(os.getpid(), code)
        # Sentry has a prefork child do this. Its thread would not get to send the last events.
        if sentry := sys.modules.get("sentry_sdk"):
            sentry.flush()
    finally:
        exit_process(SystemExit(code))
