"""Translates between the storage's records and what the Lua scripts take and return."""

import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from celery_jobs.errors import StorageRefused
from celery_jobs.storage.records import MAX_PRIORITY, Claim, NewJob, Outcome, Record, State, Value

#: Redis keeps times as 64-bit milliseconds.
MAX_SECONDS = 1e15
_PRIORITIES = range(-MAX_PRIORITY, MAX_PRIORITY + 1)


class _Fields(msgspec.Struct):
    """A job as the scripts keep it, without its message and its errors."""

    key: int
    id: str
    name: str
    queue: str
    priority: int
    state: State
    created_at: float
    attempts: int = 0
    lost: int = 0
    started: bool = False
    cancelled: bool = False
    available_at: float | None = None
    failed_at: float | None = None
    line: str | None = None
    ties: str = ""


#: Not strict, as long numbers are kept as text.
_read_fields = msgspec.json.Decoder(_Fields, strict=False).decode


class Payload:
    """Encodes the parts of one request. Bytes go beside its JSON, which refers to them by number.

    A script that fails half-way is not rolled back, so this refuses whatever would make one fail.
    """

    def __init__(self) -> None:
        self.blobs: list[bytes] = []

    def blob(self, data: bytes) -> int:
        self.blobs.append(data)
        return len(self.blobs) + 1

    def jobs(self, jobs: Sequence[NewJob]) -> list[dict[str, Any]]:
        return [self._job(job) for job in jobs]

    def _job(self, job: NewJob) -> dict[str, Any]:
        _check_job(job)
        fields = {name: value for name, value in zip(job._fields, job, strict=True) if value}
        fields["priority"], fields["message"] = job.priority, self.blob(job.message)
        if not (job.id and job.name and job.queue):
            fields |= {"id": job.id, "name": job.name, "queue": job.queue}
        if job.state == "failed":
            fields["error"] = job.error
        return fields

    def outcomes(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        kept = {
            position: self._outcome(outcome)
            for position, outcome in enumerate(outcomes, 1)
            if outcome.action != "complete"
        }
        extras = {
            position: {"jobs": self.jobs(outcome.follow_ups), "values": self.values(outcome.values)}
            for position, outcome in enumerate(outcomes, 1)
            if outcome.follow_ups or outcome.values
        }
        return {**claim_lists([one.claim for one in outcomes]), "kept": kept, "extras": extras}

    def values(self, values: Sequence[Value]) -> list[dict[str, Any]]:
        return [
            {"name": value.name}
            | given(
                data=value.data is not None and self.blob(value.data),
                ttl=milliseconds(value.ttl),
                is_result=value.is_result,
                marker=value.marker,
                pin=value.pin,
            )
            for value in values
        ]

    def _outcome(self, outcome: Outcome) -> dict[str, Any]:
        fields = given(
            action=outcome.action,
            attempts=outcome.attempts,
            errors=outcome.errors,
            delay=seconds(outcome.delay),
            prunable=outcome.prunable,
            error=outcome.error,
            wait_queue=outcome.wait_queue,
        )
        if new := outcome.replacement:
            _check_job(new)
            fields |= {
                "queue": new.queue,
                "priority": new.priority,
                "message": self.blob(new.message),
            }
        return fields


def _check_job(job: NewJob) -> None:
    if not (isinstance(job.id, str) and isinstance(job.name, str) and isinstance(job.queue, str)):
        raise StorageRefused(f"The id, name and queue of job {job.id!r} must be text")
    if job.priority not in _PRIORITIES:
        raise StorageRefused(f"Job {job.id} has priority {job.priority!r}, which is out of range")
    if job.state == "blocked" and not job.wait_queue:
        raise StorageRefused(f"Job {job.id} is blocked, but has no wait queue")
    if job.delay:
        seconds(job.delay)


def seconds(duration: float) -> float:
    if not -MAX_SECONDS < duration < MAX_SECONDS:
        raise StorageRefused(f"Redis cannot store a duration of {duration} seconds")
    return duration


def given(**fields: Any) -> dict[str, Any]:
    """Without the empty ones: in Lua, JSON's null, 0 and "" are all true."""
    return {name: value for name, value in fields.items() if value}


def claim_lists(claims: Sequence[Claim]) -> dict[str, list[str]]:
    return {"keys": [str(key) for key, _ in claims], "tokens": [token for _, token in claims]}


def milliseconds(ttl: float | None) -> str | None:
    return None if ttl is None else str(max(1, math.ceil(seconds(ttl) * 1000)))


def to_records(reply: Sequence[Sequence[Any]], token: str | None = None) -> list[Record]:
    """From a script's fields, errors and messages, and its tokens unless all have `token`."""
    fields, errors, messages = reply[:3]
    tokens = [token] * len(fields) if token else [one and one.decode() for one in reply[3]]
    return [
        to_record(*found)
        for found in zip(fields, errors, messages, tokens, strict=True)
        if found[0]
    ]


def to_record(fields: bytes, errors: bytes | None, message: bytes, token: str | None) -> Record:
    job = _read_fields(fields)
    return Record(
        job.key,
        job.id,
        job.name,
        job.queue,
        job.priority,
        "running" if token else job.state,
        job.attempts,
        job.lost,
        job.started,
        job.cancelled,
        token,
        job.created_at,
        job.available_at or job.created_at,
        job.failed_at,
        errors.decode() if errors else "",
        message,
        job.line,
        job.ties,
    )


def failure_member(job: Record) -> str:
    """How the sorted lists of failures name this one."""
    return f"{job.failed_at:.6f}{job.key}"


def failure_fields(job: Record) -> dict[str, str]:
    """What tells this failure of a job from a later one."""
    return {"key": str(job.key), "failed_at": f"{job.failed_at:.6f}"}


def prefix_pattern(prefix: str) -> str:
    """The pattern with which SCAN finds the keys that start like this."""
    return re.sub(r"[*?\[\]\\]", r"\\\g<0>", prefix) + "*"
