"""What a worker checks as it starts."""

import logging
import os
import pickle
from contextlib import suppress
from typing import Any

from celery.concurrency import prefork

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.job import Job
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import require_full
from celery_jobs.storage.sqlite import SQLiteStorage
from celery_jobs.worker.lease_process import LeaseProcess
from celery_jobs.worker.pool.pool import Pool

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 2.0
_POOLS_WITHOUT_LIMITS = ("celery.concurrency.thread", "celery.concurrency.eventlet")


def own_jobs(app: Any) -> list[Any]:
    return [task for task in app.tasks.values() if isinstance(task, Job) and not task.is_internal]


def check_storage(runtime: Runtime) -> bool:
    """Whether there is a storage to use. An app with only plain tasks works without one."""
    jobs = own_jobs(runtime.app)
    try:
        storage = runtime.lasting_storage
        with suppress(QueueUnavailable):  # The worker waits for it.
            storage.check()
            for task in jobs:
                if task.flow_rules:
                    require_full(storage, f"{task.name}'s {task.flow_rules.features}")
                    runtime.flow_salt  # noqa: B018  (so that a new key can open it from now on)
    except ConfigurationError as error:
        if jobs or runtime.broker is Broker.STORAGE or runtime.settings.database_url:
            raise
        logger.warning("Failed tasks will not be kept. %s", error)
        return False
    return True


def warn_of_storage(runtime: Runtime, consumer: Any) -> None:
    """Log what `doctor` would say of the storage: now, or once the storage answers."""
    with suppress(ConfigurationError):  # `check_storage` has reported it.
        storage = runtime.lasting_storage
        if not (consumer.fetcher and consumer.fetcher.claims.health.is_down):
            with suppress(QueueUnavailable):
                for warning in storage.warnings():
                    logger.warning("%s", warning)
                return
        consumer.timer.call_after(RECHECK_SECONDS, warn_of_storage, (runtime, consumer))


def add_to_banner(runtime: Runtime, pool: str | None, banner: str) -> str:
    """Celery's banner says neither why a pool was picked, nor where jobs are beside a broker."""
    lines = [f"pool: {pool}"] if pool else []
    with suppress(ConfigurationError):
        if (path := runtime.storage_file) and str(path) not in banner:
            lines.append(f"storage: {path}")
    return banner + "[jobs]\n" * bool(lines) + "".join(f"  . {line}\n" for line in lines)


def lease_process(runtime: Runtime, pool: Any) -> LeaseProcess | None:
    """Start one if the pool runs jobs in this process, and another process could take them."""
    storage = runtime.lasting_storage
    is_private = isinstance(storage, SQLiteStorage) and storage.path is None
    if isinstance(pool, prefork.TaskPool | Pool) or is_private or os.name != "posix":
        return None
    try:
        return LeaseProcess(storage, runtime.settings.lease)
    except (pickle.PicklingError, TypeError, OSError) as error:
        logger.warning(
            "On this pool, a job that holds the GIL for all of jobs_lease may run twice, since no "
            "other process can be given the storage: %s",
            error,
        )
        return None


def warn_of_limits(app: Any, pool: Any) -> None:
    names = [task.name for task in own_jobs(app) if task.timeout and not task.is_async]
    if names and type(pool).__module__ in _POOLS_WITHOUT_LIMITS:
        logger.warning(
            "This pool cannot enforce the timeout of %s; use the prefork pool or celery_jobs:Pool",
            ", ".join(sorted(names)),
        )
