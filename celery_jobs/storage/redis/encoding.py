"""Translates between the storage's records and what the Lua scripts take and return."""

import math
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from celery_jobs.errors import StorageRefused
from celery_jobs.storage.counters import Take
from celery_jobs.storage.records import (
    MAX_PRIORITY,
    Change,
    Claim,
    HistoryEntry,
    NewJob,
    Outcome,
    Record,
    State,
    Value,
)

#: Redis keeps times as 64-bit milliseconds.
MAX_SECONDS = 1e15
_PRIORITIES = range(-MAX_PRIORITY, MAX_PRIORITY + 1)
#: The fields of a new job that are sent only if they are set.
_OPTIONAL = ("delay", "attempts", "errors", "prunable", "line", "ties", "scope", "batch")
_optional_fields = attrgetter(*_OPTIONAL)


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
        self.has_results = False

    def blob(self, data: bytes) -> int:
        self.blobs.append(data)
        return len(self.blobs) + 1

    def jobs(self, jobs: Sequence[NewJob]) -> list[dict[str, Any]]:
        return [self._job(job) for job in jobs]

    def _job(self, job: NewJob) -> dict[str, Any]:
        _check_job(job)
        fields = {
            "id": job.id,
            "name": job.name,
            "queue": job.queue,
            "priority": job.priority,
            "state": job.state,
            "message": self.blob(job.message),
        }
        if any(optional := _optional_fields(job)):
            fields |= {name: one for name, one in zip(_OPTIONAL, optional, strict=True) if one}
        if job.state == "failed":
            fields["error"] = job.error
        return fields

    def outcomes(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        """`details` has, by position, the outcomes that do more than delete their job."""
        keys, tokens, details = [], [], {}
        for outcome in outcomes:
            key, token = str(outcome.claim.key), outcome.claim.token
            keys.append(key)
            tokens.append(token)
            if outcome.action != "complete" or outcome.follow_ups or outcome.values:
                details[len(keys)] = self._outcome(outcome)
        return {"keys": keys, "tokens": tokens, "details": details}

    def history(self, entries: Sequence[HistoryEntry], room_blocks: int) -> dict[str, Any]:
        return {
            "ids": [entry.id for entry in entries],
            "blocks": [entry.blocks for entry in entries],
            "data": [self.blob(entry.data) for entry in entries],
            "room": room_blocks,
        }

    def values(self, values: Sequence[Value]) -> list[dict[str, Any]]:
        return [self._value(value) for value in values]

    def _value(self, value: Value) -> dict[str, Any]:
        fields: dict[str, Any] = {"name": value.name}
        if value.data is not None:
            fields["data"] = self.blob(value.data)
        if value.ttl is not None:
            fields["ttl"] = milliseconds(value.ttl)
        if value.is_result:
            self.has_results = True
            fields |= given(is_result=True, marker=value.marker, pin=value.pin)
        return fields

    def _outcome(self, outcome: Outcome) -> dict[str, Any]:
        fields = given(
            action=outcome.action,
            attempts=outcome.attempts,
            errors=outcome.errors,
            delay=seconds(outcome.delay),
            prunable=outcome.prunable,
            error=outcome.error,
            wait_queue=outcome.wait_queue,
            follow_ups=outcome.follow_ups and self.jobs(outcome.follow_ups),
            values=outcome.values and self.values(outcome.values),
        )
        if new := outcome.replacement:
            _check_job(new)
            fields |= {
                "queue": new.queue,
                "priority": new.priority,
                "message": self.blob(new.message),
            }
        return fields


def counter_fields(change: Change, takes: Sequence[Take]) -> dict[str, Any]:
    """The parts of a change that lua/lib/counters.lua takes, and the states of its claims."""
    return {
        "states": [
            {"key": str(claim.key), **state._asdict()}
            for claim, state in change.claim_states.items()
        ],
        "bounds": [bound._asdict() for bound in change.bounds],
        "increments": [
            {"name": one.name, "amounts": one.amounts, "fields": one.fields}
            | given(ttl=milliseconds(one.ttl))
            for one in change.increments
        ],
        "adjustments": change.adjustments,
        "frees": change.frees,
        "takes": [take.as_json() for take in takes],
    }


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
