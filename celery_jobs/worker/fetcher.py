"""Decides when to claim, and hands the claimed jobs to a consumer as it has room for them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from celery_jobs.errors import Contention, QueueUnavailable
from celery_jobs.storage import CONTROL_TOPIC, Record
from celery_jobs.storage.records import CLAIM_BYTES, MAX_PRIORITY
from celery_jobs.worker.claims import Claims

#: Some consumers run a job as it is delivered. The event loop gets a tick this often all the same.
DELIVERY_SECONDS = 0.01
#: A claimed job may wait for room in the consumer for the length of so many claims.
READ_AHEAD_CLAIMS = 3
#: While jobs keep arriving, the storage is asked for the next delayed one no more often than this.
#: Until then, an outcome that nothing waits for may wait for the next claim.
DUE_SECONDS = 0.02


class Budget:
    """How many jobs a consumer can take. This one takes none."""

    #: The lowest priority that the next claim may take.
    min_priority = -MAX_PRIORITY

    def room(self) -> int:
        """How many jobs it can be handed now."""
        return 0

    def wanted(self) -> int:
        """How many jobs to claim now. It may be more than `room`, to save round trips."""
        return 0

    def is_hungry(self) -> bool:
        """Whether the end of a job calls for a tick at once."""
        return False

    def note_claim(self, jobs: list[Record]) -> None:
        pass

    def note_surplus(self) -> None:
        """Jobs that were claimed ahead have gone back unused."""


class Fetcher:
    """A source for a `Poller`. `process()` has no poller, and calls `fetch` itself."""

    def __init__(
        self,
        claims: Claims,
        deliver: Callable[[Record], None] = lambda record: None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` asks the poller for a tick."""
        self.claims, self.deliver, self.wake = claims, deliver, wake
        self.budget = Budget()
        #: In the order in which they take turns.
        self.queues: deque[str] = deque()
        #: Claimed, and not yet delivered.
        self.claimed: deque[Record] = deque()
        self.may_have_jobs = True
        self.last_claim = 0.0
        self.next_tick = math.inf
        #: Called with a queue that has run dry, and how many of its jobs have ended since.
        self.on_empty: Callable[[str, int], None] = lambda queue, processed: None
        self._next_due = math.inf
        #: When to ask for the next delayed job, and when that was last done.
        self._ask_due_at, self._asked_due = math.inf, 0.0
        self._read_ahead_until = 0.0
        claims.on_change = self._on_change

    def set_queues(self, queues: Iterable[str]) -> None:
        if (names := dict.fromkeys(queues)).keys() != set(self.queues):
            self.queues, self.may_have_jobs = deque(names), True
            self.wake()

    def fetch(self, limit: int, min_priority: int = -MAX_PRIORITY) -> list[Record]:
        """Claim up to `limit` jobs."""
        jobs = self.claims.take(list(self.queues), limit, min_priority)
        self.last_claim = time.monotonic()
        if jobs and jobs[-1].queue in self.queues:  # The queue after that one has the next turn.
            self.queues.rotate(-1 - self.queues.index(jobs[-1].queue))
        is_cut_short = len(jobs) < limit and sum([len(job.message) for job in jobs]) > CLAIM_BYTES
        self.may_have_jobs = len(jobs) == limit or is_cut_short
        return jobs

    def seconds_until_due(self) -> float:
        with self.claims.health.contact():
            wait = self.claims.storage.next_due(list(self.queues))
        return math.inf if wait is None else wait

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        now, claims = time.monotonic(), self.claims
        claims.leases.last_tick = now
        if is_poll or now >= self._next_due or not notified.isdisjoint(self.queues):
            self.may_have_jobs, self._next_due = True, math.inf
        if claims.health.is_down:
            self._ask_due_at = math.inf
        else:
            try:
                # Behind a slow job on this thread, a notification may not have been read yet.
                has_waited = self.claimed and now > self._read_ahead_until
                if is_poll or has_waited or CONTROL_TOPIC in notified:
                    claims.read_marks()
                self._refill()
            except Contention:
                self.wake()
            except QueueUnavailable:
                pass
        delivered = self._hand_over(now)
        self.next_tick = min(self._next_due, math.inf if self.claimed else self._ask_due_at)
        if self.claimed and self.budget.room() > 0:
            self.wake()
        elif self.claimed and now < self._read_ahead_until:
            self.next_tick = min(self.next_tick, self._read_ahead_until)
        elif self.claimed:
            self._give_back_surplus()
        return delivered

    def _on_change(self) -> None:
        if self.budget.is_hungry():
            self.wake()

    def _refill(self) -> None:
        claims, budget = self.claims, self.budget
        if self.claimed:
            return
        is_dry = not (self.may_have_jobs and self.queues)
        if not is_dry and (limit := budget.wanted()) > 0:
            self.claimed += (jobs := self.fetch(limit, budget.min_priority))
            budget.note_claim(jobs)
            self._read_ahead_until = time.monotonic() + READ_AHEAD_CLAIMS * claims.seconds_each
            self._ask_due_at = math.inf if self.may_have_jobs else self._asked_due + DUE_SECONDS
        elif (is_dry and claims.outcomes.is_awaited) or not (claims.open or self._expects_more()):
            with suppress(Contention):  # The background thread goes on trying.
                claims.flush()
        if not self.claimed and (now := time.monotonic()) >= self._ask_due_at:
            self._ask_due_at, self._asked_due = math.inf, now
            wait = self.seconds_until_due()
            self._next_due = time.monotonic() + wait
        if claims.processed and not (self.may_have_jobs or self._expects_more()):
            self._report_empty()

    def _expects_more(self) -> bool:
        return time.monotonic() < self._ask_due_at < math.inf

    def _hand_over(self, began: float) -> bool:
        claimed, still_open = self.claimed, self.claims.open
        room = self.budget.room() if claimed else 0
        delivered = room > 0
        while claimed and room > 0:
            if (job := claimed.popleft()).claim in still_open:
                room -= 1
                self.deliver(job)
            if time.monotonic() - began > DELIVERY_SECONDS:
                break
        return delivered

    def _give_back_surplus(self) -> None:
        while self.claimed:
            self.claims.give_back(self.claimed.popleft())
        self.may_have_jobs = True
        self.budget.note_surplus()
        self.claims.try_flush()

    def _report_empty(self) -> None:
        claims = self.claims
        for queue in claims.processed.keys() - {job.queue for job in list(claims.open.values())}:
            claims.try_flush()
            self.on_empty(queue, claims.processed.pop(queue))

    def close(self) -> None:
        """Give back what no pool has been handed."""
        self.queues.clear()
        self.claimed.clear()
        self.claims.give_back_all()
        self.claims.try_flush()
