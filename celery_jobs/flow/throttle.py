"""A rate limit for the whole fleet."""

from datetime import timedelta

from celery_jobs import parsing
from celery_jobs.flow.rule import KeyFunction, Rule
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Record
from celery_jobs.storage.counters import Limit, open_slices

#: Starts are counted in this many slices of the window, which keeps the state small.
SLICES = 100


class Throttle(Rule):
    """At most `limit` starts per key in any `per` seconds. Jobs with the same `name` share it."""

    kind = "throttle"
    has_wait_queue = True

    def __init__(
        self,
        limit: int,
        per: float | timedelta = 1,
        key: KeyFunction | None = None,
        name: str | None = None,
    ) -> None:
        self.limit = parsing.integer("Throttle's limit", limit, 1)
        self.per, self.key = parsing.seconds("Throttle's per", per, 0.001), key
        self.name = None if name is None else parsing.label("Throttle's name", name)
        self._check_key()

    def as_limit(self, key: str) -> Limit:
        # The pause keeps a whole wait queue from rushing to another limit that is full, and back.
        return Limit(key, self.limit, key, self.per, self.per / SLICES, pause=self.per / self.limit)

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        return self.limit - _starts(transaction, key)

    @classmethod
    def is_unused(cls, transaction: Transaction, key: str) -> bool:
        return not _starts(transaction, key)


def _starts(transaction: Transaction, key: str) -> int:
    """How many starts still count against the limit."""
    return int(sum(starts for _, starts in open_slices(transaction.peek(key), transaction.now)))
