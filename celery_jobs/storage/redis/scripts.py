"""Runs the Lua scripts, and translates between them and the storage's records."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import msgspec
from redis.exceptions import NoScriptError

from celery_jobs.storage.records import Claim, NewJob, Outcome, Record, State
from celery_jobs.storage.redis.server import Server


def _load() -> Iterator[tuple[str, tuple[str, str]]]:
    common, changes, *scripts = (
        files(__package__).joinpath("lua").joinpath(f"{name}.lua").read_text("utf-8")
        for name in ("common", "changes", "operations", "results")
    )
    parts = [part for text in scripts for part in re.split(r"(?m)^-- name: (\w+)\n", text)[1:]]
    for name, source in zip(parts[::2], parts[1::2], strict=True):
        # Lua makes every function anew on each run, so a script gets only those that it names.
        for paragraph in reversed(f"{common}\n{changes}".split("\n\n")):
            defined = re.search(r"(?m)^local function (\w+)", paragraph)
            if not defined or re.search(rf"\b{defined[1]}\b", source):
                source = f"{paragraph}\n{source}"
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
        return {**claim_lists([outcome.claim for outcome in outcomes]), "kept": kept}

    def _outcome(self, outcome: Outcome) -> dict[str, Any]:
        fields = given(**outcome._replace(replacement=None)._asdict())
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
