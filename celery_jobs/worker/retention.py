"""Keeps plain tasks' failures within their limits."""

import logging
import time
from collections import deque
from dataclasses import replace

from celery_jobs.storage import (
    FullStorage,
    NewJob,
    Record,
    Retention,
    Storage,
)

logger = logging.getLogger(__name__)

#: The part of a storage's memory limit that the failures may take.
CAPACITY_SHARE = 0.05
#: How often old failures are looked for while no new one comes.
SWEEP_SECONDS = 10.0


class Pruner:
    def __init__(self, storage: Storage, retention: Retention) -> None:
        self._storage, self._configured = storage, retention
        #: As configured, but within the storage's memory limit as it was last read.
        self._retention = retention
        self._next_sweep = 0.0
        self.is_due = False

    def sweep_if_time(self) -> None:
        self.is_due |= time.monotonic() >= self._next_sweep

    def admits(self, job: NewJob | Record, errors: str) -> bool:
        """False for a failure that could not stay even if it displaced all the others."""
        size, retention = len(job.message) + len(errors), self._retention
        fits = retention.allows(1, size)
        if retention.jobs and retention.bytes and not fits:
            logger.warning(
                "The failure of %s[%s] is not kept: it takes %d bytes, and all failures of plain "
                "tasks may take %d; raise jobs_retention_bytes, or Redis's maxmemory",
                job.name,
                job.id,
                size + Retention.RECORD_BYTES,
                retention.bytes,
            )
        return fits

    def trim(self, failures: deque[NewJob]) -> None:
        """Drop the oldest of the failures that wait to be stored, until the rest fit."""
        size = sum([len(job.message) + len(job.errors) for job in failures.copy()])
        while failures and not self._retention.allows(len(failures), size):
            oldest = failures.popleft()
            size -= len(oldest.message) + len(oldest.errors)

    def store(self, failures: list[NewJob]) -> None:
        self._read_capacity()
        admitted = deque(job for job in failures if self.admits(job, job.errors))
        self.trim(admitted)
        if admitted:
            self._storage.push(list(admitted))
            self.is_due = True

    def prune(self) -> None:
        self._read_capacity()
        self._storage.prune_failures(self._retention)
        self.is_due, self._next_sweep = False, time.monotonic() + SWEEP_SECONDS

    def _read_capacity(self) -> None:
        most = self._configured.bytes
        if isinstance(self._storage, FullStorage) and (capacity := self._storage.capacity()):
            most = min(most, int(capacity * CAPACITY_SHARE))
        self._retention = replace(self._configured, bytes=most)
