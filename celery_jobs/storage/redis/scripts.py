"""Runs the Lua scripts, and translates between them and the storage's records."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import msgspec
from redis.exceptions import NoScriptError

from celery_jobs.storage.records import Claim, NewJob, Outcome, Record, State, Value
from celery_jobs.storage.redis.server import Server


def _load() -> Iterator[tuple[str, tuple[str, str]]]:
    """Each script's name, digest and source: the files of lua/lib that it uses, then its text."""
    folder = files(__package__).joinpath("lua")
    library = {file.name: file.read_text("utf-8") for file in folder.joinpath("lib").iterdir()}
    for file in filter(lambda file: file.is_file(), folder.iterdir()):
        for section in file.read_text("utf-8").split("-- name: ")[1:]:
            name, _, text = section.partition("\n")
            uses = text.partition("\n")[0].split()[2:] if text.startswith("-- uses:") else []
            source = "".join(library[f"{one}.lua"] for one in ("base", *uses)) + text
            yield name, (hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source)


SCRIPTS = dict(_load())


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


class Request:
    """One call of a script. Bytes go beside its JSON, which refers to them by number."""

    def __init__(self, server: Server, name: str) -> None:
        self._server, self._name = server, name
        self._blobs: list[bytes] = []

    def blob(self, data: bytes) -> int:
        self._blobs.append(data)
        return len(self._blobs) + 1

    def send(self, request: Any, *, replicated: bool = False) -> Any:
        digest, source = SCRIPTS[self._name]
        arguments = b"1", self._server.prefix, msgspec.json.encode(request), *self._blobs
        try:
            return self._server.run(b"EVALSHA", digest, *arguments, replicated=replicated)
        except NoScriptError:
            return self._server.run(b"EVAL", source, *arguments, replicated=replicated)

    def jobs(self, jobs: Sequence[NewJob]) -> list[dict[str, Any]]:
        return [self._job(job) for job in jobs]

    def _job(self, job: NewJob) -> dict[str, Any]:
        fields = {name: value for name, value in zip(job._fields, job, strict=True) if value}
        fields["priority"], fields["message"] = job.priority, self.blob(job.message)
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
            delay=outcome.delay,
            prunable=outcome.prunable,
            error=outcome.error,
            wait_queue=outcome.wait_queue,
        )
        if new := outcome.replacement:
            fields |= {
                "queue": new.queue,
                "priority": new.priority,
                "message": self.blob(new.message),
            }
        return fields


def given(**fields: Any) -> dict[str, Any]:
    """Without the empty ones: in Lua, JSON's null, 0 and "" are all true."""
    return {name: value for name, value in fields.items() if value}


def claim_lists(claims: Sequence[Claim]) -> dict[str, list[str]]:
    return {"keys": [str(key) for key, _ in claims], "tokens": [token for _, token in claims]}


def milliseconds(ttl: float | None) -> str | None:
    return None if ttl is None else str(max(1, math.ceil(ttl * 1000)))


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
