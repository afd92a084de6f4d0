"""When, and how urgently, a job is to run."""

import time
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError

MAX_JOB_PRIORITY = 100


def job_priority(what: str, value: Any) -> int:
    return parsing.integer(what, value, -MAX_JOB_PRIORITY, MAX_JOB_PRIORITY)


def seconds_until(eta: Any, app: Any) -> float:
    """The wait until `eta`. A storage is given a wait, as its clock may differ from this one."""
    try:
        instant = _parse(eta)
        if instant.tzinfo is None:
            instant = maybe_make_aware(instant, app.timezone if app else None)
        return max(0.0, float(instant.timestamp() - time.time()))
    except AttributeError, ValueError, TypeError, OverflowError:
        raise ConfigurationError(f"eta is {eta!r:.80}; use a datetime") from None


def _parse(eta: Any) -> Any:
    try:
        return datetime.fromisoformat(eta)
    except TypeError, ValueError:  # Celery's parser knows more forms, and is far slower.
        return maybe_iso8601(eta)


def has_expired(headers: dict[str, Any]) -> bool:
    return bool((expires := headers.get("expires")) and not seconds_until(expires, None))


def claim_seconds(round_trip: float) -> float:
    """How long the jobs of one claim should take, which is also how long an urgent job, a pause or
    a cancel may have to wait. Far from the storage it is longer, or workers would mostly wait."""
    return min(max(0.025, 4 * round_trip), 0.2)
