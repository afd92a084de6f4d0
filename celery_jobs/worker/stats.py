"""Counts what a process has done, and adds it to the fleet's figures every few seconds."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Sequence

from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.storage import FullStorage, Record, Storage

#: What is kept for each queue: for each minute of the last day, and in total.
FIGURES = ("completed", "retried", "failed", "claimed", "waited_seconds")
TOTAL = "stats:total"
KEEP_SECONDS = 25 * 3600
FLUSH_SECONDS = 3.0

_POSITIONS = {"completed": 0, "retry": 1, "failed": 2, "refused": 2}


def minute_name(instant: float) -> str:
    return f"stats:{int(instant // 60)}"


def totals(storage: FullStorage) -> dict[str, dict[str, float]]:
    """By queue, since the storage was made."""
    [value] = storage.get_values([TOTAL])
    return {
        queue: dict(zip(FIGURES, figures, strict=False))
        for queue, figures in json.loads(value or "{}").items()
    }


class Stats:
    def __init__(self) -> None:
        # A deque, because pool threads add to it while the lease thread empties it.
        self._notes: deque[tuple[str, int, float]] = deque()
        self._figures: defaultdict[str, list[float]] = defaultdict(lambda: [0] * len(FIGURES))
        self._flushed = time.monotonic()

    def claimed(self, jobs: Sequence[Record]) -> None:
        now, queue = time.time(), jobs[0].queue
        if all(job.queue == queue for job in jobs):
            waited = now * len(jobs) - sum([job.available_at for job in jobs])
            self._notes += (queue, 3, len(jobs)), (queue, 4, max(0.0, waited))
        else:
            for name in {job.queue for job in jobs}:
                self.claimed([job for job in jobs if job.queue == name])

    def ended(self, queue: str, kind: str, jobs: int = 1) -> None:
        if (position := _POSITIONS.get(kind)) is not None:
            self._notes.append((queue, position, jobs))

    def __bool__(self) -> bool:
        return bool(self._notes or self._figures)

    def is_due(self) -> bool:
        return bool(self) and time.monotonic() - self._flushed > FLUSH_SECONDS

    def flush(self, storage: Storage) -> None:
        for _ in range(len(self._notes)):
            queue, position, amount = self._notes.popleft()
            self._figures[queue][position] += amount
        if self._figures and isinstance(storage, FullStorage):
            transact(storage, self._add, [TOTAL, minute_name(time.time())])
        self._figures.clear()
        self._flushed = time.monotonic()

    def _add(self, transaction: Transaction) -> None:
        for name, ttl in ((TOTAL, None), (minute_name(transaction.now), KEEP_SECONDS)):
            queues = transaction.get(name) or {}
            for queue, figures in self._figures.items():
                before = queues.get(queue, [0] * len(FIGURES))
                queues[queue] = [round(a + b, 3) for a, b in zip(before, figures, strict=False)]
            transaction.put(name, queues, ttl)
