"""Renews the leases of the jobs that this process has claimed.

A thread does nothing else, because a job, a shutdown or a slow write can each stop the others.
While the worker is stuck, only the jobs that have started are renewed, and others get the rest.
"""

import logging
import time
from collections.abc import Callable, Container, Iterable

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import Claim, Storage
from celery_jobs.ticker import Ticker
from celery_jobs.worker.health import StorageHealth
from celery_jobs.worker.lease_process import LeaseProcess

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.1
#: A worker is stuck if its fetcher has not run for this long plus half a lease.
STUCK_SECONDS = 1.0


class LeaseKeeper:
    def __init__(
        self, storage: Storage, health: StorageHealth, seconds: float, unfinished: Container[Claim]
    ) -> None:
        """`unfinished` has the claims that have no outcome yet."""
        self.seconds = seconds
        #: A claim stays here until its outcome is stored.
        self.held: set[Claim] = set()
        #: When the worker last showed that it can start jobs, by the monotonic clock.
        self.last_tick = time.monotonic()
        #: Gives the claims whose jobs have yet to start.
        self.unstarted: Callable[[], set[Claim]] = set
        #: A helper process that also renews, on pools where a job can block this thread.
        self.process: LeaseProcess | None = None
        self._storage, self._health, self._unfinished = storage, health, unfinished
        self._lost: set[Claim] = set()
        self._renewed = time.monotonic()
        self._ticker = Ticker("jobs-leases", self._renew_if_due, lambda: bool(self.held))

    def add(self, claims: Iterable[Claim]) -> None:
        if not self.held:
            self._renewed = time.monotonic()
        self.held.update(claims)

    def remove(self, claims: list[Claim]) -> None:
        self.held.difference_update(claims)
        self._lost.difference_update(claims)
        if self.process:
            self.process.remove(claims)

    def keep_renewing(self) -> None:
        """Start the thread, unless it runs already. Jobs that end at once never need it."""
        if self.held:
            self._ticker.start(0.0)

    def is_doubtful(self, claim: Claim) -> bool:
        """Whether the job may be another worker's by now."""
        return claim in self._lost or time.monotonic() - self._renewed > self.seconds

    def _renew_if_due(self) -> float:
        wait = self._renewed + self.seconds / 4 - time.monotonic()
        if wait > 0 or not self.held:
            return max(wait, RETRY_SECONDS)
        asked, due = time.monotonic(), self.held.copy()
        if asked - self.last_tick > STUCK_SECONDS + self.seconds / 2:
            self._lost |= (unstarted := self.unstarted() & due)
            due -= unstarted
        try:
            with self._health.contact():
                lost = self._storage.renew(list(due), self.seconds) if due else []
        except QueueUnavailable:
            return RETRY_SECONDS
        self._renewed = asked
        # A claim that has an outcome may have just been ended by that, and its event is to come.
        lost = [one for one in lost if one in self._unfinished]
        if gone := set(lost) - self._lost:
            self._lost |= gone
            if running := len(gone - self.unstarted()):  # The others may have been given back.
                logger.warning("%d lease(s) ran out, and other workers may run those jobs", running)
        self.held.difference_update(lost)
        return 0.0

    def close(self) -> None:
        self._ticker.stop()
