"""Reads numbers and names the way people write them in settings and calls."""

import difflib
import inspect
import math
import pkgutil
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from celery_jobs.errors import ConfigurationError

MAX_SECONDS = 100 * 365 * 24 * 3600
MAX_LABEL_CHARACTERS = 255


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def seconds(what: str, value: Any, minimum: float = 0) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not minimum <= number <= MAX_SECONDS:
        raise ConfigurationError(
            f"{what} is {value!r}; use a number of seconds or a timedelta, "
            f"from {minimum:g} seconds to 100 years"
        )
    return number


def integer(what: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if type(value) is int and minimum <= value <= min(maximum, 2**53):
        return value
    number = _number(value)
    if not (minimum <= number <= maximum and number.is_integer()):
        span = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ConfigurationError(f"{what} is {value!r}; use a whole number, {span}")
    return int(number)


def is_label(value: object) -> bool:
    """Whether every storage can index this as a task id, task name or queue name."""
    return isinstance(value, str) and 0 < len(value) <= MAX_LABEL_CHARACTERS and value.isprintable()


def label(what: str, value: Any) -> str:
    text = value.strip() if isinstance(value, str) else value
    if not is_label(text):
        raise bad_label(what, value)
    return str(text)


def bad_label(what: str, value: Any) -> ConfigurationError:
    return ConfigurationError(
        f"{what} is {value!r:.80}; use text of 1 to {MAX_LABEL_CHARACTERS} printable characters"
    )


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)


def middleware(what: str, value: Any) -> tuple[Any, ...]:
    """A list of callables, or of their dotted names."""
    if not isinstance(value, list | tuple):
        raise ConfigurationError(f"{what} is {value!r}; use a list")
    try:
        layers = tuple(
            pkgutil.resolve_name(one.strip()) if isinstance(one, str) else one for one in value
        )
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(
            f"{what} names something that cannot be imported: {error}"
        ) from None
    for layer in layers:
        plain = callable(layer) and not inspect.isclass(layer)
        if not plain or any(map(inspect.iscoroutinefunction, (layer, layer.__call__))):
            raise ConfigurationError(
                f"{what} holds {layer!r}; use a function, or an instance, that takes (context, "
                "call_next) and is not async: call_next() waits for an async job"
            )
    return layers
