"""Keeps a job that kills workers from using up the attempts of one that only ran beside it."""

import fcntl
from typing import IO

from celery_jobs.execution.outcome import Ending
from celery_jobs.job import Job
from celery_jobs.worker.delivery import Delivery, StoredDelivery

WAIT = Ending("skipped", delay=1.0)


class Quarantine:
    """Jobs that were running when a worker died come back together, and would die together again.

    So a job that has been through two deaths makes its last attempt apart from others that have.
    """

    def __init__(self, shared: IO[bytes] | None = None) -> None:
        """Processes that would die together keep their suspects apart by locking `shared`."""
        self._shared = shared
        #: Each with whether it is on its last attempt.
        self._running: list[tuple[StoredDelivery, bool]] = []

    def admit(self, delivery: Delivery) -> bool:
        """Return False after sending the job back to wait."""
        if not (isinstance(delivery, StoredDelivery) and delivery.job.lost > 1):
            return True
        if delivery.job.started or not (delivery.job.attempts and isinstance(delivery.task, Job)):
            return True
        last = not delivery.task.retry_rule.allows_after(delivery.job.attempts + 1)
        self.tidy()
        if any(last or final for _, final in self._running) or not self._lock(last):
            delivery.end(WAIT)
            return False
        self._running.append((delivery, last))
        return True

    def tidy(self) -> None:
        if self._running:
            self._running = [(other, final) for other, final in self._running if other.is_open]
            if self._shared and not self._running:
                fcntl.lockf(self._shared, fcntl.LOCK_UN)

    def _lock(self, alone: bool) -> bool:
        try:
            if self._shared:
                fcntl.lockf(
                    self._shared, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB
                )
        except OSError:
            return False
        return True
