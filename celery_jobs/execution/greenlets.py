"""Runs sync code, such as Celery's tracer, on an event loop's thread without holding up the loop.

The code has a greenlet, and where it would block, it switches to the asyncio task that runs it.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from greenlet import getcurrent, greenlet

#: A new greenlet costs as much as Celery's tracer does, so this many are kept for later jobs.
MAX_IDLE = 1000
#: For the library's own blocking calls. Each may hold a connection.
THREADS = 8


class _Host(greenlet):
    def run(self, function: Callable[[], None]) -> None:
        assert self.parent
        while True:
            function()
            del function
            function = self.parent.switch(None)


_idle: list[_Host] = []


async def run(function: Callable[[], None]) -> None:
    """Call the function in this task's context. Only one event loop in a process may use this."""
    host = _idle.pop() if _idle else _Host()
    host.gr_context = getcurrent().gr_context
    awaitable = host.switch(function)
    while awaitable is not None:
        try:
            result = await awaitable
        except BaseException as error:
            awaitable = host.throw(type(error), error, error.__traceback__)
        else:
            awaitable = host.switch(result)
    if len(_idle) < MAX_IDLE:
        host.gr_context = None
        _idle.append(host)


def is_hosted() -> bool:
    """Whether the caller is code that `run` has called, and so may use `wait`."""
    return type(getcurrent()) is _Host


def wait[T](awaitable: Awaitable[T]) -> T:
    task: Any = getcurrent().parent
    result: T = task.switch(awaitable)
    return result


def off_loop[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function that blocks. Other jobs run meanwhile, so the caller must hold no lock."""
    return wait(on_a_thread(function, *args)) if is_hosted() else function(*args)


async def on_a_thread[T](function: Callable[..., T], *args: Any) -> T:
    call = _threads().submit(contextvars.copy_context().run, function, *args)
    return await asyncio.wrap_future(call)


@cache
def _threads() -> ThreadPoolExecutor:
    """Not the loop's own, which jobs may keep busy."""
    return ThreadPoolExecutor(THREADS, "jobs-blocking")
