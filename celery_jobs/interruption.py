"""Lets a soft time limit through code that catches `Exception`.

Celery raises `SoftTimeLimitExceeded` from a signal handler, so it can appear on any line, and it is
an ordinary `Exception`. Code that a job can call must neither swallow it nor report it as an error
of its own. So each `except Exception` there begins with `reraise(error)`, and `suppress_errors()`
takes the place of `suppress(Exception)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import SerializationError


def reraise(error: object) -> None:
    """Raise the time limit's exception if `error` is one, or is kombu's wrapper around one.

    `__context__` is no evidence: a job may be calling the library from its handler for the limit.
    """
    while isinstance(error, SerializationError) and error.args:
        error = error.args[0]
    if isinstance(error, SoftTimeLimitExceeded):
        raise error


@contextmanager
def suppress_errors() -> Iterator[None]:
    """Ignore any `Exception` but a time limit's."""
    try:
        yield
    except Exception as error:
        reraise(error)
