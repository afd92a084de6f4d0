"""A batch's counts and callbacks, kept in step with its members' outcomes."""

import base64
import json
from functools import lru_cache
from typing import Any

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


def cell_of(batch_id: str) -> str:
    return f"batch:{batch_id}"


def callbacks_of(key: str) -> str:
    """The name of the batch's callbacks. They are large, so they are kept apart from its counts."""
    return key.replace("batch:", "batch-callbacks:", 1)


@lru_cache(64)
def is_only_tie(locks: str) -> bool:
    return bool(locks) and list(json.loads(locks)) == [Membership.kind]


def batch_of(job: NewJob | Record) -> str | None:
    """The key of the job's batch, if it is a member of one."""
    lock = parse_locks(job.locks).get(Membership.kind)
    return str(lock[0]) if lock else None


def pack(job: NewJob) -> list[Any]:
    fields = job._asdict() | {"message": base64.b64encode(job.message).decode()}
    return [fields[name] for name in _CALLBACK_FIELDS]


def unpack(fields: list[Any]) -> NewJob:
    job = NewJob(**dict(zip(_CALLBACK_FIELDS, fields, strict=True)))
    return job._replace(message=base64.b64decode(job.message))


class Membership(Rule):
    """The lock is [key], with "failed" after it while the member counts as failed."""

    kind = "batch"

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        if state := transaction.get(lock[0]):
            state["total"] += 1
            state["touched"] = transaction.now
            transaction.put(lock[0], state)

    @classmethod
    def forbids(cls, transaction: Transaction, lock: list[Any]) -> bool:
        """A failed member runs when someone retries it, whatever has become of its batch."""
        return len(lock) == 1 and bool((transaction.peek(lock[0]) or {}).get("cancelled"))

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if end_state == "waiting" or not (state := transaction.get(lock[0])):
            return lock
        state["failed"] -= len(lock) > 1
        state[{"completed": "succeeded"}.get(end_state, end_state)] += 1
        advance(transaction, lock[0], state)
        return [lock[0], "failed"] if end_state == "failed" else None


def borrow(transaction: Transaction, job: NewJob, key: str) -> None:
    """Count a job that is not the batch's own, and that cancelling the batch leaves alone."""
    Membership.stored(transaction, job, [key])
    if state := transaction.get(key):
        state["borrowed"] += 1


def count_as_failed(transaction: Transaction, job: NewJob, key: str) -> None:
    Membership.stored(transaction, job, [key])
    if state := transaction.get(key):
        state["failed"] += 1


def is_cancelled(transaction: Transaction, key: str | None) -> bool:
    return bool(key and (transaction.get(key) or {}).get("cancelled"))


def borrowed_ended(
    transaction: Transaction, job: Record, lock: list[Any], end_state: str
) -> list[Any] | None:
    if not (state := transaction.get(lock[0])) or state["cancelled"]:
        return None
    state["borrowed"] -= len(lock) == 1
    return Membership.ended(transaction, job, lock, end_state)


def advance(transaction: Transaction, key: str, state: dict[str, Any]) -> None:
    """Save the state, and store each callback whose time has come. Each is stored once."""
    if state["cancelled"]:
        state["dropped"], state["borrowed"] = state["dropped"] + state["borrowed"], 0
    ended = state["succeeded"] + state["failed"] + state["dropped"]
    finished = state["sealed"] and ended == state["total"]
    due = {
        "catch": state["failed"] > 0,
        "then": finished and state["succeeded"] == state["total"] and not state["cancelled"],
        "always": finished,
    }
    now_due = [name for name in due if due[name] and name in state["callbacks"]]
    if finished:
        state["finished_at"] = transaction.now
    ttl = KEEP_SECONDS if finished else None
    if now_due or finished:
        callbacks = transaction.get(callbacks_of(key)) or {}
        for name in now_due:
            state["callbacks"].remove(name)
            if name in callbacks:
                transaction.change.jobs.append(unpack(callbacks.pop(name)))
        transaction.put(callbacks_of(key), callbacks or None, ttl)
    transaction.put(key, state, ttl)
