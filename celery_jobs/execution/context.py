"""`JobContext`: what a running Job knows about itself."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery_jobs.errors import NotInJob
from celery_jobs.execution import hooks, live
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Storage

MAX_AMOUNT = 2**53
OnSuccess = Callable[["JobContext"], object]
OnFailure = Callable[["JobContext", BaseException | None], object]


class JobContext:
    """Each callback has one slot per attempt: the last call wins, and None clears it.

    At most one of them is called, before the storage is updated.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._callbacks: dict[str, Callable[..., object] | None] = {}
        self.task: Any = attempt.task
        #: Counted from 1.
        self.attempt: int = attempt.request.retries + 1
        self.max_attempts: int | None = attempt.task.max_attempts
        #: The name of the worker, or of the process that called `process()`.
        self.worker: str = attempt.request.hostname

    @cached_property
    def job(self) -> QueuedJob:
        return hooks.queued_job(self._attempt, hooks.record_of(self._attempt))

    @property
    def queue(self) -> str:
        return self.job.queue

    @property
    def storage(self) -> Storage:
        return runtime_of(self.task.app).storage

    def progress(self, done: float, total: float | None = None) -> None:
        """Say how far the job has got. It only notes the figures, so it suits a tight loop."""
        attempt = self._attempt
        attempt.progress = _amount("done", done), None if total is None else _amount("total", total)
        live.watch(attempt)

    def on_success(self, callback: OnSuccess | None) -> None:
        self._set("completed", callback)

    def on_temporary_failure(self, callback: OnFailure | None) -> None:
        """For when this attempt fails and another will follow."""
        self._set("retry", callback)

    def on_failure(self, callback: OnFailure | None) -> None:
        """For when this attempt fails and the job joins the failed jobs."""
        self._set("failed", callback)

    def _set(self, reason: str, callback: Callable[..., object] | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"A callback is a function or None, not a {type(callback).__name__}")
        self._callbacks[reason] = callback

    def _fire(self, reason: str) -> None:
        callback, self._callbacks = self._callbacks.get(reason), {}
        if callback:
            error = None if self._attempt.reported else self._attempt.error
            hooks.call(self.task, callback, self, *([] if reason == "completed" else [error]))


def _amount(what: str, value: Any) -> float:
    if type(value) is int and 0 <= value <= MAX_AMOUNT:
        return value
    if isinstance(value, str | bytes) or not 0 <= (number := float(value)) <= MAX_AMOUNT:
        raise ValueError(f"{what} is {value!r:.80}; use a number from 0 to 2**53")
    return number


def context() -> JobContext:
    """The context of the Job that is running on this thread or asyncio task."""
    attempt = current_attempt.get()
    if attempt is None or attempt.request is None:
        raise NotInJob("No Job is running here; for a test, run the Job with .apply() or process()")
    attempt.context = found = attempt.context or JobContext(attempt)
    return found
