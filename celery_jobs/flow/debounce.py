"""Debounce: a repeat replaces the job that waits, and the wait starts again."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from celery_jobs import parsing
from celery_jobs.flow.locks import has_successor, jobs_with_lock, parse_locks
from celery_jobs.flow.rule import KeyFunction, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import FullStorage, NewJob, Record


class Debounce(Rule):
    """Runs a job `wait` seconds after the last dispatch of its key, with that one's arguments.

    The key is all the arguments, unless `key` picks something from them.
    """

    kind = "debounce"
    takes_lock = True
    is_checked_at_start = True  # A later dispatch may have replaced the job since its claim.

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
    def is_superseded(cls, transaction: Transaction, job: Record, lock: list[Any]) -> bool:
        """Workers may claim two such jobs in either order, and the later one has to win."""
        latest = transaction.get(lock[0])
        others = jobs_with_lock(transaction, latest, lock[0]) if latest else []
        return any(other.key > job.key for other in others)

    def prepare(self, job: NewJob) -> NewJob:
        return job._replace(state="scheduled", delay=max(job.delay, self.wait))

    @classmethod
    def before_storing(cls, transaction: Transaction, lock: list[Any]) -> None:
        transaction.find_ahead(filter(None, [transaction.peek(lock[0])]))

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        """Cancel the earlier job. If it is running it goes on, but is not retried, as that would
        undo the later job's work."""
        key = lock[0]
        earlier, is_in_this_write = transaction.get(key), key in transaction.change.values
        if earlier and not is_in_this_write:
            replaced = jobs_with_lock(transaction, earlier, key)
            transaction.change.cancel += [one.key for one in replaced if not one.cancelled]
        # A job of this write has no key to cancel yet. And a repeated id leaves the state as it
        # was, so the write would not notice a dispatch that raced with it.
        if earlier and (is_in_this_write or earlier == job.id):
            transaction.afterwards.setdefault(_keep_latest, set()).update(
                [(key, earlier), (key, job.id)]
            )
        transaction.put(key, job.id)

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if end_state == "waiting":
            return lock
        if transaction.get(lock[0]) == job.id and not (
            transaction.is_cancelled(job) and has_successor(transaction, job, lock[0])
        ):
            transaction.put(lock[0], None)
        return None


def _keep_latest(storage: FullStorage, dispatches: set[tuple[str, str]]) -> None:
    """Of the jobs with these (key, id) pairs, cancel all but the latest of each key."""
    latest: dict[str, Record] = {}
    replaced = []
    for job in storage.find(list({id for _, id in dispatches})):
        key = parse_locks(job.locks).get(Debounce.kind, [""])[0]
        if (key, job.id) in dispatches:
            if key in latest and not latest[key].cancelled:
                replaced.append(latest[key].key)
            latest[key] = job
    if replaced:
        storage.cancel(replaced)
