"""A limit on how many jobs run at once, for the whole fleet."""

from typing import Any

from celery_jobs import parsing
from celery_jobs.flow.rule import Entrant, KeyFunction, Refusal, Rule
from celery_jobs.flow.transaction import Ledger
from celery_jobs.storage import Claim, Record, Wake

MAX_WOKEN = 8


class Concurrency(Rule):
    """At most `limit` running per key. Jobs with the same `name` share it."""

    kind = "concurrency"
    ties = True
    has_line = True

    def __init__(self, limit: int, key: KeyFunction | None = None, name: str | None = None) -> None:
        self.limit, self.key = parsing.integer("Concurrency's limit", limit, 1, 10_000), key
        self.name = None if name is None else parsing.label("Concurrency's name", name)
        self._check_key()

    def _state(self, ledger: Ledger, entrant: Entrant, line: str | None) -> Any:
        """The claims that hold a place, and the (line, queue) pairs to wake when one is free."""
        cell = entrant.cells[self.kind]
        state = ledger.get(cell) or {"holders": [], "lines": []}
        if line and [line, entrant.job.queue] not in state["lines"]:
            state["lines"].append([line, entrant.job.queue])
            ledger.put(cell, state)
        return state

    def check(self, ledger: Ledger, entrant: Entrant, line: str) -> Refusal | None:
        state = self._state(ledger, entrant, None)
        holders = [Claim(*one) for one in state["holders"] if one[0] != entrant.job.key]
        if len(holders) >= self.limit:  # A place lasts no longer than the claim that took it.
            holders = list(ledger.storage.look((), holders).held)
        state["holders"] = list(map(list, holders))
        if len(holders) < self.limit:
            return None
        # A holder that ends right now must find that the cell has changed, and wake this job too.
        state["refused"] = entrant.job.token
        ledger.put(entrant.cells[self.kind], self._state(ledger, entrant, line))
        return Refusal(None)

    def charge(self, ledger: Ledger, entrant: Entrant) -> None:
        cell = entrant.cells[self.kind]
        state = self._state(ledger, entrant, cell)
        state["holders"].append(list(entrant.job.claim))
        ledger.put(cell, state)
        entrant.ties[self.kind] = [cell]

    def call_next(self, ledger: Ledger, entrant: Entrant, admitted: bool) -> None:
        free = self.limit - len(self._state(ledger, entrant, None)["holders"]) if admitted else 1
        if free > 0:
            ledger.wake(entrant.cells[self.kind], entrant.job.queue, min(free, MAX_WOKEN))

    @classmethod
    def ended(cls, ledger: Ledger, job: Record, tie: list[Any], how: str) -> list[Any] | None:
        if state := ledger.get(tie[0]):
            state["holders"] = [one for one in state["holders"] if one[0] != job.key]
            ledger.put(tie[0], state if state["holders"] else None)
            for line, queue in state["lines"]:
                ledger.change.wakes.append(Wake(line, queue))
        return None
