"""The operations that read the same on every SQL database."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from celery_jobs.storage.base import new_token
from celery_jobs.storage.full import CONTROL_TOPIC, FullStorage
from celery_jobs.storage.paging import PAGE_ROWS, STEP_ROWS, by_size, list_pending
from celery_jobs.storage.records import (
    WAITING,
    Change,
    Claim,
    ClaimRequest,
    ClaimState,
    FailureGroup,
    NewJob,
    Outcome,
    QueueCount,
    Record,
    Retention,
    Snapshot,
    State,
    Wake,
)
from celery_jobs.storage.sql.queries import Statement
from celery_jobs.storage.sql.retention import FORGET_USAGE, count_outcomes, count_pushes, prune

#: The statements that return the queue of each job that they may have made claimable.
WAKING = ("release", "requeue", "cancel", "wake", "reap_before")


class Written(NamedTuple):
    changed: int
    rows: list[Any]


class SQLStorage(FullStorage):
    """A dialect also runs three statements of its own making: push, complete and expect."""

    @abstractmethod
    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        """Run statements that only read."""

    @abstractmethod
    def _write(
        self, statements: Sequence[Statement], *, durable: bool = False, wake: Iterable[str] = ()
    ) -> list[Written]:
        """Run the statements in one transaction, then wake the watchers of these queues."""

    def _read(self, query: str, **values: Any) -> list[Any]:
        return self._query([(query, values)])[0]

    def push(self, jobs: Sequence[NewJob]) -> None:
        self._write(_pushes(jobs), durable=True, wake=_queues_of(jobs))

    def claim(self, demand: ClaimRequest) -> list[Record]:
        return self.finish_and_claim((), demand)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self.finish_and_claim(outcomes, ClaimRequest((), 0, 0))

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        ordered = sorted(claims)  # One locking order for everyone.
        results = self._write(
            [("renew", {**c._asdict(), "lease": lease, "started": started}) for c in ordered],
            durable=started,
        )
        return [claim for claim, result in zip(ordered, results, strict=True) if not result.changed]

    def failed(
        self,
        *,
        queue: str | None = None,
        name: str | None = None,
        error: str | None = None,
        id: str | None = None,
    ) -> Iterator[Record]:
        wanted = {"queue": queue, "name": name, "error": error}
        if id is not None:
            yield from map(to_record, self._read("failed_by_id", id=id, **wanted))
            return
        key, failed_at = 0, math.inf
        while page := self._read(
            "failed_page", key=key, failed_at=failed_at, limit=PAGE_ROWS, **wanted
        ):
            yield from (job for job in by_size(page, self.fetch) if job.state == "failed")
            key, _, failed_at = page[-1]

    def fetch(self, keys: list[int]) -> Iterable[Record]:
        return map(to_record, self._read("by_keys", keys=keys))

    def retry(self, jobs: Sequence[Record]) -> int:
        statements = [
            ("retry", {"key": job.key, "failed_at": job.failed_at, "message": job.message})
            for job in sorted(jobs)
        ]
        results = self._write(statements, durable=True, wake={job.queue for job in jobs})
        return self._after_changing_failures(sum(result.changed for result in results))

    def flush(self, *, id: str | None = None, keep: int | None = None) -> int:
        if id is not None:
            deleted = self._write([("flush_by_id", {"id": id})], durable=True)[0].changed
        elif keep is not None:
            deleted = self._delete_in_steps("prune", durable=False, keep=keep)
        else:
            deleted = self._delete_in_steps("flush_some", until=self._read("clock")[0][0])
        return self._after_deleting(deleted)

    def prune_failures(self, retention: Retention) -> int:
        return prune(retention, self._read, self._write)

    def _after_changing_failures(self, changed: int) -> int:
        if changed:
            self._write(FORGET_USAGE)
        return changed

    def _after_deleting(self, deleted: int) -> int:
        """An operator may delete or rewrite jobs while no worker is there to erase their traces."""
        if self._after_changing_failures(deleted):
            self.erase_deleted()
        return deleted

    def _delete_in_steps(self, query: str, durable: bool = True, **values: Any) -> int:
        total, changed = 0, STEP_ROWS
        while changed == STEP_ROWS:
            [(changed, _)] = self._write([(query, {**values, "limit": STEP_ROWS})], durable=durable)
            total += changed
        return total

    def count(self, queue: str | None = None) -> int:
        return int(self._read("count" if queue is None else "count_queue", queue=queue)[0][0])

    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        streams = [
            self._waiting(state, name)
            for state in states
            for name in (self._queues(state) if queue is None else [queue])
        ]
        return list_pending(streams, states, self.fetch)

    def queues(self) -> list[str]:
        return sorted({name for state in (*WAITING, "running") for name in self._queues(state)})

    def _queues(self, state: str) -> Iterator[str]:
        queue = ""
        while (queue := self._read("next_queue", state=state, queue=queue)[0][0]) is not None:
            yield queue

    def _waiting(self, state: str, queue: str) -> Iterator[Any]:
        key, priority = 0, 2**15 - 1
        while page := self._read(
            "pending_page", state=state, queue=queue, key=key, priority=priority, limit=PAGE_ROWS
        ):
            yield from page
            key, _, priority = page[-1]

    def get(self, id: str) -> Record | None:
        return next(map(to_record, self._read("get", id=id)), None)

    def blocked_heads(self, cursor: str | None, limit: int) -> tuple[str | None, list[Record]]:
        heads: dict[tuple[str | None, str], Record] = {}
        for job in self.pending(None, ("ready", "blocked")):
            heads.setdefault((job.line, job.queue), job._replace(message=b"", errors=""))
        return None, [job for job in heads.values() if job.state == "blocked"]

    def find(self, ids: Sequence[str]) -> list[Record]:
        found = self._query([("find", {"id": id}) for id in set(ids)])
        return sorted(
            to_record(row)._replace(message=b"", errors="") for rows in found for row in rows
        )

    def reap_before(self, instant: float) -> None:
        self._write([("reap_before", {"instant": instant})])

    def set_ttl(self, names: Sequence[str], ttl: float | None) -> None:
        self._write([("set_ttl", {"name": name, "ttl": ttl}) for name in sorted(names)])

    def cancel(self, keys: Sequence[int]) -> None:
        statements = [("cancel", {"key": key}) for key in sorted(keys)]
        self._write(statements, durable=True, wake=[CONTROL_TOPIC])

    def purge(self, queue: str) -> int:
        [(tied, _)] = self._write([("purge_tied", {"queue": queue})], wake=[queue])
        until = self._read("clock")[0][0]
        deleted = self._delete_in_steps("purge_some", queue=queue, until=until)
        return tied + self._after_deleting(deleted)

    def next_due(self, queues: Sequence[str]) -> float | None:
        waits = [self._read("next_due", queue=queue)[0][0] for queue in queues]
        return min((max(0.0, wait) for wait in waits if wait is not None), default=None)

    def get_values(self, names: Sequence[str]) -> list[bytes | None]:
        found: Mapping[str, bytes] = dict(self._read("get_values", names=list(names)))
        return [found.get(name) for name in names]

    def set_value(self, name: str, value: bytes, ttl: float | None) -> None:
        # Each write clears a few expired rows, so that no clean-up job is needed.
        self._write([("set_value", {"name": name, "value": value, "ttl": ttl}), ("expire", {})])

    def delete_value(self, name: str) -> None:
        self._write([("delete_value", {"name": name})])

    def add_member(self, name: str, member: str, ttl: float | None) -> int:
        values = {"name": name, "member": member, "ttl": ttl}
        steps = ("drop_expired_set", "touch_set", "grow_set", "add_member", "set_size")
        return int(self._write([(step, values) for step in steps])[-1].rows[0][0])

    def members(self, name: str) -> set[str]:
        return {member for (member,) in self._read("members", name=name)}

    def publish(self, board: str, notice: bytes) -> None:
        values = {"board": board, "notice": notice, "ttl": self.MESSAGE_SECONDS}
        self._write([("tidy_board", values), ("post", values)], wake=[board])

    def read_published(self, board: str, cursor: str | None) -> tuple[str, list[bytes]]:
        if cursor is None:
            return str(self._read("last_notice")[0][0]), []
        rows = self._read("read_notices", board=board, key=int(cursor), limit=PAGE_ROWS)
        return str(rows[-1][0]) if rows else cursor, [notice for _, notice in rows]

    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot:
        [[(now,)], values, rows] = self._query(
            [
                ("clock", {}),
                ("get_values", {"names": list(names)}),
                ("held", {"keys": [claim.key for claim in claims]}),
            ]
        )
        held = {Claim(key, token): ClaimState(ties, bool(flag)) for key, token, ties, flag in rows}
        return Snapshot(
            now, dict.fromkeys(names) | dict(values), {c: held[c] for c in claims if c in held}
        )

    def commit(self, change: Change) -> bool:
        statements: list[Statement] = [
            ("expect", {"values": change.expected, "claims": change.claims})
        ]
        statements += [
            (
                "delete_value" if value is None else "set_value",
                {"name": n, "value": value, "ttl": ttl},
            )
            for n, (value, ttl) in change.values.items()
        ]
        statements += [("set_ties", {**c._asdict(), "ties": t}) for c, t in change.locks.items()]
        statements += [*transitions(change.outcomes), *_pushes(change.jobs)]
        statements += [("cancel", {"key": key}) for key in change.cancel]
        statements += [("wake", wake._asdict()) for wake in change.wakes]
        topics = _queues_of(change.jobs) | ({CONTROL_TOPIC} if change.cancel else set())
        statements += [("expire", {})] * any(ttl for _, ttl in change.values.values())
        try:
            self._write(statements, durable=self._syncs(change), wake=topics)
        except Conflict:
            return False
        return True

    def _syncs(self, change: Change) -> bool:
        return change.must_last

    def peek_wait_queue(self, line: str, queue: str, limit: int) -> list[float]:
        return [since for (since,) in self._read("peek", line=line, queue=queue, limit=limit)]

    def claim_wait_queue(self, line: str, queue: str, limit: int, lease: float) -> list[Record]:
        values = {
            "line": line,
            "queue": queue,
            "limit": limit,
            "lease": lease,
            "token": new_token(),
        }
        wake = Wake(line, queue)._asdict()
        [(_, rows), _] = self._write([("claim_line", values), ("wake", wake)])
        return sorted(map(to_record, rows), key=lambda job: (-job.priority, job.key))

    def set_paused(self, queue: str, paused: bool) -> None:
        statement = "pause" if paused else "resume", {"queue": queue}
        self._write([statement], durable=True, wake=[queue, CONTROL_TOPIC])

    def paused(self) -> set[str]:
        return {queue for (queue,) in self._read("paused")}

    def queue_counts(self) -> list[QueueCount]:
        states: tuple[State, ...] = (*WAITING, "running")
        return [
            QueueCount(queue, state, *row)
            for state in states
            for queue in self._queues(state)
            for row in self._read("tally", state=state, queue=queue)
            if row[0]
        ]

    def failure_groups(self) -> list[FailureGroup]:
        return list(map(FailureGroup._make, self._read("failure_groups")))

    def delete(self, jobs: Sequence[Record]) -> int:
        statements = [("delete", {"key": j.key, "failed_at": j.failed_at}) for j in sorted(jobs)]
        results = self._write(statements, durable=True)
        return self._after_deleting(sum(result.changed for result in results))

    def rewrite(self, pairs: Sequence[tuple[Record, Record]]) -> int:
        statements = [
            ("rewrite", {**new._asdict(), "old_message": old.message, "old_errors": old.errors})
            for old, new in sorted(pairs)
        ]
        results = self._write(statements, durable=True)
        return self._after_deleting(sum(result.changed for result in results))

    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        after = prefix
        while page := self._read("values_page", after=after, limit=100):
            yield from takewhile(lambda row: row[0].startswith(prefix), page)
            if not (after := page[-1][0]).startswith(prefix):
                return


class Conflict(Exception):
    """What the statement "expect" raises."""


to_record = Record._make


def transitions(outcomes: Sequence[Outcome]) -> list[Statement]:
    outcomes = list({outcome.claim: outcome for outcome in outcomes}.values())
    completed = [outcome.claim for outcome in outcomes if outcome.action == "complete"]
    statements = count_outcomes(outcomes)
    for outcome in outcomes:
        claim = outcome.claim._asdict()
        if outcome.follow_ups or outcome.values:
            statements.append(("renew", {**claim, "lease": 0, "started": False}))  # Locks the row.
        for name, values in _pushes(outcome.follow_ups):
            statements.append(("push_if_held" if name == "push" else name, values | claim))
        for value in outcome.values:
            name = "delete_value_if_held" if value.data is None else "set_value_if_held"
            statements += [(name, value._asdict() | claim), ("expire", {})]
    statements += [("complete", {"claims": completed})] if completed else []
    for outcome in outcomes:
        if outcome.action != "complete":
            new = outcome.replacement
            changed = {
                name: new and getattr(new, name) for name in ("queue", "priority", "message")
            }
            values = {**outcome._asdict(), **outcome.claim._asdict(), **changed}
            statements.append((outcome.action, values))
    return statements


def _pushes(jobs: Sequence[NewJob]) -> list[Statement]:
    lines = dict.fromkeys((job.line, job.queue) for job in jobs if job.state == "blocked")
    wakes = [("wake", Wake(line or "", queue)._asdict()) for line, queue in lines]
    return [*count_pushes(jobs), ("push", {"jobs": jobs}), *wakes] if jobs else []


def _queues_of(jobs: Sequence[NewJob]) -> set[str]:
    return {job.queue for job in jobs if job.state != "failed"}
