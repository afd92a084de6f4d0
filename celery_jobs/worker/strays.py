"""Lets `process()` serve queues that nobody named, and leave other apps' jobs in them alone."""

import time
from collections import defaultdict
from itertools import islice

from celery_jobs.definition.arguments import steps
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage, Record
from celery_jobs.worker.claims import Claims

#: How far down such a queue to look for a job of this app.
LOOK_AHEAD = 100


class Strays:
    """Jobs that this app does not know, in queues that it has not been told to serve."""

    def __init__(self, runtime: Runtime, claims: Claims) -> None:
        self._runtime, self._claims, self._tasks = runtime, claims, runtime.tasks
        self._queues: set[str] = set()
        #: By queue. They stay claimed for the moment, or the next claim would find them again.
        self._passed: defaultdict[str, list[Record]] = defaultdict(list)

    def find_queues(self) -> list[str]:
        """The app's own queues, and those others that may hold work for it."""
        storage, own = self._claims.storage, self._own_queues()
        # Celery adds to the known queues each one that this process has sent to.
        self._queues = set(self._runtime.known_queues()).difference(own)
        if isinstance(storage, FullStorage):
            others = self._queues.union(storage.queues()).difference(own)
            self._queues = {queue for queue in others if self._has_work(storage, queue)}
        return [*own, *sorted(self._queues)]

    def _own_queues(self) -> list[str]:
        app = self._runtime.app
        declared = app.amqp.Queues(app.conf.task_queues)
        return [*self._runtime.routed_queues(), *declared]

    def _has_work(self, storage: FullStorage, queue: str) -> bool:
        first, now = list(islice(storage.pending(queue), LOOK_AHEAD)), time.time()
        own = [job for job in first if self._work_in(job) in self._tasks]
        due = (job.state != "blocked" and job.available_at <= now for job in own)
        return len(own) == len(first) or any(due)

    def _work_in(self, job: Record) -> str:
        """The name of the task that it calls. Every app has Celery's own, which call others."""
        if job.name not in (*steps.MAPS, steps.UNLOCK):
            return job.name
        shown = QueuedJob.of(job, self._runtime)
        match shown.args, shown.kwargs:
            case (_, {"task": {"task": str(name)}}) | ([_, {"task": str(name)}, *_], _):
                return name
        return ""

    def is_stray(self, queue: str, name: str) -> bool:
        return queue in self._queues and name not in self._tasks

    def passes_over(self, job: Record) -> bool:
        """Whether this claimed job is not this app's to run, or to fail."""
        if stray := job.queue in self._queues and self.is_stray(job.queue, self._work_in(job)):
            self._passed[job.queue].append(job)
        return stray

    def has_seen_enough(self, queue: str) -> bool:
        return len(self._passed[queue]) >= LOOK_AHEAD

    def put_back(self) -> None:
        while self._passed:
            for job in self._passed.popitem()[1]:
                self._claims.give_back(job)
