"""The operations that read the same on every SQL database."""

import heapq
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from celery_jobs.storage.base import Listable, Noticeboard, Storage, ValueStore, Watchable
from celery_jobs.storage.records import Claim, Demand, Outcome, Record

PAGE_ROWS = 500
PAGE_BYTES = 4 * 1024 * 1024
#: Long deletions go in steps of this many rows, so that dispatches get in between.
STEP_ROWS = 2000
WAITING = ("ready", "scheduled")

Statement = tuple[str, dict[str, Any]]


class Written(NamedTuple):
    changed: int
    rows: list[Any]


class SQLStorage(Storage, Listable, Watchable, ValueStore, Noticeboard):
    @abstractmethod
    def _read(self, query: str, **values: Any) -> list[Any]: ...

    @abstractmethod
    def _write(
        self, statements: Sequence[Statement], *, durable: bool = False, wake: Sequence[str] = ()
    ) -> list[Written]:
        """Run the statements in one transaction, then wake the watchers of these queues."""

    def claim(self, demand: Demand) -> list[Record]:
        return self.finish_and_claim((), demand)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self.finish_and_claim(outcomes, Demand((), 0, 0))

    @staticmethod
    def _transition(outcome: Outcome) -> Statement:
        """The statement for an outcome that keeps the job."""
        new = outcome.replacement
        return outcome.action, {
            **outcome.claim._asdict(),
            "attempts": outcome.attempts,
            "errors": outcome.errors,
            "delay": float(outcome.delay),
            "prunable": outcome.prunable,
            "queue": new and new.queue,
            "priority": new and new.priority,
            "message": new and new.message,
        }

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        ordered = sorted(claims)  # One locking order for everyone.
        results = self._write(
            [("renew", {**c._asdict(), "lease": lease, "started": started}) for c in ordered],
            durable=started,
        )
        return [claim for claim, result in zip(ordered, results, strict=True) if not result.changed]

    def failed(
        self, *, queue: str | None = None, name: str | None = None, id: str | None = None
    ) -> Iterator[Record]:
        if id is not None:
            for job in map(to_record, self._read("failed_by_id", id=id)):
                if queue in (None, job.queue) and name in (None, job.name):
                    yield job
            return
        key, failed_at = 0, math.inf
        while page := self._read(
            "failed_page", queue=queue, name=name, key=key, failed_at=failed_at, limit=PAGE_ROWS
        ):
            yield from (job for job in self._load(page) if job.state == "failed")
            key, _, failed_at = page[-1]

    def _load(self, page: Sequence[Any]) -> Iterator[Record]:
        """Fetch the jobs of (key, size, …) rows in that order, a few megabytes at a time."""
        keys, size = [], 0
        for position, row in enumerate(page, 1):
            keys.append(row[0])
            size += row[1]
            if size >= PAGE_BYTES or position == len(page):
                found = {job[0]: job for job in self._read("by_keys", keys=keys)}
                yield from (to_record(found[key]) for key in keys if key in found)
                keys, size = [], 0

    def retry(self, job: Record, message: bytes) -> bool:
        values = {"key": job.key, "failed_at": job.failed_at, "message": message}
        return bool(self._write([("retry", values)], durable=True, wake=[job.queue])[0].changed)

    def flush(self, *, id: str | None = None, keep: int | None = None) -> int:
        if id is not None:
            return self._write([("flush_by_id", {"id": id})], durable=True)[0].changed
        if keep is not None:
            return self._delete_in_steps("prune", durable=False, keep=keep)
        return self._delete_in_steps("flush_some", until=self._read("clock")[0][0])

    def _delete_in_steps(self, query: str, durable: bool = True, **values: Any) -> int:
        total, changed = 0, STEP_ROWS
        while changed == STEP_ROWS:
            [(changed, _)] = self._write([(query, {**values, "limit": STEP_ROWS})], durable=durable)
            total += changed
        return total

    def count(self, queue: str | None = None) -> int:
        return int(self._read("count" if queue is None else "count_queue", queue=queue)[0][0])

    def pending(self, queue: str | None = None) -> Iterator[Record]:
        streams = [
            self._waiting(state, name)
            for state in WAITING
            for name in (self._queues(state) if queue is None else [queue])
        ]
        page: list[Any] = []
        for row in heapq.merge(*streams, key=lambda row: (-row[2], row[0])):
            if not page or page[-1] != row:  # A job that just fell due is in two streams.
                if len(page) == PAGE_ROWS:
                    yield from self._still_waiting(page)
                    page = []
                page.append(row)
        yield from self._still_waiting(page)

    def _still_waiting(self, page: Sequence[Any]) -> Iterator[Record]:
        return (job for job in self._load(page) if job.state in WAITING and not job.cancelled)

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

    def cancel(self, ids: Sequence[str]) -> None:
        self._write([("cancel", {"id": id}) for id in sorted(ids)], durable=True)

    def purge(self, queue: str) -> int:
        return self._delete_in_steps("purge_some", queue=queue, until=self._read("clock")[0][0])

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

    def post(self, board: str, notice: bytes) -> None:
        values = {"board": board, "notice": notice, "ttl": self.NOTICE_SECONDS}
        self._write([("tidy_board", values), ("post", values)], wake=[board])

    def read(self, board: str, cursor: str | None) -> tuple[str, list[bytes]]:
        if cursor is None:
            return str(self._read("last_notice")[0][0]), []
        rows = self._read("read_notices", board=board, key=int(cursor), limit=PAGE_ROWS)
        return str(rows[-1][0]) if rows else cursor, [notice for _, notice in rows]


to_record = Record._make
