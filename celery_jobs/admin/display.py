"""A job as plain data for people to look at. What is encrypted stays hidden unless asked for."""

from datetime import datetime
from typing import Any

from celery_jobs import attempt_errors
from celery_jobs.admin.actions import keys_with_id
from celery_jobs.admin.selection import full_storage
from celery_jobs.encryption.formats import INERT
from celery_jobs.encryption.keys import Keyring
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.errors import JobNotFound, UnreadableMessage
from celery_jobs.message import Message
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record
from celery_jobs.target import Target

MAX_ARGUMENT_CHARACTERS = 20_000
_NO_KEYS = Keyring([])
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def summary(record: Record, runtime: Runtime, reveal: bool = False) -> dict[str, Any]:
    job = QueuedJob.of(record, runtime)
    fields = ("key", "id", "name", "queue", "priority", "state", "attempts", "max_attempts")
    last = attempt_errors.last(record.errors)
    error = next(attempt_errors.read(last, record.id, _keyring(runtime, reveal)), None)
    return {
        **{name: getattr(job, name) for name in fields},
        **{name: iso(getattr(job, name)) for name in ("created_at", "available_at", "failed_at")},
        "error": error and str(error),
    }


def details(target: Target, runtime: Runtime, reveal: bool) -> dict[str, Any]:
    """Return a job's summary, arguments and errors, and the keys of other jobs with its id."""
    if (record := target.latest(full_storage(runtime))) is None:
        raise JobNotFound(f"No stored job has {target}; a completed job is not kept")
    others = [key for key in keys_with_id(runtime, record.id) if key != record.key]
    errors = [
        {**vars(error), "time": iso(error.time)}
        for error in attempt_errors.read(record.errors, record.id, _keyring(runtime, reveal))
    ]
    return {
        **summary(record, runtime, reveal),
        **_payload(record, runtime, reveal),
        "errors": errors,
        "other_keys": others,
    }


def _keyring(runtime: Runtime, reveal: bool) -> Keyring:
    return runtime.settings.keyring if reveal else _NO_KEYS


def _payload(record: Record, runtime: Runtime, reveal: bool) -> dict[str, Any]:
    facts = {"encrypted": False, "in_group": False}
    try:
        message = Message.unpack(record.message)
        facts["encrypted"] = message.content_type == CONTENT_TYPE
        facts["in_group"] = bool(message.headers.get("group"))
        if facts["encrypted"] and not reveal:
            return {**facts, "arguments": HIDDEN}
        args, kwargs, _ = message.payload(runtime.encryption, INERT)
        text = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
    except UnreadableMessage as error:
        text = f"<unreadable: {error}>"
    except Exception:  # A serializer may raise anything.
        text = "<not shown: it is damaged, or in a format that could run code, such as pickle>"
    return {**facts, "arguments": attempt_errors.shorten(text, MAX_ARGUMENT_CHARACTERS)}


def iso(instant: datetime | None) -> str | None:
    return instant and instant.isoformat(timespec="seconds")  # type: ignore[return-value]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next((pair for pair in _UNITS if seconds >= 2 * pair[0]), _UNITS[-1])
    return f"{seconds * 1000:.0f} ms" if 0 < seconds < 1 else f"{seconds / size:.0f} {unit}"


def relative(instant: str | None) -> str:
    """Turns a time as `iso` gives it into words such as "5 min ago" or "in 2 h"."""
    if not instant:
        return ""
    then = datetime.fromisoformat(instant)
    seconds = int((datetime.now(then.tzinfo) - then).total_seconds())
    return f"in {duration(-seconds)}" if seconds < 0 else f"{duration(seconds)} ago"
