"""Reads jobs, and tells those that have started from those that are only claimed."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import batched

from celery_jobs import entries
from celery_jobs.entries import Entry
from celery_jobs.fleet import Fleet, Start
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, FullStorage, Record, require_full
from celery_jobs.storage.records import WAITING

#: Running jobs are read this many at a time, as their sizes are not known.
RUNNING_PER_READ = 50


class Listing:
    """For one request. It reads the workers' heartbeats once, when a claimed job calls for them."""

    def __init__(self, runtime: Runtime, known: Mapping[Claim, Start] = {}) -> None:
        """`known` has starts that a heartbeat may not list yet, such as the caller's own."""
        self.runtime, self._known = runtime, known

    @cached_property
    def storage(self) -> FullStorage:
        return require_full(self.runtime.storage, "This listing")

    @cached_property
    def fleet(self) -> Fleet:
        fleet = Fleet(self.storage)
        fleet.starts = {**self._known, **fleet.starts}
        return fleet

    def start_of(self, job: Record | Entry) -> Start | None:
        if isinstance(job, Entry) or job.state != "running":
            return None
        return self.fleet.starts.get(job.claim) if job.key else self.fleet.tasks[job]

    def view(self, job: Record | Entry) -> QueuedJob:
        return QueuedJob.of(job, self.runtime, self.start_of(job))

    def view_live(self, job: Record | Entry) -> QueuedJob:
        """With the progress and the log of a running job."""
        if isinstance(job, Record) and job.state == "running":
            self.fleet.read_live([job.claim])
        return self.view(job)

    def waiting(self, queue: str | None) -> Iterator[Record]:
        jobs = self.storage.pending(queue, (*WAITING, "running"))
        return (job for job in jobs if not self.start_of(job))

    @cached_property
    def claimed(self) -> tuple[list[Record], list[Record]]:
        """Those that have started, and those that wait to. They have no messages."""
        started, waiting = [], []
        for job in self.storage.claimed():
            if self.start_of(job):
                started.append(job)
            elif not job.cancelled:
                waiting.append(job)
        return started, waiting

    def running(self) -> Iterator[Record]:
        """The longest running first."""
        started = [*self.claimed[0], *self.fleet.tasks]
        started.sort(key=lambda job: ((start := self.start_of(job)) and start.started_at) or 0)
        for part in batched(started, RUNNING_PER_READ, strict=False):
            self.fleet.read_live(job.claim for job in part)
            whole = {job.claim: job for job in self.storage.fetch([job.key for job in part])}
            yield from filter(None, (whole.get(job.claim) if job.key else job for job in part))

    def history(self, id: str | None = None, since: float = 0.0) -> Iterator[Entry]:
        """Newest first. `since` is by the storage's clock."""
        for stored in self.storage.history(id):
            if stored.stored_at < since:
                return
            if (entry := entries.read(stored.data)) and entry.finished_at >= since:
                yield entry
