"""Runs named statements on a SQLite connection, and the operations that take several."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from sqlite3 import Connection, Cursor
from types import SimpleNamespace
from typing import Any

from celery_jobs.storage.base import interleave_lazily, new_token
from celery_jobs.storage.full import CONTROL_TOPIC
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.storage.records import (
    BLOCK_BYTES,
    CLAIM_BYTES,
    Claim,
    ClaimRequest,
    ClaimState,
    HistoryEntry,
    NewJob,
    Outcome,
    Record,
    Value,
    Wake,
)
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.interrupts import with_cleanup
from celery_jobs.storage.sql.queries import Written, to_record
from celery_jobs.storage.sql.values import value_statements

#: Jobs with messages up to this size need no padding, and are inserted this many at a time.
SMALL_BYTES, CHUNK_JOBS = 4000, 20
#: SQLite plans without statistics here, and would take any index that starts with `state`.
_INDEXES = {
    "jobs_by_id": "id",
    "wait_queue_jobs": "line",
    "failed_jobs": "failed",
    "grouped_jobs": "groups",
    "prunable_jobs": "prunable",
    "cancelled_jobs": "cancelled",
    "due_jobs": "due",
}
_NAMES: dict[str, object] = {
    **queries.record_columns(empty_bytes="x''"),
    **{name: f"celery_jobs INDEXED BY celery_jobs_{index}" for name, index in _INDEXES.items()},
    **{name: f"celery_jobs_{name}" for name in ("values", "members", "paused", "history")},
    "jobs": "celery_jobs",
    "job_state": "celery_jobs_state",
    "messages": "celery_jobs_notices",
    "schema_version": "celery_jobs_schema",
    "by_key": "",
    "joined_by_key": "j.key = c.key",
    "row": "key",
    "among": "IN",
    "end_among": "",
    "text_length": "length",
    "skip_locked": "",
    "cancel_topic": f"CASE WHEN token IS NULL THEN queue ELSE '{CONTROL_TOPIC}' END",
    # A claim changes the state, and sets the token and the deadline.
    "claim_bytes": len("running") - len("ready") + len(new_token()) + 8,
    "small_bytes": SMALL_BYTES,
    "job_fields": ", ".join(NewJob._fields),
    "chunk_rows": ", ".join([f"({', '.join('?' * len(NewJob._fields))})"] * CHUNK_JOBS),
    # A `NewJob` is bound as the tuple that it is, followed by the time.
    "job": SimpleNamespace(**{f: f"?{n}" for n, f in enumerate((*NewJob._fields, "now"), 1)}),
}
SQL = queries.load_shared(**_NAMES) | queries.load(
    __package__, "queries.sql", "transitions.sql", **_NAMES
)
#: The statements that return the topics to notify.
_NOTIFYING = frozenset({"release", "requeue", "cancel", "make_due", "wake", "reap"})
_OPERATIONS = frozenset({"push", "backfill", "add_history"})
#: The parameters that are lists, which statements read with `json_each`.
_LISTS = frozenset({"keys", "names", "ids", "queues"})


class Transaction:
    def __init__(self, connection: Connection, topics: set[str]) -> None:
        """`topics` collects those whose watchers are to be notified after the commit."""
        self._db, self._topics, self.now = connection, topics, time.time()

    def rows(self, name: str, values: dict[str, Any]) -> list[Any]:
        return self._db.execute(SQL[name], self._bound(values)).fetchall()

    def _bound(self, values: dict[str, Any]) -> dict[str, Any]:
        values = {**values, "now": self.now}
        for parameter in _LISTS.intersection(values):
            values[parameter] = json.dumps(values[parameter])
        return values

    def run(self, name: str, values: dict[str, Any]) -> Written:
        if name in _OPERATIONS:
            getattr(self, name)(**values)
            return Written(0, [])
        cursor = self._db.cursor()
        rows = with_cleanup(
            lambda: cursor.execute(SQL[name], self._bound(values)).fetchall(), cursor.close
        )
        if name in _NOTIFYING:
            self._topics.update([topic for (topic,) in rows])
        return Written(len(rows) or cursor.rowcount, rows)

    def run_each(self, name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            self._db.executemany(SQL[name], rows)

    def push(self, jobs: Sequence[NewJob]) -> None:
        singles = len(jobs)
        if singles > CHUNK_JOBS and max([len(job.message) for job in jobs]) <= SMALL_BYTES:
            singles = (singles - 1) % CHUNK_JOBS + 1
        self._db.executemany(SQL["push"], [(*job, self.now) for job in jobs[:singles]])
        for start in range(singles, len(jobs), CHUNK_JOBS):
            fields = chain.from_iterable(jobs[start : start + CHUNK_JOBS])
            self._db.execute(SQL["push_chunk"], (*fields, self.now))
        self._topics.update([job.queue for job in jobs if job.state != "failed"])
        if sizes := [len(job.message) + len(job.errors) for job in jobs if job.prunable]:
            self.run("add_usage", {"jobs": len(sizes), "bytes": sum(sizes)})
        for wake in {Wake(j.wait_queue or "", j.queue) for j in jobs if j.state == "blocked"}:
            self.wake(wake)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        if held := [
            outcome for outcome in outcomes if outcome.entry or outcome.follow_ups or outcome.values
        ]:
            held = list(self._whose_claim_holds(held))
        completed = defaultdict(list)
        for outcome in outcomes:
            if outcome.action == "complete":
                completed[outcome.claim.token].append(outcome.claim.key)
            else:
                self._keep(outcome)
        for token, keys in completed.items():
            self._db.execute(SQL["complete"], {"token": token, "keys": str(keys)})
        if held:
            self.write_values([value for outcome in held for value in outcome.values])
            if follow_ups := [job for outcome in held for job in outcome.follow_ups]:
                self.push(follow_ups)
            if entries := [outcome.entry for outcome in held if outcome.entry]:
                self.add_history(entries)

    def add_history(self, entries: Sequence[HistoryEntry]) -> None:
        [(start,)] = self._db.execute(SQL["end_of_history"]).fetchall()
        rows, end, room = [], start, entries[-1].room // BLOCK_BYTES
        for entry in entries:
            rows.append((end, blocks := entry.blocks, self.now, entry.id, entry.data))
            end += blocks
        self._db.executemany(SQL["add_entry"], rows)
        self._db.execute(SQL["displace_history"], (start - room, end - room))

    def _keep(self, outcome: Outcome) -> None:
        """Apply an outcome that leaves its job in the storage."""
        new = outcome.replacement
        values = {name: new and getattr(new, name) for name in ("queue", "priority", "message")}
        values |= outcome._asdict() | outcome.claim._asdict()
        if self.run(outcome.action, values).changed and outcome.prunable:
            self.run("add_failure_usage", values)

    def _whose_claim_holds(self, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
        rows = self.rows("held", {"keys": [outcome.claim.key for outcome in outcomes]})
        held = {(key, token) for key, token, _, _ in rows}
        for outcome in outcomes:
            if outcome.claim in held:
                held.remove(outcome.claim)
                yield outcome

    def held(self, claims: Sequence[Claim]) -> dict[Claim, ClaimState]:
        """The present claims on these claims' jobs."""
        rows = self.rows("held", {"keys": [claim.key for claim in claims]}) if claims else []
        return {
            Claim(key, token): ClaimState(locks, bool(cancelled))
            for key, token, locks, cancelled in rows
        }

    def values(self, names: list[str]) -> dict[str, bytes]:
        return dict(self.rows("get_values", {"names": names})) if names else {}

    def write_values(self, values: Sequence[Value]) -> None:
        for name, run in groupby(value_statements(values), itemgetter(0)):
            self.run_each(name, [parameters | {"now": self.now} for _, parameters in run])

    def add_member(self, name: str, member: str, ttl: float | None) -> int:
        values = {"name": name, "member": member, "ttl": ttl}
        for step in ("drop_expired_set", "touch_set", "grow_set", "add_member"):
            self.rows(step, values)
        [(size,)] = self.rows("set_size", values)
        return int(size)

    def wake(self, wake: Wake) -> None:
        self.run("wake", wake._asdict())

    def backfill(self, limit: int) -> None:
        [(start,)] = self.rows("backfill_start", {"limit": limit})
        self.run("backfill_batch", {"start": start})
        self.run("advance_backfill", {"start": start})

    def claim(self, request: ClaimRequest) -> list[Record]:
        db, limit = self._db, request.limit
        if request.reap:
            self.run("reap", {"instant": self.now})
        if not limit:
            return []
        for queue in request.queues:
            wanted = {"queue": queue, "now": self.now, "limit": max(limit, STEP_ROWS)}
            if due := db.execute(SQL["due"], wanted).fetchall():
                db.executemany(SQL["promote"], due)
        values = {"min_priority": request.min_priority, "limit": limit, "token": new_token()}
        cursors: list[Cursor] = []

        def choose() -> list[Record]:
            for queue in request.queues:
                cursors.append(db.execute(SQL["candidates"], {**values, "queue": queue}))
            return _first_jobs(cursors, limit)

        # A cursor that stays open would keep the connection on an old snapshot.
        if jobs := with_cleanup(choose, lambda: list(map(Cursor.close, cursors))):
            keys = str([job.key for job in jobs])
            db.execute(SQL["take"], {**values, "keys": keys, "deadline": self.now + request.lease})
        return jobs


def _first_jobs(cursors: list[Cursor], limit: int) -> list[Record]:
    """Read no more messages than the claim will return."""
    queues = [map(to_record, cursor) for cursor in cursors]
    merged: Iterator[Record]
    if len(queues) == 1:
        [merged] = queues
    else:
        merged = interleave_lazily([((job.priority, job) for job in q) for q in queues], limit)
    jobs, size = [], 0
    for job in merged:
        jobs.append(job)
        if (size := size + len(job.message)) > CLAIM_BYTES:
            break
    return jobs
