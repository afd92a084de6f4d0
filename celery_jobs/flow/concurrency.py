"""A limit on how many jobs run at once, for the whole fleet."""

from collections.abc import Sequence
from typing import Any

from celery_jobs import parsing
from celery_jobs.flow.rule import KeyFunction, Refusal, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Claim, Record, Wake

MAX_WOKEN = 8


class Concurrency(Rule):
    """At most `limit` running per key. Jobs with the same `name` share it."""

    kind = "concurrency"
    takes_lock = True
    has_wait_queue = True

    def __init__(self, limit: int, key: KeyFunction | None = None, name: str | None = None) -> None:
        self.limit, self.key = parsing.integer("Concurrency's limit", limit, 1, 10_000), key
        self.name = None if name is None else parsing.label("Concurrency's name", name)
        self._check_key()

    def _state(
        self, transaction: Transaction, request: StartRequest, wait_queue: str | None
    ) -> Any:
        """The claims that hold a place, and the wait queues to wake when one is free."""
        key = request.keys[self.kind]
        state = transaction.get(key) or {"holders": [], "lines": []}
        if wait_queue and [wait_queue, request.job.queue] not in state["lines"]:
            state["lines"].append([wait_queue, request.job.queue])
            transaction.put(key, state)
        return state

    def check(
        self, transaction: Transaction, request: StartRequest, wait_queue: str
    ) -> Refusal | None:
        state = self._state(transaction, request, None)
        holders = [Claim(*one) for one in state["holders"] if one[0] != request.job.key]
        if len(holders) >= self.limit:  # A place lasts no longer than the claim that took it.
            holders = transaction.live(holders)
        state["holders"] = list(map(list, holders))
        if len(holders) < self.limit:
            return None
        # A holder that ends right now must find that the state has changed, and wake this job too.
        state["refused"] = request.job.token
        transaction.put(request.keys[self.kind], self._state(transaction, request, wait_queue))
        return Refusal(None)

    def charge(self, transaction: Transaction, request: StartRequest) -> None:
        key = request.keys[self.kind]
        state = self._state(transaction, request, key)
        state["holders"].append(list(request.job.claim))
        transaction.put(key, state)
        request.locks[self.kind] = [key]

    def wake_next(self, transaction: Transaction, request: StartRequest, admitted: bool) -> None:
        free = (
            self.limit - len(self._state(transaction, request, None)["holders"]) if admitted else 1
        )
        if free > 0:
            transaction.wake(request.keys[self.kind], request.job.queue, min(free, MAX_WOKEN))

    @classmethod
    def prefetch(cls, transaction: Transaction, keys: Sequence[str]) -> None:
        transaction.live([claim for key in keys for claim in _holders(transaction, key)])

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        return self.limit - len(transaction.live(_holders(transaction, key)))

    @classmethod
    def is_unused(cls, transaction: Transaction, key: str) -> bool:
        return not transaction.live(_holders(transaction, key))

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        if state := transaction.get(lock[0]):
            state["holders"] = [one for one in state["holders"] if one[0] != job.key]
            transaction.put(lock[0], state if state["holders"] else None)
            for wait_queue, queue in state["lines"]:
                transaction.change.wakes.append(Wake(wait_queue, queue))
        return None


def _holders(transaction: Transaction, key: str) -> list[Claim]:
    return [Claim(*holder) for holder in (transaction.peek(key) or {}).get("holders", ())]
