"""A Redis broker that refuses writes for a while, which would end Celery's worker for good."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: Its disk or memory is full, it has become a replica, it lacks replicas, or a script holds it up.
#: redis-py turns some codes into classes, and drops them from the text.
_PASSING = re.compile(
    r"\b(MISCONF|OutOfMemoryError|ReadOnlyError|MasterDownError|UNBLOCKED|NOREPLICAS|BUSY)\b"
)
PAUSE_SECONDS = 0.5


@contextmanager
def reconnecting() -> Iterator[None]:
    """Raise such a refusal as a lost connection, which Celery outlasts."""
    try:
        yield
    except Exception as error:
        kind = type(error)
        if kind.__module__ != "redis.exceptions" or not _PASSING.search(f"{kind.__name__} {error}"):
            raise
        time.sleep(PAUSE_SECONDS)
        raise ConnectionError(f"Redis is unavailable: {error}") from error
