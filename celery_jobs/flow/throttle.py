"""A rate limit for the whole fleet."""

import math
from datetime import timedelta

from celery_jobs import parsing
from celery_jobs.flow.rule import KeyFunction, Refusal, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Record

#: Starts are counted in this many slices of the window, which keeps the state small.
SLICES = 100
MAX_WOKEN = 8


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

    def _window(self, transaction: Transaction, request: StartRequest) -> list[list[float]]:
        """[when they stop counting, how many starts], oldest first."""
        slices = transaction.get(request.keys[self.kind]) or ()
        return [one for one in slices if one[0] > transaction.now]

    def _room(self, transaction: Transaction, request: StartRequest) -> tuple[int, float]:
        """How many may start now, and if none, the wait until one may."""
        window = self._window(transaction, request)
        room = self.limit - int(sum(starts for _, starts in window))
        return room, 0.0 if room > 0 else window[0][0] - transaction.now

    def check(
        self, transaction: Transaction, request: StartRequest, wait_queue: str
    ) -> Refusal | None:
        room, wait = self._room(transaction, request)
        return None if room > 0 else Refusal(wait)

    def charge(self, transaction: Transaction, request: StartRequest) -> None:
        window, step = self._window(transaction, request), self.per / SLICES
        ends = math.ceil((transaction.now + self.per) / step) * step
        if window and window[-1][0] >= ends:
            window[-1][1] += 1
        else:
            window.append([ends, 1])
        transaction.put(request.keys[self.kind], window, window[-1][0] - transaction.now + 1)

    def wake_next(self, transaction: Transaction, request: StartRequest, admitted: bool) -> None:
        room, wait = self._room(transaction, request)
        if not admitted:
            # Another rule refused it. Without a pause, the whole wait queue would follow it there.
            room, wait = 1, max(wait, self.per / self.limit)
        transaction.wake(
            request.keys[self.kind], request.job.queue, min(max(room, 1), MAX_WOKEN), wait
        )

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        return self.limit - _starts(transaction, key)

    @classmethod
    def is_unused(cls, transaction: Transaction, key: str) -> bool:
        return not _starts(transaction, key)


def _starts(transaction: Transaction, key: str) -> int:
    """How many starts still count against the limit."""
    return sum(starts for ends, starts in transaction.peek(key) or () if ends > transaction.now)
