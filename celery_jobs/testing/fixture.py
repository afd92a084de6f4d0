"""The `job_queue` fixture: an app's real queue, on a temporary storage and a movable clock."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
from celery import Celery
from celery.canvas import Signature

from celery_jobs import backend, parsing
from celery_jobs.backend.chords import StorageBackend
from celery_jobs.definition.arguments.annotations import signature_of
from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.queue import JobQueue
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime, current_app, runtime_of, spellings
from celery_jobs.storage import Change, ClaimRequest, NewJob, Outcome, Record
from celery_jobs.storage.sqlite import SQLiteStorage

MAX_JOBS = 100_000
MAX_RUNS_OF_ONE = 200
_SETTINGS = {
    "broker_read_url": "jobs://",
    "broker_write_url": "jobs://",
    "broker_transport": None,
    "task_always_eager": False,
}


class _RecordingStorage(SQLiteStorage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.log: list[Record] = []
        self.runs: Counter[tuple[str, str]] = Counter()

    def finish_and_claim(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Record]:
        claimed = super().finish_and_claim(outcomes, request)
        self.runs.update((job.name, job.id) for job in claimed)
        return claimed

    def push(self, jobs: Sequence[NewJob]) -> None:
        super().push(jobs)
        self.log += [job.as_record(time.time()) for job in jobs]

    def commit(self, change: Change) -> bool:
        if done := super().commit(change):
            self.log += [job.as_record(time.time()) for job in change.jobs]
        return done


class QueueUnderTest(JobQueue):
    """A `JobQueue` on which nothing runs until the test says so."""

    def __init__(self, runtime: Runtime, storage: _RecordingStorage, clock: Any) -> None:
        super().__init__(runtime)
        self._recording, self._clock = storage, clock

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock, for the queue and for `time.time()` and `datetime.now()` alike."""
        self._clock.shift(parsing.seconds("advance()'s time", seconds))

    def run(self) -> int:
        """Run the jobs that are due, and those that they dispatch. Return how many ran."""
        ran = 0
        while more := self.process(MAX_RUNS_OF_ONE):
            ran = self._bounded(ran + more)
        return ran

    def drain(self) -> int:
        """Run jobs, and skip the waits between them, until none is left that could run."""
        ran, storage = self.run(), self._recording
        while (wait := storage.next_due(storage.queues())) is not None:
            self.advance(wait + 0.001)
            ran = self._bounded(ran + self.run())
        return ran

    def _bounded(self, ran: int) -> int:
        for (name, _), runs in self._recording.runs.most_common(1):
            if runs > MAX_RUNS_OF_ONE or ran > MAX_JOBS:
                raise AssertionError(f"{name} seems to run without end; use run() and advance()")
        return ran

    def dispatched(self, job: Any = None) -> list[QueuedJob]:
        """What was stored, oldest first, whether or not it has run. `job` is a task or its name."""
        if isinstance(job, Signature):
            raise TypeError("Give the Job itself, not a signature of it")
        name = job if isinstance(job, str | None) else job.signature().task
        if name and name not in {*self.app.tasks, *(one.name for one in self._recording.log)}:
            known = ", ".join(one for one in self.app.tasks if not one.startswith("celery."))
            raise LookupError(f"The app has no task {name!r}; it has {known}")
        return [
            QueuedJob.of(record, self._runtime)
            for record in self._recording.log
            if name in (None, record.name)
        ]

    def assert_dispatched(self, job: Any, /, *args: Any, **kwargs: Any) -> QueuedJob:
        """With arguments, they must be those of the call, by position or keyword alike."""
        __tracebackhide__ = True
        found = self.dispatched(job)
        for one in found:
            wanted = self._call(one.name, args, kwargs, dump=True) if args or kwargs else None
            if wanted is None or wanted == self._call(one.name, one.args, one.kwargs):
                return one
        seen = "".join(f"\n  {one.name} {one.args} {one.kwargs}" for one in self.dispatched())
        raise AssertionError(f"{job} {args} {kwargs} was not dispatched. These were:{seen}")

    def assert_not_dispatched(self, job: Any = None) -> None:
        __tracebackhide__ = True
        if found := self.dispatched(job):
            raise AssertionError(f"Dispatched: {', '.join(one.name for one in found)}")

    def _call(self, name: str, args: Any, kwargs: Any, dump: bool = False) -> str:
        """In a form in which equal calls are equal."""
        task = self.app.tasks.get(name)
        if dump and hasattr(task, "arguments"):
            args, kwargs, _ = task.arguments.pack(Call(args, kwargs), task.serializer, check=False)
        if task is not None:
            bound = signature_of(task.run).bind_partial(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = (), bound.arguments
        return json.dumps([args, kwargs], sort_keys=True, default=repr)


@pytest.fixture
def jobs_app() -> Celery:
    """The app that `job_queue` uses. Override it if that is not Celery's current app."""
    return current_app()


@pytest.fixture
def job_queue(
    jobs_app: Celery, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[QueueUnderTest]:
    """For this test, the app's broker, storage and result backend are one temporary file."""
    import time_machine

    app, runtime = jobs_app, runtime_of(jobs_app)
    storage = _RecordingStorage(tmp_path_factory.mktemp("jobs") / "jobs.db")
    with pytest.MonkeyPatch.context() as patch, time_machine.travel(time.time()) as clock:
        for name, value in _SETTINGS.items():
            for spelling in spellings(app.conf, name):  # Django's CELERY_… names come first.
                patch.setitem(app.conf.changes, spelling, value)
        patch.setattr(app, "_pool", None)
        patch.setattr(app.amqp, "_producer_pool", None)
        results = StorageBackend(app=app, url="jobs://")
        patch.setattr(app, "_backend_cache", backend.protect(results))
        patch.setattr(runtime, "__dict__", vars(Runtime(app, storage)))
        yield QueueUnderTest(runtime, storage, clock)
    storage.close()
