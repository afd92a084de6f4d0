"""Reads numbers and names the way people write them in settings and calls."""

import difflib
import inspect
import math
import pkgutil
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from celery_jobs.errors import ConfigurationError

MAX_SECONDS = 100 * 365 * 24 * 3600
MAX_LABEL_CHARACTERS = 255
MAX_BYTES = 2**50
_SIZE = re.compile(r"(.+?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([a-z]*)(?: ago)?")
_UNITS = {
    name: size
    for size, names in {
        0.001: ("ms",),
        1: ("", "s", "sec", "second"),
        60: ("m", "min", "minute"),
        3600: ("h", "hr", "hour"),
        86_400: ("d", "day"),
        604_800: ("w", "week"),
    }.items()
    for name in names
}
_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        return math.nan


def seconds(what: str, value: Any, minimum: float = 0) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not minimum <= number <= MAX_SECONDS:
        raise ConfigurationError(
            f"{what} is {value!r}; use a number of seconds or a timedelta, "
            f"from {minimum:g} seconds to 100 years"
        )
    return number


def duration(what: str, value: Any) -> float:
    """As `seconds`, or text with a unit, such as "7d" or "5 min"."""
    if not isinstance(value, str):
        return seconds(what, value)
    match = _DURATION.fullmatch(value.strip().lower())
    if not (match and (unit := _UNITS.get(match[2]) or _UNITS.get(match[2].removesuffix("s")))):
        raise ConfigurationError(
            f"{what} is {value!r:.80}; use an age such as 90s, 15 min, 2h, 7d or 1w"
        )
    return seconds(what, float(match[1]) * unit)


def flag(what: str, value: Any) -> bool:
    if (found := _FLAGS.get(str(value).strip().lower())) is None:
        raise ConfigurationError(f"{what} is {value!r:.80}; use true or false, or 1 or 0")
    return found


def integer(what: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if type(value) is int and minimum <= value <= maximum and value <= 2**53:
        return value
    number = _number(value)
    if not (minimum <= number <= maximum and number.is_integer()):
        span = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ConfigurationError(f"{what} is {value!r}; use a whole number, {span}")
    return int(number)


def size(what: str, value: Any) -> int:
    """A number of bytes, or text with a unit: "64MB" is 64,000,000, and "64 MiB" 64 * 2**20."""
    number = _number(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        digits, prefix, binary = match.groups()
        if re.fullmatch(r"\d{1,3}(,\d{3})+", digits):
            digits = digits.replace(",", "")
        number = _number(digits)
        if prefix:
            unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
            number = (number * unit + 0.5) // 1
    if not (0 <= number <= MAX_BYTES and number.is_integer()):
        raise ConfigurationError(
            f"{what} is {value!r}; use a whole number of bytes, or text such as '64 MiB', "
            "from 0 to 1024 TiB"
        )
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
        if not callable(layer) or inspect.isclass(layer):
            raise ConfigurationError(
                f"{what} holds {layer!r}; use a function, or an instance, that takes (context, "
                "call_next)"
            )
    return layers
