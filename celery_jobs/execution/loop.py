"""One event loop per process, on a thread of its own, for `async def` jobs.

It lasts between jobs, so connections and sessions that are bound to it can too.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any

import greenlet

from celery_jobs.execution.attempt import current_attempt
from celery_jobs.execution.loop_activity import BLOCKED_SECONDS, LoopActivity


class Loop(asyncio.EventLoop):
    """Notes which job each step of an asyncio task, and each call on a thread, belongs to."""

    def __init__(self) -> None:
        super().__init__()
        self.activity = LoopActivity()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._step, callback, args, context=context)

    def _step(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        attempt, current = current_attempt.get(), self.activity.current
        current[1] = began = monotonic()
        current[0] = key = attempt.claim.key if attempt else 0
        try:
            callback(*args)
        finally:
            if monotonic() - began > BLOCKED_SECONDS:
                self.activity.note_blockage(key, began)
            current[0] = 0

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        attempt, activity = current_attempt.get(), self.activity
        future = super().run_in_executor(executor, func, *args)
        if attempt and (cell := activity.enter_thread(attempt.claim.key)) is not None:
            future.add_done_callback(lambda _: activity.leave_thread(cell), context=Context())
        return future

    def serve(self) -> None:
        if greenlet.getcurrent().parent:
            _keep_to_this_greenlet(self)
        while True:
            # asyncio lets these stop the loop. The task that raised one has it as its exception.
            with suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()


_loops: dict[int, Loop] = {}
_starting = threading.Lock()


def _keep_to_this_greenlet(loop: Loop) -> None:
    """Under gevent, all threads are greenlets of one, and each would see this loop as its own."""
    own, earlier = greenlet.getcurrent(), greenlet.gettrace()

    def on_switch(event: Any, ends: tuple[Any, Any]) -> None:
        if own in ends:
            asyncio._set_running_loop(loop if ends[1] is own else None)
        if earlier:
            earlier(event, ends)

    greenlet.settrace(on_switch)


def shared_loop() -> Loop:
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = Loop()
            threading.Thread(target=_loops[pid].serve, name="jobs-async", daemon=True).start()
        return _loops[pid]
