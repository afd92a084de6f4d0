"""Counts what a process has done, and adds it to the fleet's figures every few seconds."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from celery_jobs.storage import Change, FullStorage, Record, Storage
from celery_jobs.storage.counters import Increment

#: What is kept for each queue: for each minute of the last day, and in total.
FIGURES = ("completed", "retried", "failed", "claimed", "waited_seconds")
TOTAL = "stats:total"
KEEP_SECONDS = 25 * 3600
FLUSH_SECONDS = 3.0
#: Above so many queues, the totals drop those that have had no job for so many minutes.
KEPT_QUEUES, IDLE_MINUTES = 500, 60

#: By the reason of an outcome, the figure that counts it.
_FIGURE_OF = {"completed": "completed", "retry": "retried", "failed": "failed", "refused": "failed"}


def minute_name(instant: float) -> str:
    return f"stats:{int(instant // 60)}"


def totals(storage: FullStorage) -> dict[str, dict[str, float]]:
    """By queue, since the storage was made or `forget_idle_queues` dropped the queue."""
    [value] = storage.get_values([TOTAL])
    return {
        queue: dict(zip(FIGURES, figures, strict=False))
        for queue, figures in json.loads(value or "{}").items()
    }


def forget_idle_queues(storage: FullStorage) -> None:
    """Every flush rewrites the totals, so they must not grow with each tenant's queue."""
    now, values, _ = storage.snapshot([TOTAL])
    if len(figures := json.loads(values[TOTAL] or "{}")) > KEPT_QUEUES:
        minutes = storage.get_values([minute_name(now - 60 * back) for back in range(IDLE_MINUTES)])
        active = {queue for minute in filter(None, minutes) for queue in json.loads(minute)}
        if len(kept := {queue: figures[queue] for queue in active & figures.keys()}) < len(figures):
            storage.commit(Change(values, values={TOTAL: (json.dumps(kept).encode(), None)}))


class Stats:
    def __init__(self) -> None:
        # A deque, because pool threads add to it while another thread empties it.
        self._notes: deque[tuple[str, str, float]] = deque()
        self._figures: defaultdict[str, list[float]] = defaultdict(lambda: [0] * len(FIGURES))
        self._flushed = time.monotonic()

    def claimed(self, jobs: Sequence[Record]) -> None:
        now = time.time()
        for queue, run in groupby(jobs, attrgetter("queue")):
            due = [job.available_at for job in run]
            waited = max(0.0, now * len(due) - sum(due))
            self._notes += ((queue, "claimed", len(due)), (queue, "waited_seconds", waited))

    def ended(self, queue: str, reason: str, jobs: int = 1) -> None:
        if figure := _FIGURE_OF.get(reason):
            self._notes.append((queue, figure, jobs))

    def __bool__(self) -> bool:
        return bool(self._notes or self._figures)

    def is_due(self) -> bool:
        return bool(self) and time.monotonic() - self._flushed > FLUSH_SECONDS

    def flush(self, storage: Storage) -> None:
        for _ in range(len(self._notes)):
            queue, figure, amount = self._notes.popleft()
            self._figures[queue][FIGURES.index(figure)] += amount
        if self._figures and isinstance(storage, FullStorage):
            figures = {
                queue: [round(amount, 3) for amount in amounts]
                for queue, amounts in self._figures.items()
            }
            # The storage's clock names the minute, as workers' clocks may differ.
            minute = minute_name(storage.snapshot(()).now)
            increments = [Increment(TOTAL, figures), Increment(minute, figures, ttl=KEEP_SECONDS)]
            storage.commit(Change(increments=increments))
        self._figures.clear()
        self._flushed = time.monotonic()
