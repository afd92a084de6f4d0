"""Decides which of the jobs that shared a child caused its crash, and which must not share one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_jobs.definition.retries import is_job
from celery_jobs.storage import Claim, Record
from celery_jobs.worker.pool.slots import RUNNING, Entry

#: A crash adds to each running job's `lost`. From this value on, a job runs alone in its child.
ALONE = 3


class Blame(NamedTuple):
    #: The job that spends an attempt, if it is known.
    culprit: Claim | None
    #: What to add to each job's `lost`.
    suspicion: dict[Claim, int]


def assign(running: Sequence[Entry], executing: set[int]) -> Blame:
    """`executing` has the keys of the async jobs that were not just waiting."""
    suspects = {job.claim for job in running if job.status == RUNNING or job.claim.key in executing}
    if len(running) == 1:
        [job] = running
        return Blame(job.claim, {} if job.status == RUNNING else {job.claim: ALONE})
    # With no suspect, the kill most likely came from outside. It may have been a job's own thread.
    others = 1 if suspects else ALONE - 1
    suspicion = {job.claim: ALONE if job.claim in suspects else others for job in running}
    return Blame(suspects.pop() if len(suspects) == 1 else None, suspicion)


def runs_alone(task: Any, record: Record) -> bool:
    """Whether the job may kill its process, or could not start again if a neighbour did."""
    if not is_job(task):
        return task is not None and (record.lost >= ALONE or not task.acks_late)
    return record.lost >= ALONE or task.max_attempts == 1
