"""The budget of a kombu consumer, such as Celery's: its prefetch count.

While jobs are very quick, a moment's worth is claimed beyond that count, so that one round trip
serves many.
"""

import math
import time

from celery_jobs.worker.batch_size import BatchSize
from celery_jobs.worker.fetcher import Budget, Fetcher

#: Stands in for a prefetch count of 0, which elsewhere means no limit.
UNLIMITED_PREFETCH = 1000
#: How long room in the prefetch may stay unused, so that one claim can fill more of it.
GATHER_SECONDS = 0.05


class PrefetchBudget(Budget):
    def __init__(self, fetcher: Fetcher) -> None:
        self.prefetch = 0
        #: How many jobs the consumer runs at once, where that is known.
        self.concurrency: int | None = None
        self.reads_ahead = False
        self._fetcher, self._claims = fetcher, fetcher.claims
        self._batch_size = BatchSize()

    @property
    def size(self) -> int:
        return self.prefetch or max(UNLIMITED_PREFETCH, self.concurrency or 0)

    def _delivered(self) -> int:
        """How many jobs the consumer has been handed and has not finished."""
        return len(self._claims.open) - len(self._claims.members) - len(self._fetcher.claimed)

    def room(self) -> int:
        return self.size - self._delivered()

    def is_hungry(self) -> bool:
        """True if the pool could run dry, or room has been free for a while."""
        is_low = self._delivered() <= min(self.size - 1, (self.concurrency or math.inf) + 1)
        return is_low or time.monotonic() - self._fetcher.last_claim > GATHER_SECONDS

    def wanted(self) -> int:
        room = self.room()
        if room <= 0 or not self.is_hungry():
            return 0
        ahead = self._batch_size.next(self._claims.closed, self._claims.seconds_each)
        # A prefetch of one job for each slot says that no job is to wait in a worker.
        may_read_ahead = self.reads_ahead and self.size > (self.concurrency or math.inf)
        return max(room, ahead) if may_read_ahead else room

    def note_surplus(self) -> None:
        self._batch_size = BatchSize(self._claims.closed)
