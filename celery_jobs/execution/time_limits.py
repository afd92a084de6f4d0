"""Stops a job at its time limit: an async one by cancelling it, and a sync one by an exception."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from celery_jobs.execution import django_connections
from celery_jobs.execution.attempt import Attempt, current_attempt

logger = logging.getLogger(__name__)


def limits_of(task: Any, request: Any) -> tuple[float | None, float | None]:
    """The soft limit and the hard one."""
    hard, soft = request.timelimit or (None, None)
    return soft or task.soft_time_limit, hard or task.time_limit


def interrupt_current() -> None:
    """Act on the soft limit, once. A signal that comes after the task's code has ended is late."""
    attempt = current_attempt.get()
    if (
        not attempt
        or not (attempt.is_running or attempt.eager)
        or attempt.is_ending
        or attempt.is_overdue
    ):
        return
    if attempt.is_job and attempt.task.is_async and (time_out := attempt.time_out):
        time_out()  # The attempt lasts as long as its code does, for the hard limit to find.
    else:
        attempt.is_overdue = True
        raise SoftTimeLimitExceeded


class Deadline:
    """Cancels the current asyncio task. Time in which other jobs block the loop does not count."""

    has_passed = False
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        task: asyncio.Task[Any],
        attempt: Attempt | None,
        seconds: float | None,
        connections: Sequence[Any],
    ) -> None:
        self._task: asyncio.Task[Any] | None = task
        self._loop: Any = task.get_loop()
        self._attempt, self._seconds, self._connections = attempt, seconds or 0.0, connections
        if attempt:
            self._outer = attempt.time_out
            attempt.time_out = partial(self._loop.call_soon_threadsafe, self._cancel)
        if seconds:
            self._began = time.monotonic()
            self._timer = self._loop.call_later(seconds, self._check)

    def _check(self) -> None:
        key = self._attempt.claim.key if self._attempt else 0
        if (left := self._seconds - self._loop.activity.seconds_run(key, self._began)) > 0:
            self._timer = self._loop.call_later(left, self._check)
        else:
            self._cancel()

    def _cancel(self) -> None:
        if self._task and not self.has_passed:
            self.has_passed = True
            if self._attempt:
                self._attempt.is_overdue = True
            django_connections.cancel_queries(self._connections)
            self._task.cancel()

    def clear(self) -> None:
        self._task = None
        if self._attempt:
            self._attempt.time_out = self._outer
        if self._timer:
            self._timer.cancel()


def call_with_alarm[T](
    function: Callable[[], T], attempt: Attempt, soft: float | None, hard: float | None
) -> T:
    """`hard` is for where nothing can kill the job, so that this limit has to raise too."""
    if not (first := soft or hard):
        return function()
    if not (hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()):
        if not attempt.task.is_async:
            _warn_once(attempt.name)
        return function()

    def ring(number: int, frame: FrameType | None) -> None:
        if soft and not attempt.is_overdue:
            attempt.is_overdue = True
            raise SoftTimeLimitExceeded
        if hard:
            raise TimeLimitExceeded(hard)

    # The caller may have an alarm of its own, as pytest-timeout does.
    began, (their_delay, their_interval) = time.monotonic(), signal.setitimer(signal.ITIMER_REAL, 0)
    their_handler = signal.signal(signal.SIGALRM, ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, first, max(0.0, (hard or 0) - first))
            return function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, their_handler or signal.SIG_DFL)
        if their_delay:
            left = max(their_delay - (time.monotonic() - began), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, left, their_interval)


@cache
def _warn_once(name: str) -> None:
    logger.warning(
        "The time limit of %s does not apply here: Python can interrupt only the main thread, and "
        "only on Unix. Use a worker, call process() on the main thread, or make the Job async",
        name,
    )
