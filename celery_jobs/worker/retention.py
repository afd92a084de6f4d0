"""Keeps history, and the failures of plain tasks, within their limits."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from celery_jobs.errors import QueueUnavailable
from celery_jobs.settings import Settings
from celery_jobs.storage import FullStorage, HistoryEntry, NewJob, Record, Retention, Storage
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.worker.health import StorageHealth

logger = logging.getLogger(__name__)

#: While the storage is down, older entries are dropped.
MAX_WAITING_ENTRIES = 5000
#: The entries of this long share a write.
ENTRIES_SECONDS = 0.5


class FailureKeeper:
    def __init__(self, storage: Storage, health: StorageHealth, retention: Retention) -> None:
        #: The failures of tasks that came over a stock broker, until they are stored.
        self.waiting: deque[NewJob] = deque()
        self._storage, self._health, self._configured = storage, health, retention
        #: As configured, but within the storage's memory limit as it was last read.
        self._retention = retention
        self._lock = threading.RLock()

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

    def add(self, job: NewJob) -> None:
        if self._configured.jobs:
            self.waiting.append(job)

    def trim(self) -> None:
        """Drop the oldest of the waiting failures until the rest are within the limits."""
        with self._lock:
            size = sum([len(job.message) + len(job.errors) for job in self.waiting.copy()])
            while self.waiting and not self._retention.allows(len(self.waiting), size):
                oldest = self.waiting.popleft()
                size -= len(oldest.message) + len(oldest.errors)

    def flush(self) -> None:
        if not self.waiting:
            return
        with self._lock:
            self._read_capacity()
            for job in self.waiting.copy():
                if not self.admits(job, job.errors):
                    self.waiting.remove(job)
            self.trim()
            while self.waiting:
                self._store(self.waiting[0])
                self.waiting.popleft()
        self.prune()

    def _store(self, job: NewJob) -> None:
        try:
            with self._health.contact(may_refuse=True):
                self._storage.push([job])
        except QueueUnavailable:
            raise
        except Exception as error:
            logger.error("The storage refuses the failure of %s: %s", job.id, type(error))

    def prune(self) -> None:
        self._read_capacity()
        with self._health.contact():
            self._storage.prune_failures(self._retention)

    def _read_capacity(self) -> None:
        with self._health.contact():
            most = self._storage.within_capacity(self._configured.bytes)
        self._retention = replace(self._configured, bytes=most)


class HistoryKeeper:
    """Stores the entries of tasks that came over a stock broker, and deletes old entries."""

    def __init__(self, storage: Storage, health: StorageHealth, settings: Settings) -> None:
        self._storage = storage if isinstance(storage, FullStorage) else None
        self.is_on = bool(self._storage and settings.history and settings.retention_bytes)
        self.waiting: deque[HistoryEntry] = deque(maxlen=MAX_WAITING_ENTRIES)
        self._health, self._settings, self._next_flush = health, settings, 0.0

    def flush_if_due(self) -> None:
        if self.waiting and time.monotonic() >= self._next_flush:
            self.flush()

    def flush(self) -> None:
        """A write that fails is not repeated, as it may have been applied."""
        self._next_flush = time.monotonic() + ENTRIES_SECONDS
        entries = []
        with suppress(IndexError):  # Another thread may be taking them too.
            for _ in range(len(self.waiting)):
                entries.append(self.waiting.popleft())
        if entries and self._storage:
            with self._health.contact():
                self._storage.add_history(entries)

    def prune(self) -> None:
        settings, limit = self._settings, 1
        with self._health.contact():
            while self._storage and limit == self._storage.trim_history(
                settings.retention_bytes, settings.history, limit
            ):
                limit = min(limit * 8, STEP_ROWS)
