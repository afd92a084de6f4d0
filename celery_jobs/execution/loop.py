"""One event loop per process, on a thread of its own, for `async def` jobs.

It lasts between jobs, so connections and sessions that are bound to it can too.
"""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

from billiard.pool import soft_timeout_sighandler
from celery.app import app_or_default
from celery.exceptions import SoftTimeLimitExceeded

SIGNAL_SECONDS = 0.8

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="jobs-async", daemon=True).start()
        return _loops[pid]


def _is_running_on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


async def _guarded(
    work: Awaitable[Any], timeout: float | None, app: Any, stoppers: list[Any]
) -> tuple[Any, BaseException | None]:
    """SystemExit would stop the loop for every job on it, so errors are returned, not raised."""
    task = asyncio.current_task()
    timed_out: list[bool] = []
    assert task
    app.set_current()  # Celery keeps it per thread.

    def time_out() -> None:
        if not timed_out:
            timed_out.append(True)
            task.cancel()

    stoppers.append(time_out)
    timer = asyncio.get_running_loop().call_later(timeout, time_out) if timeout else None
    try:
        return await work, None
    except asyncio.CancelledError as cancelled:
        error = SoftTimeLimitExceeded(timeout) if timed_out else RuntimeError("It was cancelled")
        return None, error.with_traceback(cancelled.__traceback__)
    except BaseException as error:
        return None, error
    finally:
        if timer:
            timer.cancel()


def resolve(value: Any, timeout: float | None = None) -> Any:
    """Wait for a coroutine, in a copy of the caller's context. Other values pass through."""
    if not inspect.iscoroutine(value):
        return value
    loop = _loop()
    if _is_running_on(loop):
        value.close()
        raise RuntimeError(
            "An async job cannot run another in place; dispatch it, or await handle()"
        )
    if timeout and signal.getsignal(signal.SIGUSR1) is soft_timeout_sighandler:
        # Prefork's signal is due at the same moment, and must not land in the retry that follows.
        timeout += SIGNAL_SECONDS
    stoppers: list[Any] = []
    future: Future[Any] = asyncio.run_coroutine_threadsafe(
        _guarded(value, timeout, app_or_default(), stoppers), loop
    )
    try:
        result, error = future.result()
    except SoftTimeLimitExceeded:
        # The pool's signal. The attempt lasts as long as its code does: if that blocks the loop,
        # the hard limit has to find it still running.
        loop.call_soon_threadsafe(lambda: [stop() for stop in stoppers])
        result, error = future.result()
    finally:
        future.cancel()  # If a signal has ended the wait.
    if error:
        raise error
    return result
