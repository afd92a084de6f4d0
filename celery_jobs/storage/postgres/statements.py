"""The PostgreSQL storage's statements, and their parameters as the server's functions take them.

psycopg is slow to write an array. So lists of records go as JSON, and their messages and values go
joined in one parameter, `bodies`.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from string import Template
from typing import Any

import msgspec

from celery_jobs.errors import StorageRefused
from celery_jobs.storage.counters import Take
from celery_jobs.storage.full import CONTROL_TOPIC
from celery_jobs.storage.records import (
    BLOCK_BYTES,
    Change,
    Claim,
    HistoryEntry,
    NewJob,
    Outcome,
    Record,
    Value,
)
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.values import EXPIRED_PER_WRITE

#: PostgreSQL hangs up on a request of 1 GiB, which would look like an outage.
MAX_REQUEST_BYTES = 1_000_000_000
#: SQLite is told which index to use for each of these. Here they are all the one table.
_VIEWS = (
    "jobs jobs_by_id wait_queue_jobs failed_jobs grouped_jobs prunable_jobs cancelled_jobs due_jobs"
)
_TABLES = ("members", "paused", "job_state", "history", "schema_version")


class _Placeholders(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return f"%({name})s"


def load(schema: str) -> dict[str, str]:
    topic = f"CASE WHEN token IS NULL THEN queue ELSE '{CONTROL_TOPIC}' END"
    names = {
        **queries.load(__package__, "fragments.sql", schema=schema),
        **queries.record_columns(empty_bytes="''::bytea"),
        **dict.fromkeys(_VIEWS.split(), f"{schema}.jobs"),
        **{t: f"{schema}.{t}" for t in _TABLES},
        "schema": schema,
        "values": f"{schema}.vals",
        "messages": f"{schema}.notices",
        # With IN, the planner may read the whole table to find a few rows.
        "row": "ctid",
        "among": "= ANY (ARRAY",
        "end_among": ")",
        "text_length": "octet_length",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
        "cancel_topic": f"{schema}.notify({topic})",
    }
    loaded = queries.load_shared(**names) | queries.load(__package__, "queries.sql", **names)
    placeholders = _Placeholders(now="date_part('epoch', statement_timestamp())")
    return {name: Template(sql).substitute(placeholders) for name, sql in loaded.items()}


def parameters(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Turn the records among a statement's values into what its SQL takes."""
    if name in ("push", "push_quietly"):
        bodies = _Bodies()
        pushed = _push(values["jobs"], bodies)
        return {**pushed, "jobs": _json(pushed["jobs"]), "bodies": bodies.joined()}
    if name == "finish_and_claim":
        bodies = _Bodies()
        ended = _finish(values["outcomes"], bodies)
        rest = ended["rest"] and _json(ended["rest"])
        return {**values, **ended, "rest": rest, "bodies": bodies.joined()}
    if name == "add_members":
        bodies = _Bodies()
        results = _json([_value(result, bodies) for result in values["results"]])
        return {
            **values,
            "pairs": _json(values["pairs"]),
            "results": results,
            "bodies": bodies.joined(),
        }
    if name == "add_history":
        bodies = _Bodies()
        added = _history([(entry, 0) for entry in values["entries"]], bodies)
        return {**added, "history": _json(added["history"]), "bodies": bodies.joined()}
    if name == "renew":
        return values | _claims(values["claims"])
    if name == "apply_change":
        bodies = _Bodies()
        change = _json(_change(values["change"], values["takes"], bodies))
        return {**values, "change": change, "bodies": bodies.joined()}
    if name == "retry":
        return _retry(values["jobs"])
    return values


def check_size(size: int) -> int:
    if size > MAX_REQUEST_BYTES:
        raise StorageRefused(f"PostgreSQL cannot take {size:,} bytes in one request")
    return size


class _Bodies:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def add(self, body: bytes) -> int:
        """Return where it starts, counting from 1 as SQL does."""
        self._parts.append(body)
        start, self._size = self._size + 1, self._size + len(body)
        return start

    def place(self, body: bytes) -> dict[str, Any]:
        return {"start": self.add(body), "size": len(body)}

    def joined(self) -> bytes:
        check_size(self._size)
        return b"".join(self._parts)


class _Job(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    name: str
    queue: str
    start: int
    size: int
    priority: int = 0
    state: str = "ready"
    delay: float = 0.0
    attempts: int = 0
    errors: str = ""
    prunable: bool = False
    error: str = ""
    wait_queue: str | None = None
    locks: str = ""
    scope: str = ""
    batch: str = ""
    owner: int = 0


class _Value(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    ttl: float | None
    owner: int = 0
    start: int | None = None
    size: int | None = None


class _Entry(msgspec.Struct, gc=False):
    id: str
    blocks: int
    start: int
    size: int
    owner: int


def _json(rows: object) -> str:
    return msgspec.json.encode(rows).decode()


def _push(
    jobs: Sequence[NewJob], bodies: _Bodies, owners: Iterable[int] = repeat(0)
) -> dict[str, Any]:
    rows = [
        _Job(
            id=job.id,
            name=job.name,
            queue=job.queue,
            start=bodies.add(job.message),
            size=len(job.message),
            priority=job.priority,
            state=job.state,
            delay=job.delay or 0.0,
            attempts=job.attempts,
            errors=job.errors,
            prunable=job.prunable,
            error=job.error,
            wait_queue=job.wait_queue,
            locks=job.locks,
            scope=job.scope,
            batch=job.batch,
            owner=owner,
        )
        for job, owner in zip(jobs, owners, strict=False)
    ]
    return {
        "jobs": rows,
        "has_rare_jobs": any(job.prunable or job.state == "blocked" for job in jobs),
        "queues": "\n".join({job.queue for job in jobs if job.state != "failed"}),
    }


def _finish(outcomes: Sequence[Outcome], bodies: _Bodies) -> dict[str, Any]:
    """The function `finish` describes its parameters. Parts that are empty are left out."""
    completed: list[Claim] = []
    others: list[dict[str, Any]] = []
    values: list[_Value] = []
    jobs: list[NewJob] = []
    owners: list[int] = []
    entries: list[tuple[HistoryEntry, int]] = []
    for outcome in outcomes:
        if outcome.action == "complete":
            completed.append(outcome.claim)
            number = len(completed)
        else:
            number = -1 - len(others)
            others.append(_outcome(outcome, number, bodies))
        for value in outcome.values:
            values.append(_value(value, bodies, number))
        if outcome.entry:
            entries.append((outcome.entry, number))
        if outcome.follow_ups:
            jobs += outcome.follow_ups
            owners += [number] * len(outcome.follow_ups)
    parts = {"outcomes": others, "values": values, **_push(jobs, bodies, owners)}
    rest = {name: part for name, part in parts.items() if part}
    rest |= _history(entries, bodies) if entries else {}
    return {**_claims(completed), "rest": rest | {"count": len(outcomes)} if rest else None}


def _history(entries: Sequence[tuple[HistoryEntry, int]], bodies: _Bodies) -> dict[str, Any]:
    """Each entry comes with its owner."""
    rows = [
        _Entry(entry.id, entry.blocks, bodies.add(entry.data), len(entry.data), owner)
        for entry, owner in entries
    ]
    return {"history": rows, "room": entries[-1][0].room // BLOCK_BYTES}


def _outcome(outcome: Outcome, number: int, bodies: _Bodies) -> dict[str, Any]:
    fields = ("action", "attempts", "errors", "delay", "prunable", "error", "wait_queue")
    row = {name: getattr(outcome, name) for name in fields}
    row |= {**outcome.claim._asdict(), "number": number}
    if new := outcome.replacement:
        row |= {"queue": new.queue, "priority": new.priority, **bodies.place(new.message)}
    return row


def _value(value: Value, bodies: _Bodies, owner: int = 0) -> _Value:
    if value.data is None:
        return _Value(value.name, value.ttl, owner)
    return _Value(value.name, value.ttl, owner, bodies.add(value.data), len(value.data))


def _change(change: Change, takes: Sequence[Take], bodies: _Bodies) -> dict[str, Any]:
    """Parts that are empty are left out."""
    counters = [*change.frees, *(increment.name for increment in change.increments)]
    counters += [one.name for one in change.adjustments]
    counters += [limit.name for take in takes for limit in take.limits]
    read = [*change.expected, *(bound.name for bound in change.bounds)]
    states = {claim: state._asdict() for claim, state in change.claim_states.items()}
    parts = {
        # The values to lock, and whether each is a counter.
        "names": dict.fromkeys(read, False) | dict.fromkeys(counters, True),
        "expected": [_value(Value(*seen), bodies) for seen in change.expected.items()],
        "claims": [claim._asdict() | states.get(claim, {}) for claim in change.claims],
        "bounds": [bound._asdict() for bound in change.bounds],
        "values": [_value(Value(name, *new), bodies) for name, new in change.values.items()],
        "takes": [take.as_json() for take in takes],
        "locks": [{**claim._asdict(), "locks": locks} for claim, locks in change.locks.items()],
        "finish": change.outcomes and _finish(change.outcomes, bodies),
        "push": change.jobs and _push(change.jobs, bodies),
        "cancel": sorted(change.cancel),  # One locking order for everyone.
        "increments": [increment._asdict() for increment in change.increments],
        "adjustments": change.adjustments,
        "frees": change.frees,
        "wakes": [wake._asdict() for wake in change.wakes],
        "expire": EXPIRED_PER_WRITE * len(counters),
    }
    return {name: part for name, part in parts.items() if part}


def _retry(jobs: Sequence[Record]) -> dict[str, Any]:
    bodies = _Bodies()
    rows = [
        {"key": job.key, "failed_at": job.failed_at, **bodies.place(job.message)}
        for job in sorted(jobs, key=lambda job: job.key)  # One locking order for everyone.
    ]
    return {"jobs": _json(rows), "bodies": bodies.joined()}


def _claims(claims: Sequence[Claim]) -> dict[str, Any]:
    # As text, because psycopg would pick the narrowest integer type that fits.
    keys = ",".join([str(claim.key) for claim in claims])
    return {"keys": f"{{{keys}}}", "tokens": ",".join([claim.token for claim in claims])}
