"""The finishing step: however an attempt ended, it becomes one outcome for the storage."""

from typing import Literal, NamedTuple

from celery_jobs.lifecycle import history
from celery_jobs.storage import NewJob, Outcome, Record


class Ending(NamedTuple):
    """
    - completed: it succeeded, or a plain task handed over to a new message.
    - dropped: it was cancelled, or it expired.
    - retry, failed: the attempt is spent.
    - refused: its message cannot be run. It joins the failed jobs with no attempt spent.
    - deferred: it began, but goes back with no attempt spent (a shutdown, `Reject(requeue=True)`).
    - skipped: it never began.
    """

    kind: Literal["completed", "dropped", "retry", "failed", "refused", "deferred", "skipped"]
    #: One line for the job's history.
    error: str = ""
    delay: float = 0.0
    replacement: NewJob | None = None


COMPLETED = Ending("completed")
DROPPED = Ending("dropped")
DEFERRED = Ending("deferred")
SKIPPED = Ending("skipped")


def outcome_of(job: Record, ending: Ending, *, once: bool = False, plain: bool = False) -> Outcome:
    """`once` is for a Job that may never start twice, and `plain` for a task that is no Job."""
    kind = ending.kind
    if kind in ("completed", "dropped"):
        return Outcome(job.claim, "complete")
    if kind == "skipped" or (kind == "deferred" and once):
        # A start that is on record stays there, so the next claim fails the job unrun.
        return Outcome(job.claim, "release", delay=ending.delay)
    return Outcome(
        job.claim,
        "fail" if kind in ("failed", "refused") else "requeue",
        attempts=job.attempts + (kind in ("retry", "failed")),
        errors=history.extend(job.errors, ending.error),
        delay=ending.delay,
        replacement=ending.replacement,
        prunable=plain and kind == "failed",
        error=history.type_of(ending.error),
    )
