"""The SQLite storage: pushing and claiming, which differ from other SQL databases."""

import json
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.base import Watcher, new_token, take_turns
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.storage.records import CLAIM_BYTES, Change, ClaimRequest, Outcome, Record
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.queries import Statement
from celery_jobs.storage.sql.storage import (
    WAKING,
    Conflict,
    SQLStorage,
    Written,
    to_record,
    transitions,
)
from celery_jobs.storage.sqlite import permissions
from celery_jobs.storage.sqlite.database import Database
from celery_jobs.storage.sqlite.eraser import Eraser, without_overwriting
from celery_jobs.storage.sqlite.wakeups import Wakeups

#: The first with RETURNING.
MIN_VERSION = (3, 35)
PAGE_BYTES = 4096
#: SQLite plans without statistics here, and would take any index that starts with `state`.
_INDEXES = {
    "jobs_by_id": "id",
    "due_jobs": "due",
    "lined_jobs": "line",
    "failed_jobs": "failed",
    "grouped_jobs": "groups",
    "prunable_jobs": "prunable",
    "cancelled_jobs": "cancelled",
}
#: A claim changes the state, and sets the token and the deadline.
_CLAIM_ADDS = len("running") - len("ready") + len(new_token()) + 8
SQL = queries.load(__package__, "queries.sql", claim_bytes=str(_CLAIM_ADDS)) | queries.load(
    queries.__package__,
    "shared.sql",
    jobs="celery_jobs",
    least="min",
    text_length="length",
    skip_locked="",
    **{name: f"celery_jobs_{name}" for name in ("values", "members", "notices", "paused")},
    **{name: f"celery_jobs INDEXED BY celery_jobs_{index}" for name, index in _INDEXES.items()},
)


class SQLiteStorage(SQLStorage):
    """`path` None keeps the jobs in this process's memory."""

    #: Whether every job that a worker runs is encrypted. Large ones are then not overwritten.
    is_encrypted = False
    _has_large_ciphertext = False

    def __init__(self, path: str | os.PathLike[str] | None, timeout: float = 5.0) -> None:
        self.path = None if path is None else Path(path).resolve()
        self._database = Database(self.path, timeout)
        self._wakeups = Wakeups(self.path) if self.path else None
        self._eraser = Eraser(self._database) if self.path else None
        self._is_relative = path is not None and not Path(path).is_absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self._database.timeout)

    def finish_and_claim(self, outcomes: Sequence[Outcome], demand: ClaimRequest) -> list[Record]:
        # An idle worker looks first, and so never takes the write lock.
        if not outcomes:
            asks = [("has_work", {**demand._asdict(), "queue": queue}) for queue in demand.queues]
            if not any(rows[0][0] for rows in self._query(asks)):
                if self._eraser:
                    self._eraser.erase_if_idle()
                return []
        woken: set[str] = set()

        def turn(db: Connection) -> list[Record]:
            now = time.time()
            with without_overwriting(db) if self._has_large_ciphertext else nullcontext():
                for statement in transitions(outcomes):
                    _run(db, statement, now, woken)
            if demand.reap:
                db.execute(SQL["reap"], (now,))
            return _take(db, demand, now) if demand.limit else []

        claimed = self._database.write(turn, durable=False)
        self._wake(woken)
        if claimed and self.is_encrypted:
            self._has_large_ciphertext = max([len(job.message) for job in claimed]) > PAGE_BYTES
        if self._eraser and (claimed or outcomes):
            self._eraser.note_work()
        return claimed

    def erase_deleted(self) -> None:
        if self._eraser:
            self._eraser.erase()

    def warnings(self) -> list[str]:
        self.check()
        found = [
            f"Other users have access to {path}; have its owner run chmod o-rwx on it"
            for path in (permissions.exposed(self.path) if self.path else ())
        ]
        if self._is_relative:
            found += [
                "The SQLite path is relative, so a process that starts in another folder gets a "
                f"queue of its own; use sqlite:///{self.path}"
            ]
        return found

    def watch(self) -> Watcher | None:
        self.check()
        return self._wakeups.watch() if self._wakeups else None

    def check(self) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise ConfigurationError(
                f"Python's SQLite is {sqlite3.sqlite_version}; use a Python with 3.35 or later"
            )
        self._read("clock")

    def close(self) -> None:
        self._database.close()

    def _syncs(self, change: Change) -> bool:
        # A power cut that undoes a worker's change also ends that worker.
        return not change.claims and change.must_last

    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        def run(db: Connection) -> list[list[Any]]:
            now = time.time()
            return [_rows(db, name, values, now) for name, values in statements]

        return self._database.read(run)

    def _write(
        self, statements: Sequence[Statement], *, durable: bool = False, wake: Iterable[str] = ()
    ) -> list[Written]:
        woken = set(wake)

        def run(db: Connection) -> list[Written]:
            now = time.time()
            return [_run(db, statement, now, woken) for statement in statements]

        results = self._database.write(run, durable=durable)
        self._wake(woken)
        return results

    def _wake(self, topics: set[str]) -> None:
        if topics and self._wakeups:
            self._wakeups.send(topics)


def _rows(db: Connection, name: str, values: dict[str, Any], now: float) -> list[Any]:
    lists: dict[str, Any] = {
        key: json.dumps(values[key]) for key in ("keys", "names") if key in values
    }
    return db.execute(SQL[name], {**values, **lists, "now": now}).fetchall()


def _run(db: Connection, statement: Statement, now: float, woken: set[str]) -> Written:
    name, values = statement
    if name == "push_if_held":
        held = {row[:2] for row in _rows(db, "held", {"keys": [values["key"]]}, now)}
        if (values["key"], values["token"]) not in held:
            return Written(0, [])
        woken.update(job.queue for job in values["jobs"])
        name = "push"
    if name == "push":
        cursor = db.executemany(SQL[name], [(*job[:13], now) for job in values["jobs"]])
    elif name == "complete":
        by_token = defaultdict(list)
        for key, token in values["claims"]:
            by_token[token].append(key)
        cursor = db.executemany(SQL[name], [(token, str(keys)) for token, keys in by_token.items()])
    elif name == "expect":
        expected, claims = values["values"], values["claims"]
        found = dict(_rows(db, "get_values", {"names": list(expected)}, now))
        held = {row[:2] for row in _rows(db, "held", {"keys": [c.key for c in claims]}, now)}
        if not held.issuperset(claims) or any(found.get(n) != v for n, v in expected.items()):
            raise Conflict
        return Written(0, [])
    else:
        cursor = db.execute(SQL[name], {**values, "now": now})
    rows = cursor.fetchall()
    if name in WAKING:
        woken.update(queue for (queue,) in rows)
    return Written(cursor.rowcount, rows)


def _take(db: Connection, demand: ClaimRequest, now: float) -> list[Record]:
    queues, limit, lease, _, min_priority = demand
    for queue in queues:
        if due := db.execute(SQL["due"], (queue, now, max(limit, STEP_ROWS))).fetchall():
            db.executemany(SQL["promote"], due)
    token, jobs, size = new_token(), [], 0
    cursors = [db.execute(SQL["candidates"], (q, min_priority, limit, token)) for q in queues]
    for row in take_turns((((row[4], row) for row in cursor) for cursor in cursors), limit):
        jobs.append(job := to_record(row))
        if (size := size + len(job.message)) > CLAIM_BYTES:
            break
    for cursor in cursors:
        cursor.close()
    if jobs:
        db.execute(SQL["take"], (token, now + lease, str([job.key for job in jobs])))
    return jobs
