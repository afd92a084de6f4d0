"""Which SQLAlchemy transactions belong to the code that is calling.

A context variable holds those that were begun or used in this context. FastAPI runs each
synchronous dependency in a copy of the context that it then discards, so what is begun on one of
AnyIO's worker threads is also filed under the asyncio task that awaits the thread.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

from celery.app import app_or_default

from celery_jobs.execution.attempt import current_attempt
from celery_jobs.publish.transactions import awaiting_task


class Used(Protocol):
    #: The Celery task that last used it on a worker.
    used_by: str | None
    #: Says whether a session that has committed changes since its last use is still in use too.
    has_rival: Callable[[], bool]

    def is_open(self) -> bool: ...


References = tuple["ref[Any]", ...]

_in_context: ContextVar[References] = ContextVar("celery_jobs.transactions", default=())
_by_task: WeakKeyDictionary[asyncio.Task[Any], References] = WeakKeyDictionary()

if hasattr(os, "register_at_fork"):  # A child will never see its parent's transactions commit.
    os.register_at_fork(after_in_child=lambda: _in_context.set(()))


def note_use(transaction: Used) -> None:
    transaction.used_by, transaction.has_rival = _worker_task_id(), bool
    reference, known = ref(transaction), _in_context.get()
    if reference not in known:
        _in_context.set((*_still_open(known), reference))
        if task := _task_awaiting_this_thread():
            _by_task[task] = (*_still_open(_by_task.get(task, ())), reference)


def open_transactions[T: Used](kind: type[T]) -> list[T]:
    task = _running_task() or awaiting_task.get() or _task_awaiting_this_thread()
    found = {one() for one in (*_in_context.get(), *(_by_task.get(task, ()) if task else ()))}
    # What an earlier Celery task left open on this thread is no concern of the present one.
    ours = _worker_task_id()
    return [
        one
        for one in found
        if isinstance(one, kind) and one.is_open() and (not ours or one.used_by in (None, ours))
    ]


def celery_task_id() -> str | None:
    """The id of the Celery task that is running, on a worker or eagerly."""
    task, attempt = app_or_default().current_worker_task, current_attempt.get()
    return task.request.id if task else attempt.id if attempt else None


def _worker_task_id() -> str | None:
    attempt = current_attempt.get()
    return attempt.id if attempt and not attempt.eager else None


def _still_open(references: Iterable[ref[Any]]) -> list[ref[Any]]:
    return [reference for reference in references if (one := reference()) and one.is_open()]


def _running_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _task_awaiting_this_thread() -> asyncio.Task[Any] | None:
    """AnyIO has no public way to ask. It gives the thread the cancel scope in which the task
    waits, or that scope's parent, which several tasks may share."""
    if "anyio" not in sys.modules:
        return None
    module = sys.modules.get("anyio.from_thread") or import_module("anyio.from_thread")
    thread = getattr(module, "threadlocals", None)
    if (scope := getattr(thread, "current_cancel_scope", None)) is None:
        return None
    scopes = tuple(getattr(scope, "_child_scopes", ())) or (scope,)
    return getattr(scopes[0], "_host_task", None) if len(scopes) == 1 else None
