"""The SQLite storage: pushing and claiming, which differ from other SQL databases."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from celery_jobs.storage.base import Watcher, interleave
from celery_jobs.storage.records import Demand, NewJob, Outcome, Record
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.storage import STEP_ROWS, SQLStorage, Statement, Written, to_record
from celery_jobs.storage.sqlite.database import Database
from celery_jobs.storage.sqlite.wakeups import Wakeups

SQL = queries.load(__package__, "queries.sql") | queries.load(
    queries.__package__,
    "shared.sql",
    jobs="celery_jobs",
    values="celery_jobs_values",
    members="celery_jobs_members",
    notices="celery_jobs_notices",
    # SQLite plans without statistics here, and would take any index that starts with `state`.
    jobs_by_id="celery_jobs INDEXED BY celery_jobs_id",
    failed_jobs="celery_jobs INDEXED BY celery_jobs_failed",
    prunable_jobs="celery_jobs INDEXED BY celery_jobs_prunable",
    cancelled_jobs="celery_jobs INDEXED BY celery_jobs_cancelled",
)


class SQLiteStorage(SQLStorage):
    """`path` None keeps the jobs in this process's memory."""

    def __init__(self, path: str | os.PathLike[str] | None, timeout: float = 5.0) -> None:
        self.path = None if path is None else Path(path).resolve()
        self._database = Database(self.path, timeout)
        self._wakeups = Wakeups(self.path) if self.path else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self._database.timeout)

    def push(self, jobs: Sequence[NewJob]) -> None:
        def insert(db: Connection) -> None:
            now = time.time()
            db.executemany(SQL["push"], [(*job, now) for job in jobs])

        self._database.write(insert, durable=True)
        self._wake([job.queue for job in jobs if job.state != "failed"])

    def finish_and_claim(self, outcomes: Sequence[Outcome], demand: Demand) -> list[Record]:
        # An idle worker looks first, and so never takes the write lock.
        if not outcomes and not any(
            self._read("has_work", queue=queue, reap=demand.reap, min_priority=demand.min_priority)[
                0
            ][0]
            for queue in demand.queues
        ):
            return []
        woken: list[str] = []

        def turn(db: Connection) -> list[Record]:
            now = time.time()
            db.executemany(SQL["complete"], [o.claim for o in outcomes if o.action == "complete"])
            for outcome in outcomes:
                if outcome.action != "complete":
                    query, values = self._transition(outcome)
                    if db.execute(SQL[query], {**values, "now": now}).rowcount and query != "fail":
                        woken.extend(db.execute(SQL["queue_of"], outcome.claim[:1]).fetchall()[0])
            if demand.reap:
                db.execute(SQL["reap"], (now,))
            return _take(db, demand, now) if demand.limit else []

        claimed = self._database.write(turn, durable=False)
        self._wake(woken)
        return claimed

    def watch(self) -> Watcher | None:
        self.check()
        return self._wakeups.watch() if self._wakeups else None

    def check(self) -> None:
        self._read("clock")

    def close(self) -> None:
        self._database.close()

    def _read(self, query: str, **values: Any) -> list[Any]:
        bound = {name: json.dumps(v) if type(v) is list else v for name, v in values.items()}
        return self._database.read(
            lambda db: db.execute(SQL[query], {**bound, "now": time.time()}).fetchall()
        )

    def _write(
        self, statements: Sequence[Statement], *, durable: bool = False, wake: Sequence[str] = ()
    ) -> list[Written]:
        def run(db: Connection) -> list[Written]:
            now = time.time()
            cursors = (db.execute(SQL[name], {**values, "now": now}) for name, values in statements)
            return [Written(cursor.rowcount, cursor.fetchall()) for cursor in cursors]

        results = self._database.write(run, durable=durable)
        self._wake(wake)
        return results

    def _wake(self, topics: Sequence[str]) -> None:
        if topics and self._wakeups:
            self._wakeups.send(set(topics))


def _take(db: Connection, demand: Demand, now: float) -> list[Record]:
    queues, limit, lease, _, min_priority = demand
    candidates = []
    for queue in queues:
        if due := db.execute(SQL["due"], (queue, now, max(limit, STEP_ROWS))).fetchall():
            db.executemany(SQL["promote"], due)
        candidates.append(db.execute(SQL["candidates"], (queue, min_priority, limit)).fetchall())
    keys = interleave(candidates, limit)
    if not keys:
        return []
    listed = json.dumps(keys)
    db.execute(SQL["take"], (os.urandom(8).hex(), now + lease, listed))
    rows = {row[0]: row for row in db.execute(SQL["by_keys"], {"keys": listed})}
    return [to_record(rows[key]) for key in keys]
