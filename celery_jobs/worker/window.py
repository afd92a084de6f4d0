"""Lets RabbitMQ send beyond the prefetch count for as long as it sends only quick Jobs.

A Job is acknowledged once the storage has synced it, so a prefetch of 8 would mean a sync for every
8. No Job is stuck here if they turn slow: it moves on to the storage, where any worker finds it.
"""

from typing import Any

MESSAGES = 64
JOBS_IN_A_ROW = 200


class Window:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        #: How far the broker's prefetch has been raised.
        self.extra = 0
        self._jobs = 0
        self._was_open = False

    def note(self, is_job: bool) -> None:
        self._jobs = self._jobs + 1 if is_job else 0

    def fit(self, budget: int, quick: bool) -> bool:
        """Return True once it has closed: what came beyond the budget is now all here."""
        consumer, qos = self._consumer, self._consumer.qos
        # Quorum queues take no change, and after a reconnection Celery sets the count itself.
        can = getattr(consumer, "qos_global", False) and consumer._maximum_prefetch_restored
        can = can and not qos.max_prefetch  # worker_eta_task_limit would cut the raise short.
        wanted = max(0, MESSAGES - budget) if can and quick and self._jobs >= JOBS_IN_A_ROW else 0
        if wanted != self.extra:
            qos.increment_eventually(wanted)
            qos.decrement_eventually(self.extra)
            self.extra, self._was_open = wanted, True
        closed = self._was_open and not wanted and qos.prev == qos.value
        self._was_open &= not closed
        return bool(closed)
