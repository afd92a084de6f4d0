"""Lets a job's sync side, which is Celery's tracer, wait for the job's coroutine.

On a greenlet, it hands the coroutine to the asyncio task that runs it. On a thread, it sends the
coroutine to the event loop, and meanwhile runs whatever that passes to `sync_to_async`. So Django's
queries use the connection that `task_prerun` prepared, or that holds a test's transaction.
"""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from functools import wraps
from typing import Any

from celery.app import app_or_default
from celery.exceptions import SoftTimeLimitExceeded
lazy from asgiref.current_thread_executor import CurrentThreadExecutor
lazy from asgiref.sync import ThreadSensitiveContext, _restore_context

from celery_jobs.execution import django_connections, greenlets
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.execution.forks import exit_process
from celery_jobs.execution.loop import Loop, shared_loop
from celery_jobs.execution.time_limits import Deadline

#: What a coroutine returned, and what it raised.
type Ended = tuple[Any, BaseException | None]


def resolve(value: Any, timeout: float | None = None) -> Any:
    """Wait for a coroutine. Other values pass through."""
    if not inspect.iscoroutine(value):
        return value
    if greenlets.is_hosted():
        result, error = greenlets.wait(_guarded(value, timeout))
    else:
        result, error = _wait_on_this_thread(value, timeout)
    if error:
        raise error
    return result


def as_sync(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an async hook that Celery calls, and would never await."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return resolve(function(*args, **kwargs))

    return call


def on_own_thread[T](function: Callable[[], T]) -> T:
    """From a coroutine, run the call on the job's own thread, where Django allows its ORM."""
    attempt = current_attempt.get()
    if attempt and attempt.own_thread and isinstance(_running_loop(), Loop):
        return attempt.own_thread.submit(contextvars.copy_context().run, function).result()
    return function()


async def _guarded(
    work: Awaitable[Any], timeout: float | None, connections: Sequence[Any] = ()
) -> Ended:
    task, pid = asyncio.current_task(), os.getpid()
    assert task
    deadline = Deadline(task, current_attempt.get(), timeout, connections)
    result, error = None, None
    try:
        result = await work
    except asyncio.CancelledError as cancelled:
        error = (
            SoftTimeLimitExceeded(timeout)
            if deadline.has_passed
            else RuntimeError("It was cancelled")
        )
        error.with_traceback(cancelled.__traceback__)
    except BaseException as raised:
        error = raised
    if os.getpid() != pid:
        exit_process(error)
    deadline.clear()
    while task.cancelling():  # The task may go on to run the job's callbacks.
        task.uncancel()
    return result, error


def _wait_on_this_thread(work: Coroutine[Any, Any, Any], timeout: float | None) -> Ended:
    if isinstance(running := _running_loop(), Loop):
        work.close()
        raise RuntimeError(
            "An async job cannot run another in place; dispatch it, or await handle()"
        )
    this_thread = CurrentThreadExecutor(None)
    # Django would refuse its ORM on a thread that has a loop, such as that of an async view.
    serving = _serve(
        work,
        timeout,
        None if running else this_thread,
        django_connections.of_this_thread(),
        app_or_default(),
    )
    future = asyncio.run_coroutine_threadsafe(serving, shared_loop())
    try:
        this_thread.run_until_future(future)
        return future.result()
    finally:
        future.cancel()  # If a signal has ended the wait.


async def _serve(
    work: Awaitable[Any],
    timeout: float | None,
    thread: Executor | None,
    connections: list[Any],
    app: Any,
) -> Ended:
    app.set_current()  # Celery keeps it per thread.
    # asgiref hides its locals, such as Django's time zone and language, from other threads.
    _restore_context(contextvars.copy_context())
    async with AsyncExitStack() as stack:
        if thread:
            await stack.enter_async_context(ThreadSensitiveContext(executor=thread))
            stack.enter_context(django_connections.shared(connections))
        if attempt := current_attempt.get():
            stack.callback(setattr, attempt, "own_thread", attempt.own_thread)
            attempt.own_thread = thread
        return await _guarded(work, timeout, connections if thread else ())


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
