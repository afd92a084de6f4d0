"""Finds the stored jobs that a caller means by a task id, a key or a `QueuedJob`.

A key belongs to one job. A task id is a label, which several jobs may share.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.fleet import Fleet, Start
from celery_jobs.queued_job import QueuedJob
from celery_jobs.storage import FullStorage, Record, Storage

#: The SQL storages keep a key in a signed 64-bit column.
MAX_KEY = 2**63 - 1


@dataclass(frozen=True)
class Target:
    """With a key, exactly that job, provided that it has the id too if one is given."""

    id: str | None = None
    key: int | None = None
    #: Tells apart jobs of a core storage, which may give a deleted job's key to a new one.
    created_at: float | None = None

    @classmethod
    def of(cls, job: object) -> Target:
        """Take a `QueuedJob`, an id, or anything that has an id, such as an `AsyncResult`."""
        if isinstance(job, QueuedJob) and job.key is not None:
            return cls(job.id, job.key, job.created_at.timestamp())
        return cls(parse_id(job))

    @classmethod
    def parse(cls, id: str | None, key: str | None) -> Target:
        """Read what an operator typed."""
        if id is None and key is None:
            raise ConfigurationError("Say which job, by its id or its key")
        return cls(None if id is None else parse_id(id), None if key is None else _parse_key(key))

    def __str__(self) -> str:
        parts = {"id": self.id, "key": self.key}
        return " and ".join(f"the {k} {v!r}" for k, v in parts.items() if v is not None)

    def latest(self, storage: FullStorage) -> Record | None:
        """Return the job with this key, or else the last one dispatched with this id."""
        if self.key is None:
            return storage.get(self.id or "")
        return next((job for job in storage.fetch([self.key]) if self.id in (None, job.id)), None)

    def unfinished(self, storage: FullStorage) -> list[Record]:
        """Return the waiting and running jobs. Their messages and errors may be left empty."""
        jobs = storage.find([self.id or ""]) if self.key is None else [self.latest(storage)]
        return [job for job in jobs if job and job.state != "failed"]

    def running_tasks(self, fleet: Fleet) -> dict[Record, Start]:
        """Return the running tasks with this id that came over a stock broker."""
        tasks = fleet.tasks.items() if self.key is None else ()
        return {task: start for task, start in tasks if task.id == self.id}

    def latest_failure(self, storage: Storage) -> Record | None:
        """Return the failed job with this key, or else the last one with this id to fail."""
        jobs: Iterable[Record | None]
        if self.key is None:
            jobs = storage.failed(id=self.id)
        elif isinstance(storage, FullStorage):
            jobs = [self.latest(storage)]
        else:
            jobs = (job for job in storage.failed(id=self.id) if self._is_same_job(job))
        return next((job for job in jobs if job and job.state == "failed"), None)

    def _is_same_job(self, job: Record) -> bool:
        # A QueuedJob keeps its time to the microsecond.
        same_time = self.created_at is None or abs(job.created_at - self.created_at) < 1e-6
        return job.key == self.key and same_time

    def failures_to_delete(self, storage: Storage) -> list[Record]:
        """Return the latest failure. A core storage can only delete all the failures of an id."""
        if (job := self.latest_failure(storage)) is None:
            return []
        jobs = [job] if isinstance(storage, FullStorage) else list(storage.failed(id=job.id))
        if len(jobs) > 1 and self.key is not None:
            raise ConfigurationError(
                f"{len(jobs)} failed jobs have the id {job.id!r}, and {type(storage).__name__} "
                "cannot delete just one of them; give the id alone to delete them all"
            )
        return jobs

    def no_failed_job(self) -> JobNotFound:
        return JobNotFound(f"No failed job has {self}; it may have been retried or deleted")


def delete_failures(storage: Storage, jobs: Sequence[Record]) -> int:
    """Delete what `Target.failures_to_delete` returned, and return how many were still there."""
    if not jobs:
        return 0
    return (
        storage.delete(jobs) if isinstance(storage, FullStorage) else storage.flush(id=jobs[0].id)
    )


def parse_id(value: object) -> str:
    """Take an id, or anything that has one."""
    value = getattr(value, "id", value)
    return parsing.label("The job id", value if value is None else str(value))


def _parse_key(text: str) -> int:
    # `parsing.integer` goes through a float, which would round a long key to another job's.
    digits = text.strip()
    if digits.isdecimal() and len(digits) <= len(str(MAX_KEY)) and int(digits) <= MAX_KEY:
        return int(digits)
    raise ConfigurationError(f"key is {text!r:.80}; use the whole number that a listing shows")
