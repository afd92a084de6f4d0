"""The operations that read the same on every SQL database."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery_jobs.errors import Contention
from celery_jobs.storage.base import new_token
from celery_jobs.storage.full import CONTROL_TOPIC
from celery_jobs.storage.paging import PAGE_ROWS, STEP_ROWS, by_size, list_pending
from celery_jobs.storage.records import (
    WAITING,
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
from celery_jobs.storage.sql.history import SQLHistory
from celery_jobs.storage.sql.queries import Statement, to_record
from celery_jobs.storage.sql.retention import FORGET_USAGE, prune

BACKFILL_ROWS = 5000


class SQLStorage(SQLHistory):
    """Each dialect has its own form of these statements: push, wake and backfill."""

    def check(self) -> None:
        self._read("clock")

    def _backfill_step(self) -> None:
        if not self.is_backfilled:
            self.is_backfilled = not self._read_one("needs_backfill")
        if not self.is_backfilled:
            with suppress(Contention):
                self._write([("backfill", {"limit": BACKFILL_ROWS})], brief_wait=True)

    def push(self, jobs: Sequence[NewJob]) -> None:
        if jobs:
            self._write([("push", {"jobs": jobs})], durable=True)

    def claim(self, request: ClaimRequest) -> list[Record]:
        return self.finish_and_claim((), request)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            self.finish_and_claim(outcomes, ClaimRequest((), 0, 0))

    def set_lost(self, lost: Mapping[Claim, int]) -> None:
        self._write([("set_lost", {**claim._asdict(), "lost": n}) for claim, n in lost.items()])

    def set_job_state(self, claim: Claim, name: str, data: bytes) -> bool:
        values = {**claim._asdict(), "name": name, "data": data}
        [stored] = self._write([("set_job_state", values)], durable=True)
        return bool(stored.rows)

    def job_state(self, key: int) -> dict[str, bytes]:
        return dict(self._read("job_state", key=key))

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

    def flush(self, *, id: str | None = None, keep: int | None = None) -> int:
        if id is not None:
            deleted = self._write([("flush_by_id", {"id": id})], durable=True)[0].changed
        elif keep is not None:
            deleted = self._delete_in_steps("prune", durable=False, keep=keep)
        else:
            deleted = self._delete_in_steps("flush_some", until=self._read_one("clock"))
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
        return int(self._read_one("count" if queue is None else "count_queue", queue=queue))

    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        found = self._read("queues") if queue is None else [(state, queue) for state in states]
        streams = [self._waiting(state, name) for state, name in found if state in states]
        return list_pending(streams, states, self.fetch)

    def queues(self) -> list[str]:
        return sorted({name for _, name in self._read("queues")})

    def _waiting(self, state: str, queue: str) -> Iterator[Any]:
        key, priority = 0, 2**15 - 1
        while page := self._read(
            "pending_page", state=state, queue=queue, key=key, priority=priority, limit=PAGE_ROWS
        ):
            yield from page
            key, _, priority = page[-1]

    def get(self, id: str) -> Record | None:
        return next(map(to_record, self._read("get", id=id)), None)

    def when_a_lease_has_ended(self) -> float | None:
        return next((float(now) for (now,) in self._read("when_a_lease_has_ended")), None)

    def find(self, ids: Sequence[str]) -> list[Record]:
        return list(map(to_record, self._read("find", ids=list(ids))))

    def claimed(self) -> list[Record]:
        return list(map(to_record, self._read("claimed")))

    def cancel(self, keys: Sequence[int]) -> list[Claim]:
        keys = sorted(set(keys))
        statements: list[Statement] = [("cancel", {"key": key}) for key in keys]
        *results, held = self._write([*statements, ("held", {"keys": keys})], durable=True)
        marked = {key for key, result in zip(keys, results, strict=True) if result.changed}
        return [Claim(key, token or "") for key, token, *_ in held.rows if key in marked]

    def make_due(self, keys: Sequence[int]) -> int:
        results = self._write([("make_due", {"key": key}) for key in sorted(keys)], durable=True)
        return sum(result.changed for result in results)

    def purge(self, queue: str) -> int:
        [cancelled] = self._write([("cancel_jobs_with_locks", {"queue": queue})], notify=[queue])
        deleted = self._delete_in_steps("purge_some", queue=queue, until=self._read_one("clock"))
        return cancelled.changed + self._after_deleting(deleted)

    def next_due(self, queues: Sequence[str]) -> float | None:
        wait = self._read_one("next_due", queues=list(queues))
        return None if wait is None else max(0.0, wait)

    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot:
        [[(now,)], values, rows] = self._query(
            [
                ("clock", {}),
                ("get_values", {"names": list(names)}),
                ("held", {"keys": [claim.key for claim in claims]}),
            ]
        )
        held = {
            Claim(key, token): ClaimState(locks, bool(cancelled))
            for key, token, locks, cancelled in rows
        }
        return Snapshot(
            now, dict.fromkeys(names) | dict(values), {c: held[c] for c in claims if c in held}
        )

    def peek_wait_queue(self, wait_queue: str, queue: str, limit: int) -> list[float]:
        rows = self._read("peek", wait_queue=wait_queue, queue=queue, limit=limit)
        return [available_at for (available_at,) in rows]

    def claim_wait_queue(
        self, wait_queue: str, queue: str, limit: int, lease: float
    ) -> list[Record]:
        wake = Wake(wait_queue, queue)._asdict()
        values = {**wake, "limit": limit, "lease": lease, "token": new_token()}
        claimed, _ = self._write([("claim_wait_queue", values), ("wake", wake)])
        return sorted(map(to_record, claimed.rows), key=lambda job: (-job.priority, job.key))

    def blocked_heads(self, cursor: str | None, limit: int) -> tuple[str | None, list[Record]]:
        wait_queue, queue = json.loads(cursor) if cursor else ("", "")
        rows = self._read("wait_queue_heads", wait_queue=wait_queue, queue=queue, limit=limit)
        heads = list(map(to_record, rows))
        blocked = [job for job in heads if job.state == "blocked"]
        if len(heads) < limit:
            return None, blocked
        return json.dumps([heads[-1].wait_queue, heads[-1].queue]), blocked

    def set_paused(self, queue: str, paused: bool) -> None:
        statement = "pause" if paused else "resume", {"queue": queue}
        self._write([statement], durable=True, notify=[queue, CONTROL_TOPIC])

    def paused(self) -> set[str]:
        return {queue for (queue,) in self._read("paused")}

    def queue_counts(self) -> list[QueueCount]:
        counts = map(QueueCount._make, self._read("queue_counts"))
        return [count for count in counts if count.jobs]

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
