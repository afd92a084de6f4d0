"""What each worker and runner does on a timer, busy or idle.

It takes back the jobs of dead workers, wakes the blocked jobs that have room, and prunes. So a lost
notification or wake-up only ever costs a little time.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celery_jobs.errors import QueueUnavailable
from celery_jobs.flow.wait_queues import WaitQueueCheck
from celery_jobs.storage import FullStorage
from celery_jobs.ticker import Ticker
from celery_jobs.worker import stats
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.reaper import Reaper

MAX_INTERVAL_SECONDS = 1.0
#: After it has woken a blocked job, the next one in that wait queue may soon have room too.
FOLLOW_UP_SECONDS = 0.02
PRUNE_SECONDS, FORGET_SECONDS = 10.0, 300.0


class Maintenance:
    def __init__(self, claims: Callable[[], Claims], tasks: Mapping[str, Any]) -> None:
        """`claims` gives the worker's present ones, which change when it reconnects."""
        self._claims = claims
        storage, lease = claims().storage, claims().leases.seconds
        self._interval = min(MAX_INTERVAL_SECONDS, lease / 4)
        self._reaper = Reaper(storage, lease)
        self._check = WaitQueueCheck(storage, tasks) if isinstance(storage, FullStorage) else None
        #: Called at the start of each round. It may raise `QueueUnavailable`.
        self.on_run: Callable[[], None] = lambda: None
        self._next_run = self._next_pruning = self._next_forgetting = 0.0
        self._quick_until = -math.inf
        self._ticker = Ticker("jobs-maintenance", self._tick, lambda: True)

    def start(self) -> None:
        self._ticker.start(0.0)

    def stop(self) -> None:
        self._ticker.stop()

    def run_if_due(self) -> None:
        """Raises `QueueUnavailable`."""
        if (now := time.monotonic()) < self._next_run:
            return
        self._next_run, claims = now + self._interval, self._claims()
        self.on_run()
        with claims.health.contact():
            self._reaper.reap()
            claims.storage.maintain()
        self.wake_blocked_jobs()
        if now >= self._next_pruning:
            claims.failures.prune()
            claims.history.prune()
            self._next_pruning = now + PRUNE_SECONDS
        if now >= self._next_forgetting and isinstance(claims.storage, FullStorage):
            self._next_forgetting = now + FORGET_SECONDS
            with claims.health.contact():
                stats.forget_idle_queues(claims.storage)

    def wake_blocked_jobs(self) -> bool:
        """Return whether any had room."""
        with self._claims().health.contact():
            woken = bool(self._check and self._check.run())
        if woken:
            self._quick_until = time.monotonic() + self._interval
        return woken

    def _tick(self) -> float:
        with suppress(QueueUnavailable):
            if time.monotonic() < self._next_run:
                self.wake_blocked_jobs()
            else:
                self.run_if_due()
        now = time.monotonic()
        return FOLLOW_UP_SECONDS if now < self._quick_until else max(0.0, self._next_run - now)
