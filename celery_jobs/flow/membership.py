"""A batch's counts and callbacks, kept in step with its members' outcomes."""

import base64
import json
from functools import lru_cache
from typing import Any

from celery_jobs.flow.counts import Counts
from celery_jobs.flow.locks import parse_locks
from celery_jobs.flow.rule import Rule
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import NewJob, Record

#: How long a finished batch can be looked up, and its failed members can still complete it.
KEEP_SECONDS = 30 * 24 * 3600
COUNTS = ("total", "succeeded", "failed", "dropped")
#: A stored callback is a list of these. A worker of schema 1 can read no other.
_CALLBACK_FIELDS = (
    "id", "name", "queue", "priority", "message", "state", "delay", "attempts", "errors",
    "prunable", "error", "line", "ties",
)  # fmt: skip


def key_of(batch_id: str) -> str:
    return f"batch:{batch_id}"


def callbacks_of(key: str) -> str:
    """The name of the batch's callbacks. They are large, so they are kept apart from its counts."""
    return key.replace("batch:", "batch-callbacks:", 1)


@lru_cache(64)
def has_only_batch_lock(locks: str) -> bool:
    return bool(locks) and list(json.loads(locks)) == [Membership.kind]


def batch_of(job: NewJob | Record) -> str | None:
    """The key of the job's batch, if it is a member of one."""
    lock = parse_locks(job.locks).get(Membership.kind)
    return str(lock[0]) if lock else None


def batch_id_of(job: Record) -> str | None:
    return (key := batch_of(job)) and key.removeprefix(key_of(""))


def pack(job: NewJob) -> list[Any]:
    fields = job._asdict() | {"message": base64.b64encode(job.message).decode()}
    return [fields[name] for name in _CALLBACK_FIELDS]


def unpack(fields: list[Any]) -> NewJob:
    job = NewJob(**dict(zip(_CALLBACK_FIELDS, fields, strict=True)))
    return job._replace(message=base64.b64decode(job.message))


class Membership(Rule):
    """The lock is [key], with "failed" after it while the member counts as failed."""

    kind = "batch"
    is_checked_at_start = True

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        _add_member(transaction, lock[0])

    @classmethod
    def forbids(cls, transaction: Transaction, lock: list[Any]) -> bool:
        """A failed member runs when someone retries it, whatever has become of its batch."""
        return len(lock) == 1 and bool(transaction.counts(lock[0]).peek("cancelled"))

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if end_state == "waiting" or not (batch := counts_of(transaction, lock[0])):
            return lock
        if len(lock) > 1:
            batch.add("failed", -1)
        batch.add("succeeded" if end_state == "completed" else end_state)
        advance(transaction, batch)
        return [lock[0], "failed"] if end_state == "failed" else None


def counts_of(transaction: Transaction, key: str) -> Counts | None:
    """The state of a batch, unless it has expired."""
    batch = transaction.counts(key)
    return batch if batch.exists else None


def _add_member(transaction: Transaction, key: str, also_as: str | None = None) -> None:
    if batch := counts_of(transaction, key):
        batch.add("total")
        batch.set(touched=transaction.now)
        if also_as:
            batch.add(also_as)


def borrow(transaction: Transaction, key: str) -> None:
    """Count a job that is not the batch's own, and that cancelling the batch leaves alone."""
    _add_member(transaction, key, "borrowed")


def count_as_failed(transaction: Transaction, key: str) -> None:
    _add_member(transaction, key, "failed")


def is_cancelled(transaction: Transaction, key: str | None) -> bool:
    return bool(key and transaction.counts(key).is_positive(cancelled=1))


def borrowed_ended(
    transaction: Transaction, job: Record, lock: list[Any], end_state: str
) -> list[Any] | None:
    if not (batch := counts_of(transaction, lock[0])) or is_cancelled(transaction, lock[0]):
        return None
    if len(lock) == 1:
        batch.add("borrowed", -1)
    return Membership.ended(transaction, job, lock, end_state)


def advance(transaction: Transaction, batch: Counts) -> None:
    """Have this write finish the batch and store its callbacks, if their time has come."""
    transaction.before_write.setdefault(_advance_all, []).append(batch)


def _advance_all(transaction: Transaction, batches: list[Counts]) -> None:
    for batch in dict.fromkeys(batches):
        cancelled = batch.is_positive(cancelled=1)
        if cancelled and (borrowed := int(batch.get("borrowed"))):
            batch.add("borrowed", -borrowed)
            batch.add("dropped", borrowed)
        finished = batch.is_positive(sealed=1) and not batch.is_positive(
            total=1, succeeded=-1, failed=-1, dropped=-1
        )
        due = []
        if "catch" in batch.peek("callbacks") and batch.is_positive(failed=1):
            due.append("catch")
        if finished:
            if not cancelled and not batch.is_positive(total=1, succeeded=-1):
                due.append("then")
            due.append("always")
            batch.set(finished_at=transaction.now)
            batch.ttl = KEEP_SECONDS
        if due:
            _store_callbacks(transaction, batch, due)


def _store_callbacks(transaction: Transaction, batch: Counts, due: list[str]) -> None:
    """A callback leaves its value by compare-and-set, so that it is stored exactly once."""
    name = callbacks_of(batch.name)
    if callbacks := transaction.get(name) or {}:
        transaction.change.jobs += [
            unpack(callbacks.pop(when)) for when in due if when in callbacks
        ]
        transaction.put(name, callbacks or None, batch.ttl)
    batch.set(callbacks=list(callbacks))
