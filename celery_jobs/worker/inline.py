"""`process()`: the worker's intake, request and finishing step, on the calling thread."""

import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.exceptions import TaskRevokedError
from celery.utils.nodenames import anon_nodename
from celery.worker.strategy import hybrid_to_proto2

from celery_jobs.runtime import Runtime
from celery_jobs.storage import Listable
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.transport.claims import Claims
from celery_jobs.transport.message import StoredMessage
from celery_jobs.worker import intake, request
from celery_jobs.worker.delivery import Delivery


def process(runtime: Runtime, limit: int, queues: Iterable[str] | None) -> int:
    settings = runtime.settings
    claims = Claims(runtime.storage, settings.lease, settings.task_failures)
    if queues is None:
        stored = claims.storage.queues() if isinstance(claims.storage, Listable) else ()
        queues = dict.fromkeys([*runtime.app.amqp.queues, *stored])
    names = deque(queues)
    ran, reap = 0, True
    try:
        # One job at a time: what is not claimed stays free for workers, and in priority order.
        while ran < limit and (jobs := claims.take(list(names), 1, -MAX_PRIORITY, reap)):
            names.rotate(-1)
            reap = False
            ran += run_inline(StoredMessage(jobs[0], claims), runtime)
    finally:
        claims.release(pinned_too=True)
        claims.flush()
    return ran


def run_inline(message: Any, runtime: Runtime) -> bool:
    """Return whether it ran: a cancelled, expired or unreadable job does not."""
    app, delivery = runtime.app, Delivery.of(message, runtime)
    message.accept = runtime.accept
    try:
        intake.admit(message, delivery, app.tasks)
        request.prepare(delivery.task, runtime)
        job = delivery.task.Request(message, app=app, hostname=anon_nodename(), **_options(message))
    except Exception as error:
        intake.refuse(message, delivery, error)
        return False
    try:
        job.execute_using_pool(_ThisThread)
    except TaskRevokedError:
        return False
    return not delivery.interrupted


def _options(message: Any) -> dict[str, Any]:
    if not isinstance(message.payload, dict):
        return {}
    converted = hybrid_to_proto2(message, message.payload)
    return dict(zip(("body", "headers", "decoded", "utc"), converted, strict=True))


class _ThisThread:
    @staticmethod
    def apply_async(
        target: Any, args: Any, accept_callback: Any, callback: Any, error_callback: Any, **_: Any
    ) -> None:
        accept_callback(os.getpid(), time.monotonic())
        try:
            report = target(*args)
        except BaseException as error:
            error_callback(ExceptionInfo())
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        else:
            callback(report)
