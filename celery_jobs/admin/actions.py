"""Actions on named jobs and queues. For an operator, a typo is an error and not a quiet no-op."""

import math
from dataclasses import dataclass

from celery_jobs import parsing
from celery_jobs.admin.selection import full_storage
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.replay import replay
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage, Record
from celery_jobs.target import Target, delete_failures
from celery_jobs.worker import heartbeat

PAST_TENSE = {"retry": "retried", "delete": "deleted", "cancel": "cancelled"}


@dataclass(frozen=True)
class Plan:
    """A retry, delete or cancel whose jobs are already chosen.

    A job that gets the same id later, as while an operator is asked to confirm, is not touched.
    """

    runtime: Runtime
    action: str
    target: Target
    jobs: list[Record]
    #: How many stored jobs have the id, if the target is an id that several share. Otherwise 0.
    shared_by: int

    @classmethod
    def make(cls, runtime: Runtime, action: str, target: Target, until: float = math.inf) -> Plan:
        """Raise `JobNotFound` if no job fits. A cancel spares jobs dispatched after `until`."""
        storage = runtime.storage
        if action == "cancel":
            unfinished = target.unfinished(full_storage(runtime))
            jobs = [job for job in unfinished if job.created_at <= until]
        elif action == "delete":
            jobs = target.failures_to_delete(storage)
        else:
            jobs = [job] if (job := target.latest_failure(storage)) else []
        if not jobs and action == "cancel":
            raise JobNotFound(f"No unfinished job in the storage has {target}")
        if not jobs:
            raise target.no_failed_job()
        sharing = len(keys_with_id(runtime, jobs[0].id)) if target.key is None else 1
        return cls(runtime, action, target, jobs, sharing if sharing > 1 else 0)

    def apply(self, alone: bool = False) -> int:
        """Return how many jobs changed. Raise `JobNotFound` if someone else got there first."""
        if self.action == "cancel":
            full_storage(self.runtime).cancel([job.key for job in self.jobs])
            return len(self.jobs)
        if self.action == "delete":
            changed = delete_failures(self.runtime.storage, self.jobs)
        else:
            changed = replay(self.jobs, self.runtime, alone).retried
        if not changed:
            raise self.target.no_failed_job()
        return changed

    @property
    def note(self) -> str | None:
        """Say which jobs are meant, if the id alone does not."""
        if not self.shared_by:
            return None
        if self.action == "cancel":
            which = "every unfinished one"
        else:
            which = "the latest failure only" if len(self.jobs) == 1 else "every failed one"
        return f"{self.shared_by:,} jobs share the id {self.target.id!r}; this applies to {which}"


def keys_with_id(runtime: Runtime, id: str) -> list[int]:
    """Return the keys of the jobs that have this id. A core storage can find only failed ones."""
    storage = runtime.storage
    jobs = storage.find([id]) if isinstance(storage, FullStorage) else storage.failed(id=id)
    return [job.key for job in jobs]


def set_paused(runtime: Runtime, queue: str, paused: bool) -> str:
    """Pause or resume a known queue, given in any letter case. Return its exact name."""
    storage, name = full_storage(runtime), parsing.label("queue", queue)
    known = {*runtime.known_queues(), *storage.queues(), *storage.paused()}
    known.update(one for worker in heartbeat.workers(storage) for one in worker["queues"])
    if name not in known:
        known.update(group.queue for group in storage.failure_groups())
    alike = [name] if name in known else [one for one in known if one.lower() == name.lower()]
    if len(alike) != 1:
        names = ", ".join(sorted(known)[:20])
        raise ConfigurationError(f"There is no queue {name!r}; the queues are {names}")
    storage.set_paused(alike[0], paused)
    return alike[0]
