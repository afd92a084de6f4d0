"""Puts middleware around a handler. Each of them may be sync or async."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

lazy from asgiref.sync import sync_to_async

from celery_jobs.execution.awaiting import resolve
from celery_jobs.execution.context import context
from celery_jobs.runtime import find_runtime


class Layer(NamedTuple):
    function: Callable[..., Any]
    is_async: bool


def layers_of(task: Any) -> list[Layer]:
    """From the innermost outwards."""
    runtime = find_runtime(task.app)
    functions = [*(runtime.settings.middleware if runtime else ()), *task.middleware]
    return [
        Layer(one, any(map(inspect.iscoroutinefunction, (one, one.__call__))))
        for one in reversed(functions)
    ]


def call_through(
    layers: Iterable[Layer], handler: Callable[[], Any], is_async: bool, timeout: float | None
) -> Any:
    """`timeout` is for whatever is awaited. A sync handler is stopped by a signal."""
    inner, outer_timeout = handler, timeout if is_async else None
    if not is_async:
        inner = partial(_awaited, inner, timeout)  # A decorator may hide an async function.
    for layer in layers:
        if is_async and not layer.is_async:
            inner = partial(_awaited, inner, outer_timeout)
        elif layer.is_async and not is_async:
            inner = sync_to_async(inner)
        inner, is_async = partial(layer.function, context(), inner), layer.is_async
    # An async layer may return `call_next()` without awaiting it.
    return resolve(_awaited(inner, outer_timeout), outer_timeout)


def _awaited(function: Callable[[], Any], timeout: float | None) -> Any:
    return resolve(function(), timeout)
