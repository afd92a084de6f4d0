"""The finishing step: however an attempt ended, it becomes one outcome for the storage."""

from typing import Any, Literal, NamedTuple

from celery_jobs import attempt_errors
from celery_jobs.storage import Claim, NewJob, Outcome, Record


class Ending(NamedTuple):
    """
    - completed: it succeeded, or a plain task handed over to a new message.
    - dropped: it was cancelled or a duplicate, or it expired before its first attempt.
    - retry, failed: the attempt is spent.
    - refused: it cannot be run, or not any more. It joins the failed jobs with no attempt spent.
    - released: it asked to go back, with no attempt spent (`Release`, `Reject(requeue=True)`).
    - deferred: it began, and was stopped through no fault of its own, as by a cold shutdown.
    - skipped: it never began.
    - parked: a flow rule has already put it back to wait.
    """

    kind: Literal[
        "completed",
        "dropped",
        "retry",
        "failed",
        "refused",
        "released",
        "deferred",
        "skipped",
        "parked",
    ]
    #: One line for the job's history. For a dropped job, the reason that its result gives.
    error: str = ""
    delay: float = 0.0
    replacement: NewJob | None = None
    #: For one call of a bulk Job's handler: how each job in it ended, by key.
    members: "dict[int, Ending] | None" = None

    @property
    def fate(self) -> str:
        """Where it leaves the job: "completed", "dropped", "failed" or "waiting"."""
        kind = "failed" if self.kind == "refused" else self.kind
        return kind if kind in ("completed", "dropped", "failed") else "waiting"


COMPLETED = Ending("completed")
DROPPED = Ending("dropped")
DUPLICATE = Ending("dropped", "duplicate of a job that was dispatched before it")
RELEASED = Ending("released")
DEFERRED = Ending("deferred")
PARKED = Ending("parked")
SKIPPED = Ending("skipped")
_COMPLETE = Outcome(Claim(0, ""), "complete")[1:]


def after_failure(
    task: Any, job: Record, exc: BaseException, error: str, unhandled: bool = False
) -> Ending:
    """For a Job's failure that `Job.retry` never saw: a crash, or one job of a bulk call."""
    number = job.attempts + 1
    if (
        isinstance(exc, task.never_retried)
        or not task.retry_rule.allows_after(number)
        or (
            unhandled
            and (
                task.has_raised_enough(job.errors, job.attempts)
                or not isinstance(exc, task.retried)
            )
        )
    ):
        return Ending("failed", error)
    # A job whose worker died has already waited out a lease.
    return Ending("retry", error, 0.0 if job.started else task.wait_after(number, exc))


def outcome_of(job: Record, ending: Ending, *, once: bool = False, plain: bool = False) -> Outcome:
    """`once` is for a Job that may never start twice, and `plain` for a task that is no Job."""
    kind = ending.kind
    if kind in ("completed", "dropped"):
        return tuple.__new__(Outcome, (job.claim, *_COMPLETE))
    if kind == "skipped" or (kind == "deferred" and once):
        # A start that is on record stays there, so the next claim fails the job unrun.
        return Outcome(job.claim, "release", delay=ending.delay)
    return Outcome(
        job.claim,
        "fail" if kind in ("failed", "refused") else "requeue",
        attempts=job.attempts + (kind in ("retry", "failed")),
        errors=attempt_errors.extend(job.errors, ending.error),
        delay=ending.delay,
        replacement=ending.replacement,
        prunable=plain and kind == "failed",
        error=attempt_errors.type_of(ending.error),
    )


def as_failed(job: NewJob, attempts: int, errors: str, *, prunable: bool) -> NewJob:
    """For a failure of something that the storage does not hold yet."""
    error = attempt_errors.type_of(attempt_errors.last(errors))
    return job._replace(
        state="failed", delay=0.0, attempts=attempts, errors=errors, prunable=prunable, error=error
    )
