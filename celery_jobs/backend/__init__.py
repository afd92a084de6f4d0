"""The failed-job result backend: a layer over whichever backend the app has, or none.

It notes the exception that ends a task, also under `ignore_result`, for the worker to store with
the task's message. Beneath it lie the layers that encrypt what the backend keeps.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from celery.backends.base import Backend, DisabledBackend
from kombu.exceptions import EncodeError

from celery_jobs.backend.sealed_chords import SealedChords
from celery_jobs.backend.store import ResultStore
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.conversion import to_plain
from celery_jobs.definition.retries import is_job
from celery_jobs.execution import eager, greenlets
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.runtime import runtime_of


def protect(backend: Any) -> Any:
    """Add the layer to a backend object."""
    if isinstance(backend, Backend) and not isinstance(backend, FailedJobBackend):
        cls: Any = type(backend)
        backend.__class__ = _layered(cls)
    return backend


@cache
def _layered(cls: Any) -> type:
    return type(cls.__name__, (FailedJobBackend, cls), {"__module__": cls.__module__, "base": cls})


def _restore(rebuild: Any, *args: Any) -> Any:
    return protect(rebuild(*args))


def _attempt_of(task_id: str) -> Attempt | None:
    attempt = current_attempt.get()
    return attempt if attempt and attempt.id == task_id else None


def _ending(record: Callable[..., Any], task_id: str, *args: Any, **kwargs: Any) -> Any:
    """Record a task's final state. What that writes and sends goes with the attempt's outcome."""
    if not (attempt := _attempt_of(task_id)):
        return record(task_id, *args, **kwargs)
    attempt.is_ending = True
    try:
        if greenlets.is_hosted() and _would_block(record, attempt):
            return greenlets.off_loop(lambda: _rebound(record, attempt)(task_id, *args, **kwargs))
        return record(task_id, *args, **kwargs)
    finally:
        attempt.is_ending = False


def _would_block(record: Any, attempt: Attempt) -> bool:
    """Whether recording a state may wait for a server. A chord's member always has to."""
    backend = record.__self__
    is_deferred = attempt.task.ignore_result or isinstance(backend, ResultStore | DisabledBackend)
    is_in_chord = attempt.request is not None and attempt.request.chord
    return backend is attempt.task.backend and bool(is_in_chord or not is_deferred)


def _rebound(record: Any, attempt: Attempt) -> Any:
    """Celery gives each thread a backend object of its own."""
    return partial(record.__func__, attempt.task.backend)


class FailedJobBackend(SealedChords):
    base: type

    def mark_as_failure(
        self,
        task_id: str,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Celery calls this while handling the exception, but passes a stand-in for one that it
        # cannot pickle.
        raised = sys.exc_info()[1] or exc
        if getattr(request, "is_eager", False):
            eager.keep_failure(runtime_of(self.app), request, raised)
        elif (attempt := _attempt_of(task_id)) and (attempt.is_running or not attempt.is_job):
            attempt.error, attempt.retry_in = raised, None
            # The task has failed after all, so its chain stops here. Its retry still counts.
            attempt.follow_ups = [job for job in attempt.follow_ups if job.id == task_id]
        record = super().mark_as_failure
        return _ending(record, task_id, exc, traceback, request, *args, **kwargs)

    def mark_as_retry(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        return _ending(super().mark_as_retry, task_id, *args, **kwargs)

    def mark_as_revoked(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        return _ending(super().mark_as_revoked, task_id, *args, **kwargs)

    def mark_as_done(
        self, task_id: str, result: Any, request: Any = None, *rest: Any, **kwargs: Any
    ) -> Any:
        record = super().mark_as_done
        try:
            return _ending(record, task_id, result, request, *rest, **kwargs)
        except EncodeError as error:
            if not is_job(self.app.tasks.get(getattr(request, "task", None))):
                raise
            try:  # A Job may return a record, which is then stored as plain data.
                result = to_plain(result, self.serializer)
            except TypeError:
                raise error from None
        return _ending(record, task_id, result, request, *rest, **kwargs)

    def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        attempt = current_attempt.get()
        if attempt and attempt.packed and attempt.request is request:
            request = copy.copy(request)  # `result_extended` stores the arguments.
            request.args, request.kwargs, _ = attempt.packed
        return super().store_result(task_id, result, state, traceback, request, **kwargs)

    def _call_task_errbacks(self, request: Any, exc: Any, traceback: Any) -> Any:
        request = copy.copy(request)
        request.errbacks = [steps.restored(self.app.tasks, step) for step in request.errbacks]
        return super()._call_task_errbacks(request, exc, traceback)

    def __reduce__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        rebuild, (_, *rest) = super().__reduce__(*args, **kwargs)
        return _restore, (rebuild, self.base, *rest)
