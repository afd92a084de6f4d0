"""Finds out whether a claimed job has been cancelled, revoked or paused, or has expired.

Celery's own check goes by the task's id, and remembers that id for hours. Here a cancelled or
expired job leaves no mark on a later job with the same id.
"""

from typing import Any

from celery.utils.functional import maybe_list
from celery.worker import state

from celery_jobs import timing
from celery_jobs.control import applied_revoke
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.storage import FullStorage, Record
from celery_jobs.worker.claims import Claims


def reason_to_stop(attempt: Attempt, claims: Claims) -> Cause | None:
    record = attempt.record
    assert record
    if record.cancelled or (claims.cancelled and record.claim in claims.cancelled):
        return Cause.CANCELLED
    if record.id in state.revoked and (cause := _after_revoke(attempt, record, claims)):
        return cause
    if attempt.message is not None:  # The messages of a bulk call's members are read later.
        fields = attempt.message.headers
        if "task" not in fields and isinstance(attempt.message.payload, dict):
            fields = attempt.message.payload  # Celery's protocol 1.
        if state.revoked_stamps and has_revoked_stamp(fields):
            return Cause.CANCELLED
        if (expires := fields.get("expires")) and not timing.seconds_until(
            expires, attempt.runtime.app
        ):
            return Cause.EXPIRED
    if record.queue in claims.paused and not record.started:
        return Cause.SKIPPED
    return None


def has_revoked_stamp(headers: dict[str, Any]) -> bool:
    stamps = headers.get("stamps") or {}
    for name in state.revoked_stamps.keys() & set(headers.get("stamped_headers") or ()):
        revoked = state.revoked_stamps[name]
        values = maybe_list(stamps.get(name)) or ()
        if any(value in maybe_list(revoked) for value in values):
            return True
    return False


def _after_revoke(attempt: Attempt, record: Record, claims: Claims) -> Cause | None:
    """A revoke that found stored jobs has marked them, and applies to no other. One that found
    none is for a task that was yet to be sent, such as a later step of a chain."""
    if record.errors and not record.attempts:  # Retried by hand, which outranks an older revoke.
        return None
    is_plain_retry = record.attempts and not attempt.is_job  # It is a new job in the storage.
    if is_plain_retry or not isinstance(storage := claims.storage, FullStorage):
        return Cause.CANCELLED
    try:
        with claims.health.contact():
            seen = storage.snapshot([name := applied_revoke(record.id)], [record.claim])
    except QueueUnavailable:
        return Cause.SKIPPED
    is_marked = any(job.cancelled for job in seen.held.values())
    return Cause.CANCELLED if is_marked or not seen.values[name] else None
