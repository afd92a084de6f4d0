"""Debounce: a repeat replaces the job that waits, and the wait starts again."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from celery_jobs import parsing
from celery_jobs.flow.rule import KeyFunction, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import FullStorage, NewJob, Record


class Debounce(Rule):
    """Runs a job `wait` seconds after the last dispatch of its key, with that one's arguments.

    The key is all the arguments, unless `key` picks something from them.
    """

    kind = "debounce"
    takes_lock = True

    def __init__(self, wait: float | timedelta, key: KeyFunction | None = None) -> None:
        self.wait, self.key = parsing.seconds("Debounce's wait", wait, 0.001), key
        self._check_key()

    def key_of(self, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        return self.key(*args, **kwargs) if self.key else named

    def lock(self, key: str) -> list[Any]:
        return [key]

    def late_lock(self, request: StartRequest) -> list[Any]:
        return self.lock(request.keys[self.kind])

    @classmethod
    def makes_needless(cls, transaction: Transaction, job: Record, lock: list[Any]) -> bool:
        """Workers may come to two such jobs in either order, and the later one has to win."""
        waiting, storage = transaction.get(lock[0]), transaction.storage
        other = storage.get(waiting) if waiting and isinstance(storage, FullStorage) else None
        return other is not None and other.key > job.key

    def prepare(self, job: NewJob) -> NewJob:
        return job._replace(state="scheduled", delay=max(job.delay, self.wait))

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        # One that is running goes on, but is not retried: that would undo the later one's work.
        if (earlier := transaction.get(lock[0])) and earlier != job.id:
            transaction.change.cancel += [one.key for one in transaction.storage.find([earlier])]
        transaction.put(lock[0], job.id)

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if end_state == "waiting":
            return lock
        if transaction.get(lock[0]) == job.id:
            transaction.put(lock[0], None)
        return None
