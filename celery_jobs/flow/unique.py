"""Unique jobs: a duplicate dispatch stores nothing.

The state of a key describes its holder: the job's `id`, its `batch`, the end of its period
(`until`), and the batches that wait for it in place of a duplicate (`joined`). Once the job has let
go and only its period is left, its key (`job`) takes the place of `joined`.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

from celery_jobs import parsing, timing
from celery_jobs.errors import ConfigurationError
from celery_jobs.flow import membership
from celery_jobs.flow.locks import has_lock, has_successor, jobs_with_lock
from celery_jobs.flow.rule import KeyFunction, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.message import Message
from celery_jobs.storage import NewJob, Record

#: Stands among the batches that have joined a job, for a duplicate that was in no batch.
_SENDER = "sender"


class Unique(Rule):
    """Refuses a job while one with the same key has not yet finished, or started.

    The key is all the arguments, unless `key` picks something from them. With `period`, duplicates
    are also refused for that many seconds from the first dispatch, however soon the job ends.
    """

    kind = "unique"
    takes_lock = True

    def __init__(
        self,
        key: KeyFunction | None = None,
        until: Literal["finished", "started"] = "finished",
        period: float | timedelta | None = None,
    ) -> None:
        self.key, self.until = key, str(until).strip().lower()
        self.period = 0.0 if period is None else parsing.seconds("Unique's period", period, 0.001)
        self._check_key()
        if self.until not in ("finished", "started"):
            raise ConfigurationError(f"Unique's until is {until!r}; use 'finished' or 'started'")

    def key_of(self, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        return self.key(*args, **kwargs) if self.key else named

    def lock(self, key: str) -> list[Any]:
        return [key, self.until, self.period]

    def late_lock(self, request: StartRequest) -> list[Any]:
        return self.lock(request.keys[self.kind])

    @classmethod
    def duplicate_of(cls, transaction: Transaction, lock: list[Any]) -> str | None:
        holder = transaction.get(lock[0])
        return holder["id"] if holder and not _may_never_run(transaction, lock[0]) else None

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        # Batches that wait for a job that will never run have this one instead.
        joined = (transaction.get(lock[0]) or {}).get("joined", [])
        holder = {"id": job.id, "until": transaction.now + lock[2], "joined": joined}
        transaction.put(lock[0], holder | {"batch": membership.batch_of(job)})

    @classmethod
    def repeated(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        """A batch that was to have the duplicate waits for the job that it repeats."""
        holder, batch = transaction.get(lock[0]), membership.batch_of(job)
        if batch == holder["batch"]:
            return
        if "joined" not in holder:  # Only its period is left.
            original = _holding_job(transaction, lock[0]) if batch else None
            if batch and original and original.state == "failed":
                membership.count_as_failed(transaction, batch)
        elif (batch or _SENDER) not in holder["joined"]:
            if batch:
                membership.borrow(transaction, batch)
            transaction.put(lock[0], holder | {"joined": [*holder["joined"], batch or _SENDER]})

    @classmethod
    def is_awaited(cls, transaction: Transaction, job: Record, lock: list[Any]) -> bool:
        holds = _holds(transaction, job, lock[0], may_be_replaced=True)
        joined = transaction.get(lock[0])["joined"] if holds else []
        return _someone_waits(transaction, [*joined, *(one[0] for one in lock[3:])])

    @classmethod
    def acts_at_start(cls, lock: list[Any]) -> bool:
        return bool(lock[1] == "started")

    @classmethod
    def started(cls, transaction: Transaction, job: Record, lock: list[Any]) -> list[Any] | None:
        lock = cls._release(transaction, job, lock, None)
        return lock if lock[3:] else None

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if end_state == "waiting":
            return lock
        lock = cls._release(transaction, job, lock, end_state)
        kept = [
            new
            for one in lock[3:]
            if (new := membership.borrowed_ended(transaction, job, one, end_state))
        ]
        return [*lock[:3], *kept] if kept else None

    @staticmethod
    def _release(
        transaction: Transaction, job: Record, lock: list[Any], end_state: str | None
    ) -> list[Any]:
        """Free the key, and return the lock with the batches that wait for the job appended."""
        if not _holds(transaction, job, lock[0], end_state in ("dropped", "failed")):
            return lock
        holder = transaction.get(lock[0]) | {"job": job.key}
        left, joined = holder["until"] - transaction.now, holder.pop("joined")
        transaction.put(lock[0], holder if left > 0 and end_state != "dropped" else None, left)
        return [*lock, *([batch] for batch in joined)]


def _holds(transaction: Transaction, job: Record, key: str, may_be_replaced: bool) -> bool:
    """Whether this job is the key's holder, and not merely a job with the holder's id."""
    holder = transaction.get(key)
    if not holder or holder["id"] != job.id or "joined" not in holder:
        return False
    # Only a job that `_may_never_run` loses its key, so the others need no look-up.
    may_be_replaced = (
        may_be_replaced
        or transaction.is_cancelled(job)
        or membership.is_cancelled(transaction, membership.batch_of(job))
    )
    return not (may_be_replaced and has_successor(transaction, job, key))


def _holding_job(transaction: Transaction, key: str) -> Record | None:
    """The job that holds the key, or whose period does, if it is still stored."""
    holder, storage = transaction.get(key), transaction.storage
    if "job" in holder:
        return next(iter(storage.fetch([holder["job"]])), None)
    last = storage.get(holder["id"])
    if last is None or "joined" not in holder or has_lock(last, key):
        return last
    holding = jobs_with_lock(transaction, holder["id"], key)
    return next(iter(storage.fetch([holding[-1].key])), None) if holding else None


def _someone_waits(transaction: Transaction, joined: list[str]) -> bool:
    return any(one == _SENDER or not membership.is_cancelled(transaction, one) for one in joined)


def _may_never_run(transaction: Transaction, key: str) -> bool:
    """True if the holder is cancelled or has expired, and only waits for a worker to drop it."""
    if key in transaction.change.values:  # This write has stored the holder, or has checked it.
        return False
    holder, job = transaction.get(key), _holding_job(transaction, key)
    if job is None or job.state == "failed":
        return False
    if job.cancelled:
        return True
    waited_for = _someone_waits(transaction, holder.get("joined", []))
    if not waited_for and membership.is_cancelled(transaction, holder["batch"]):
        return True
    return job.state != "running" and timing.has_expired(Message.unpack(job.message).headers)
