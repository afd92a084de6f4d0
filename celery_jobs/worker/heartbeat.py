"""Describes a worker and its running jobs in the storage, so that nobody has to ask the worker."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from celery_jobs import fleet, parsing
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.fleet import StartedJob, StartedTask, Worker
from celery_jobs.storage import FullStorage, Value, require_full
from celery_jobs.ticker import Ticker
from celery_jobs.worker.claims import Claims

BEAT_SECONDS = 3.0
#: A job is listed once it has run for this long. Each look comes that long after the last.
LISTED_SECONDS, LOOK_SECONDS = 0.15, 0.3
#: With thousands of running jobs, it looks less often, so as to take only this share of the time.
TIME_SHARE = 0.05


class Started(NamedTuple):
    """With times by the monotonic clock."""

    jobs: list[StartedJob]
    tasks: list[StartedTask]

    @classmethod
    def of(cls, attempts: Iterable[tuple[Attempt, float]]) -> Started:
        """Each attempt comes with its start."""
        started = cls([], [])
        for attempt, since in attempts:
            if attempt.record:
                started.jobs.extend(_with_members(attempt, since))
            elif parsing.is_label(id := str(attempt.id)):
                started.tasks.append(StartedTask(id, attempt.name, attempt.queue, since))
        return started


def _with_members(attempt: Attempt, since: float) -> Iterator[StartedJob]:
    yield StartedJob(*attempt.claim, since)
    yield from (StartedJob(*one.claim, since, True) for one in attempt.members if not one.stop)


class Heartbeat:
    def __init__(
        self,
        claims: Callable[[], Claims],
        id: str,
        started: Callable[[], Started],
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        """`claims` gives the present ones. `describe` gives fields of `Worker`: with no pool among
        them, the process is in the storage only while it has a job to list."""
        self.id, self._claims, self._started, self._describe = id, claims, started, describe
        self._began, self._next_beat = time.monotonic(), 0.0
        #: The claims and the task ids that the storage has. None while it has no heartbeat.
        self._listed: tuple[set[Any], set[str]] | None = None
        self._lock = threading.Lock()
        self._ticker = Ticker("jobs-heartbeat", self._tick, lambda: True)

    def start(self, delay: float = 0.0) -> None:
        if isinstance(self._claims().storage, FullStorage):
            self._ticker.start(delay)

    def _tick(self) -> float:
        began = time.thread_time()
        with self._lock, suppress(QueueUnavailable):
            if self._next_beat < math.inf and not self._claims().health.is_down:
                self._look()
        return max(LOOK_SECONDS, (time.thread_time() - began) / TIME_SHARE)

    def _look(self) -> None:
        now, (jobs, tasks), fields = time.monotonic(), self._started(), self._describe()
        jobs = [job for job in jobs if job.started_at < now - LISTED_SECONDS]
        tasks = [task for task in tasks if task.started_at < now - LISTED_SECONDS]
        if not (jobs or tasks or "pool" in fields):
            self._remove()
            return
        claims, ids = {(job.key, job.token) for job in jobs}, {task.id for task in tasks}
        # A job that has ended needs no news, as its claim shows that.
        has_news = not self._listed or not claims <= self._listed[0] or ids != self._listed[1]
        if has_news or now >= self._next_beat:
            self._write(Started(jobs, tasks), fields)
            self._listed = claims, ids

    def _write(self, started: Started, fields: dict[str, Any]) -> None:
        with self._contact() as storage:
            now = storage.now() if storage.knows_the_time else storage.read_clock()
            shift = now - time.monotonic()
            worker = Worker(id=self.id, started_at=self._began + shift, seen_at=now, **fields)
            worker.jobs = [one._replace(started_at=one.started_at + shift) for one in started.jobs]
            worker.tasks = [t._replace(started_at=t.started_at + shift) for t in started.tasks]
            name, value = fleet.worker_name(self.id), msgspec.json.encode(worker)
            storage.add_members(
                [(fleet.index_name(now), self.id)],
                3 * fleet.KEEP_SECONDS,
                [Value(name, value, fleet.KEEP_SECONDS)],
            )
        self._next_beat = time.monotonic() + BEAT_SECONDS

    def _remove(self) -> None:
        if self._listed:
            with self._contact() as storage:
                storage.delete_value(fleet.worker_name(self.id))
            self._listed = None

    @contextmanager
    def _contact(self) -> Iterator[FullStorage]:
        claims = self._claims()
        with claims.health.contact():
            yield require_full(claims.storage, "A heartbeat")

    def leave(self) -> None:
        self._ticker.stop()
        with self._lock, suppress(QueueUnavailable):
            self._next_beat = math.inf
            if not self._claims().health.is_down:
                self._remove()
