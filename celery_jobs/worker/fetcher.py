"""Keeps a consumer supplied with claimed jobs, within its prefetch count.

While jobs are very quick, it claims a moment's worth ahead of that count, so that one round trip
serves many. Whatever of those the consumer has no room for in time goes back.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import CONTROL_TOPIC, FullStorage, Outcome, Record
from celery_jobs.storage.records import CLAIM_BYTES, MAX_PRIORITY
from celery_jobs.worker.batch_size import CLAIM_SECONDS, BatchSize
from celery_jobs.worker.poller import Poller

#: Stands in for a prefetch count of 0, which elsewhere means no limit.
UNLIMITED_PREFETCH = 1000
#: The solo pool runs a job inside its delivery; the loop gets a turn this often.
DELIVERY_SECONDS = 0.01
#: How long room in the prefetch may stay unused, so that one claim can fill more of it.
GATHER_SECONDS = 0.05
AHEAD_SECONDS = 3 * CLAIM_SECONDS


class Fetcher:
    def __init__(self, poller: Poller, deliver: Callable[[Record], None]) -> None:
        self.poller, self.claims, self._deliver = poller, poller.claims, deliver
        self.queues: deque[str] = deque()
        self.prefetch = 0
        #: How many jobs the consumer runs at once, where that is known.
        self.concurrency: int | None = None
        self.reads_ahead = False
        self.batch_size = BatchSize()
        self.next_turn = math.inf
        #: Whether the storage may hold a job for this consumer.
        self.may_have_jobs = True
        #: Claimed, and not yet delivered.
        self.claimed: deque[Record] = deque()
        #: Called with a queue that has run dry, and how many of its jobs have ended since.
        self.on_empty: Callable[[str, int], None] = lambda queue, processed: None
        #: Called at each poll, for work that needs a regular turn.
        self.on_poll: Callable[[], None] = lambda: None
        self._due = math.inf
        self._reap = True
        self._last_claim = 0.0
        self.claims.on_change = self._on_change
        poller.sources.append(self)

    def add_queue(self, queue: str) -> None:
        if queue not in self.queues:
            self.queues.append(queue)
        self.may_have_jobs = True
        self.poller.wake()

    @property
    def budget(self) -> int:
        return self.prefetch or max(UNLIMITED_PREFETCH, self.concurrency or 0)

    def _room(self) -> int:
        """In the consumer's prefetch."""
        return self.budget - len(self.claims) + len(self.claimed)

    def _running_low(self) -> bool:
        """Whether the pool could run dry if the next claim were put off any longer."""
        in_hand = len(self.claims) - len(self.claimed)
        return in_hand <= min(self.budget - 1, (self.concurrency or math.inf) + 1)

    def _on_change(self) -> None:
        if self._running_low() or time.monotonic() - self._last_claim > GATHER_SECONDS:
            self.poller.wake()

    def turn(self, news: set[str], poll: bool) -> bool:
        now = time.monotonic()
        self._reap |= poll
        if poll or now >= self._due or not news.isdisjoint(self.queues):
            self.may_have_jobs, self._due = True, math.inf
        if not self.claims.down:
            with suppress(QueueUnavailable):
                if self.claims.open and (poll or CONTROL_TOPIC in news):
                    self._note_pauses()
                self._refill(now)
                if self.claims.processed and not self.may_have_jobs:
                    self._report_empty()
                if poll:
                    self.on_poll()
        delivered = self._hand_over(now)
        self.next_turn = self._due
        if self.claimed and self._room() > 0:
            self.poller.wake()
        elif self.claimed and now < self._last_claim + AHEAD_SECONDS:
            self.next_turn = min(self._due, self._last_claim + AHEAD_SECONDS)
        elif self.claimed:
            self._give_back()
        return delivered

    def _hand_over(self, began: float) -> bool:
        claimed, still_open, room = self.claimed, self.claims.open, self._room()
        delivered = bool(claimed) and room > 0
        while claimed and room > 0:
            if (job := claimed.popleft()).claim in still_open:
                room -= 1
                self._deliver(job)
            if time.monotonic() - began > DELIVERY_SECONDS:
                break
        return delivered

    def _give_back(self) -> None:
        while self.claimed:
            self.claims.settle(Outcome(self.claimed.popleft().claim, "release"))
        self.batch_size, self.may_have_jobs = BatchSize(), True
        self.batch_size.restart(self.claims.closed)
        self.claims.try_flush()

    def _note_pauses(self) -> None:
        if isinstance(storage := self.claims.storage, FullStorage):
            with self.claims.contact():
                self.claims.paused = storage.paused()

    def _report_empty(self) -> None:
        claims = self.claims
        for queue in claims.processed.keys() - {job.queue for job in list(claims.open.values())}:
            claims.flush()
            self.on_empty(queue, claims.processed.pop(queue))

    def _refill(self, now: float) -> None:
        room = self._room()
        ripe = self._running_low() or now - self._last_claim > GATHER_SECONDS
        if self.may_have_jobs and self.queues and room > 0 and ripe and not self.claimed:
            self._claim(self._with_read_ahead(room), -MAX_PRIORITY)
        elif not self.claims.open:
            self.claims.flush()

    @property
    def may_read_ahead(self) -> bool:
        """A prefetch of one job for each slot says that none is to wait in a worker."""
        return self.reads_ahead and self.budget > (self.concurrency or math.inf)

    def _with_read_ahead(self, room: int) -> int:
        self.batch_size.measure(self.claims.closed)
        return max(room, self.batch_size.size) if self.may_read_ahead else room

    def _claim(self, limit: int, min_priority: int) -> list[Record]:
        self.queues.rotate(-1)
        queues = list(self.queues)
        jobs = self.claims.take(queues, limit, min_priority, self._reap)
        self.claimed.extend(jobs)
        self._reap, self._last_claim = False, time.monotonic()
        if self.claims.paused:  # It has given a job, so it has been resumed.
            self.claims.paused -= {job.queue for job in jobs}
        if len(jobs) < limit and sum([len(job.message) for job in jobs]) <= CLAIM_BYTES:
            self.may_have_jobs = False
            if isinstance(storage := self.claims.storage, FullStorage):
                with self.claims.contact():
                    wait = storage.next_due(queues)
                self._due = math.inf if wait is None else time.monotonic() + wait
        return jobs

    def close(self) -> None:
        """Give back what no pool has been handed."""
        self.queues.clear()
        self.claimed.clear()
        self.claims.release()
        self.claims.try_flush()
        if self in self.poller.sources:
            self.poller.sources.remove(self)
