"""Concludes an attempt before `task_postrun`, so that a Job's callbacks and `failed()` still have
what `task_prerun` set up: a tenant's schema, a trace, a database session."""

import sys
from collections.abc import Callable
from typing import Any

from celery import states
from celery.exceptions import Reject
from celery.signals import task_postrun

from celery_jobs.execution.attempt import Attempt, current_attempt

#: Takes the exception that ended the attempt, or None.
type Conclude[T] = Callable[[BaseException | None], T]


def early[T](attempt: Attempt, conclude: Conclude[T]) -> Conclude[T]:
    """Call this before the tracer, and what it returns after it. `conclude` then runs once."""
    if not task_postrun.receivers:  # Nothing will be torn down.
        return conclude
    results: list[T] = []
    handling = sys.exc_info()[1]

    def once(exc: BaseException | None) -> T:
        if not results:
            results.append(conclude(exc))
        return results[0]

    def before_postrun(state: str | None, value: Any) -> None:
        escaping = sys.exc_info()[1]  # The tracer sends the signal from a `finally`.
        if escaping is handling:
            once(None if state == states.SUCCESS else value)
        elif isinstance(escaping, Exception) and not isinstance(escaping, Reject | MemoryError):
            once(escaping)  # The others leave the tracer, and count as a crash.

    attempt.before_postrun = before_postrun
    _listen_first()
    return once


def _on_postrun(task_id: str, state: str | None, retval: Any, **_: Any) -> None:
    attempt = current_attempt.get()
    if attempt and attempt.id == task_id and (call := attempt.before_postrun):
        attempt.before_postrun = None
        call(state, retval)


def _listen_first() -> None:
    """Receivers are called in the order of the list, and Celery has no way to ask for a place."""
    if task_postrun.receivers[0][1] is not _on_postrun:
        task_postrun.connect(_on_postrun, weak=False)
        with task_postrun.lock:
            receivers = task_postrun.receivers
            receivers[:] = sorted(receivers, key=lambda entry: entry[1] is not _on_postrun)
            task_postrun.sender_receivers_cache.clear()
