"""Runs a child's async Jobs, many at once, beside the thread that claims and runs sync ones."""

import asyncio
import contextvars
import gc
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from celery_jobs.execution import django_connections, greenlets
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.loop import shared_loop
from celery_jobs.execution.loop_activity import LoopActivity
from celery_jobs.runtime import Runtime
from celery_jobs.worker.request import Request

logger = logging.getLogger(__name__)

#: At Python's default of 2,000, the collector keeps walking the objects of the jobs in flight.
YOUNG_OBJECTS = 30_000
#: The methods that Celery's tracer calls around a task.
_HOOKS = ("__call__", "before_start", "on_success", "on_retry", "on_failure", "after_return")


class AsyncJobs:
    def __init__(
        self,
        runtime: Runtime,
        activity: LoopActivity,
        run: Callable[[Attempt, int], None],
        on_end: Callable[[], None],
    ) -> None:
        """`run` takes an attempt through Celery's tracer. It and `on_end` run off this thread."""
        #: Those that have been added and have not ended, each with its slot.
        self.attempts: dict[Attempt, int] = {}
        self._run, self._on_end = run, on_end
        young, *older = gc.get_threshold()
        gc.set_threshold(young and max(young, YOUNG_OBJECTS), *older)
        self._loop = shared_loop()
        self._loop.activity = activity
        self._loop.call_soon_threadsafe(runtime.app.set_current)
        self._threads = ThreadPoolExecutor(runtime.settings.async_concurrency, "jobs-async")
        #: Each job begins with what `worker_process_init` has put in context variables.
        self._context = contextvars.copy_context()
        self._added: deque[Attempt] = deque()
        self._is_start_scheduled = False
        #: The loop itself holds its tasks only weakly.
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}

    def add(self, attempt: Attempt, slot: int) -> None:
        self.attempts[attempt] = slot
        self._added.append(attempt)
        if not self._is_start_scheduled:
            self._is_start_scheduled = True
            self._loop.call_soon_threadsafe(self._start_added)

    def _start_added(self) -> None:
        """Start the added jobs. This runs on the event loop, so none starts while it is blocked."""
        self._is_start_scheduled = False
        while self._added:
            attempt = self._added.popleft()
            context = self._context.copy()
            if _needs_thread(attempt.task):
                self._threads.submit(context.run, self._run_to_end, attempt)
            else:
                context.run(current_attempt.set, attempt)
                work = greenlets.run(partial(self._run_to_end, attempt))
                self._tasks[attempt] = self._loop.create_task(work, context=context)

    def _run_to_end(self, attempt: Attempt) -> None:
        try:
            self._run(attempt, self.attempts[attempt])
        except Exception:
            logger.exception("Running %r failed outside its own code", attempt)
        finally:
            self._tasks.pop(attempt, None)
            del self.attempts[attempt]
            self._on_end()


@cache
def _needs_thread(task: Any) -> bool:
    """Whether the project's own sync code runs around the job, where it might block or keep state
    by thread. Django's does: its connections belong to a thread that has no event loop."""
    return (
        django_connections.is_in_use()
        or not all(layer.is_async for layer in task.middleware_layers)
        or not all(
            getattr(type(task), name).__module__.startswith("celery.app.") for name in _HOOKS
        )
        or task.Request is not Request
    )
