"""Counts what a process has done, and adds it to the fleet's figures every few seconds."""

import json
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import batched, groupby
from operator import attrgetter

from celery_jobs.storage import Change, FullStorage, Outcome, Record, Storage
from celery_jobs.storage.counters import Increment
from celery_jobs.worker import name_stats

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
        # Deques, because pool threads add to them while another thread empties them.
        self._notes: deque[tuple[str, str, float]] = deque()
        #: A job's name, the figure that counts its attempt, and how long that ran and had waited.
        self._attempts: deque[tuple[str, str, float | None, float | None]] = deque()
        self._figures: defaultdict[str, list[float]] = defaultdict(lambda: [0] * len(FIGURES))
        self._by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._flushed = time.monotonic()

    def claimed(self, jobs: Sequence[Record], now: float) -> None:
        for queue, run in groupby(jobs, attrgetter("queue")):
            due = [job.available_at for job in run]
            waited = max(0.0, now * len(due) - sum(due))
            self._notes += ((queue, "claimed", len(due)), (queue, "waited_seconds", waited))

    def ended(self, queue: str, name: str, outcome: Outcome, due_at: float | None) -> None:
        if figure := _FIGURE_OF.get(outcome.reason):
            self._notes.append((queue, figure, 1))
            if started := outcome.started_at:
                waited = due_at and started - due_at
                self._attempts.append((name, figure, outcome.seconds, waited))
            elif outcome.reason != "refused":  # Its name could be anything.
                self._attempts.append((name, figure, None, None))

    def __bool__(self) -> bool:
        return bool(self._notes or self._figures or self._by_name)

    def is_due(self) -> bool:
        return bool(self) and time.monotonic() - self._flushed > FLUSH_SECONDS

    def flush(self, storage: Storage) -> None:
        for _ in range(len(self._notes)):
            queue, figure, amount = self._notes.popleft()
            self._figures[queue][FIGURES.index(figure)] += amount
        for _ in range(len(self._attempts)):
            name, figure, ran, waited = self._attempts.popleft()
            name_stats.count(self._by_name[name], figure, ran, waited)
        if (self._figures or self._by_name) and isinstance(storage, FullStorage):
            self._write(storage)
        self._figures.clear()
        self._by_name.clear()
        self._flushed = time.monotonic()

    def _write(self, storage: FullStorage) -> None:
        now = storage.read_clock()  # Workers' clocks may differ.
        figures = {
            queue: [round(amount, 3) for amount in amounts]
            for queue, amounts in self._figures.items()
        }
        shared = [Increment(TOTAL, figures), Increment(minute_name(now), figures, ttl=KEEP_SECONDS)]
        for names in list(batched(self._by_name, storage.max_keys // 2, strict=False)) or [()]:
            own = name_stats.increments({name: self._by_name[name] for name in names}, now)
            storage.commit(Change(increments=[*shared, *own]))
            shared = []
            self._figures.clear()
            for name in names:
                del self._by_name[name]
