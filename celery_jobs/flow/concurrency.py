"""A limit on how many jobs run at once, for the whole fleet."""

from collections.abc import Sequence
from typing import Any

from celery_jobs import parsing
from celery_jobs.flow.rule import KeyFunction, Rule
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Claim, Record
from celery_jobs.storage.counters import Limit, places_held


class Concurrency(Rule):
    """At most `limit` running per key. Jobs with the same `name` share it."""

    kind = "concurrency"
    takes_lock = True
    has_wait_queue = True
    reads_at_end = False

    def __init__(self, limit: int, key: KeyFunction | None = None, name: str | None = None) -> None:
        self.limit, self.key = parsing.integer("Concurrency's limit", limit, 1, 10_000), key
        self.name = None if name is None else parsing.label("Concurrency's name", name)
        self._check_key()

    def as_limit(self, key: str) -> Limit:
        return Limit(key, self.limit, key)

    def running_lock(self, key: str) -> list[Any]:
        return [key]

    @classmethod
    def prefetch(cls, transaction: Transaction, keys: Sequence[str]) -> None:
        transaction.live([claim for key in keys for claim in _holders(transaction, key)])

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        serial = (transaction.peek(key) or {}).get("serial", ())
        return self.limit - places_held(transaction.live(_holders(transaction, key)), serial)

    @classmethod
    def is_unused(cls, transaction: Transaction, key: str) -> bool:
        return not transaction.live(_holders(transaction, key))

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        transaction.change.frees.setdefault(lock[0], []).append(job.key)
        return None


def _holders(transaction: Transaction, key: str) -> list[Claim]:
    return [Claim(*holder) for holder in (transaction.peek(key) or {}).get("holders", ())]
