"""`JobContext`: what a running Job knows about itself."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery_jobs.errors import NotInJob
from celery_jobs.execution import loop
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Record, Storage

logger = logging.getLogger(__name__)

OnSuccess = Callable[["JobContext"], object]
OnFailure = Callable[["JobContext", BaseException | None], object]


class JobContext:
    """Each callback has one slot per attempt: the last call wins, and None clears it.

    At most one of them is called, before the storage is updated.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._request = attempt, attempt.request
        self._callbacks: dict[str, Callable[..., object] | None] = {}
        self.task: Any = attempt.task
        #: Counted from 1.
        self.attempt: int = attempt.request.retries + 1
        self.max_attempts: int | None = attempt.task.max_attempts
        #: The name of the worker, or of the process that called `process()`.
        self.worker: str = attempt.request.hostname

    @cached_property
    def job(self) -> QueuedJob:
        request, now = self._request, time.time()
        record = self._attempt.job or Record(
            0, request.id, self.task.name, self.task.app.conf.task_default_queue,
            (request.delivery_info or {}).get("priority") or 0, "running", request.retries, 0,
            False, False, None, now, now, None, self._attempt.history, b"",
        )  # fmt: skip
        args, kwargs, _ = self._attempt.packed or (request.args, request.kwargs, None)
        return QueuedJob.in_hand(record, runtime_of(self.task.app), args, kwargs)

    @property
    def queue(self) -> str:
        return self.job.queue

    @property
    def storage(self) -> Storage:
        return runtime_of(self.task.app).storage

    def on_success(self, callback: OnSuccess | None) -> None:
        self._set("completed", callback)

    def on_temporary_failure(self, callback: OnFailure | None) -> None:
        """For when this attempt fails and another will follow."""
        self._set("retry", callback)

    def on_failure(self, callback: OnFailure | None) -> None:
        """For when this attempt fails and the job joins the failed jobs."""
        self._set("failed", callback)

    def _set(self, kind: str, callback: Callable[..., object] | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"A callback is a function or None, not a {type(callback).__name__}")
        self._callbacks[kind] = callback

    def _fire(self, kind: str) -> None:
        callback, self._callbacks = self._callbacks.get(kind), {}
        if callback:
            error = None if self._attempt.reported else self._attempt.error
            call_hook(self.task, callback, self, *([] if kind == "completed" else [error]))


def context() -> JobContext:
    """The context of the Job that is running on this thread or asyncio task."""
    attempt = current_attempt.get()
    if attempt is None or attempt.task is None:
        raise NotInJob("No Job is running here; for a test, run the Job with .apply() or process()")
    attempt.context = found = attempt.context or JobContext(attempt)
    return found


def call_hook(task: Any, hook: Callable[..., object], *args: Any) -> None:
    try:
        loop.resolve(hook(*args))
    except Exception:
        logger.exception("A callback of %s raised; the job's outcome stands", task.name)


def call_failed_hook(
    task: Any, job: Record, line: str, exc: BaseException, args: Any, kwargs: Any
) -> None:
    """`Job.failed` gets the job as it is about to be stored."""
    if task.has_failed_hook:
        failed = job._replace(state="failed", failed_at=time.time(), errors=job.errors + line)
        call_hook(
            task, task.failed, exc, QueuedJob.in_hand(failed, runtime_of(task.app), args, kwargs)
        )
