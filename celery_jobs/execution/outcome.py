"""Decides how an attempt ends. Every pool, `process()`, the runner and eager mode come here."""

import logging
import traceback

from celery.exceptions import Ignore, Reject, Retry, TaskRevokedError

from celery_jobs import attempt_errors
from celery_jobs.attempt_errors import Run
from celery_jobs.errors import UnreadableMessage
from celery_jobs.execution import chronicle, hooks
from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.storage import HistoryEntry, NewJob, Outcome
from celery_jobs.storage.records import Action, Reason

logger = logging.getLogger(__name__)

_WITHOUT_ERROR: dict[Cause, Reason] = {
    Cause.CANCELLED: "dropped",
    Cause.DUPLICATE: "dropped",
    Cause.INTERRUPTED: "interrupted",
    Cause.SKIPPED: "skipped",
    Cause.BLOCKED: "blocked",
}


def decide(
    attempt: Attempt, cause: Cause, error: BaseException | None = None, trace: str | None = None
) -> Outcome:
    """Turn what happened into the outcome. `trace` is the traceback, if `error` has lost it.

    Where the attempt failed, `attempt.error` is left with the exception that goes on record.
    """
    reason, delay = _judge(attempt, cause, error)
    claim, run = attempt.claim, chronicle.run_of(attempt)
    started = run.started_at
    seconds = started and run.finished_at - started
    if reason in ("completed", "dropped"):
        # After a crash, Celery has sent the task again.
        is_kept = attempt.keeps_history and cause is not Cause.CRASHED
        entry = _entry(attempt, run, cause, reason) if is_kept else None
        return Outcome(
            claim, "complete", reason=reason, seconds=seconds, started_at=started, entry=entry
        )
    if reason in ("skipped", "blocked") or (reason == "interrupted" and attempt.runs_once):
        # A recorded start stays on record, so the next claim fails the job without running it.
        return Outcome(claim, "release", reason=reason)
    action: Action = "fail" if reason in ("failed", "refused") else "requeue"
    if reason == "retry" and not attempt.is_job:  # Its next attempt is a message of its own.
        action, error, trace = "complete", getattr(error, "exc", None) or error, ""
    is_error = reason not in ("released", "interrupted")
    line = _error(attempt, cause, error, trace, run) if is_error else ""
    return Outcome(
        claim,
        action,
        attempts=attempt.attempts + (reason in ("retry", "failed")),
        errors=attempt_errors.extend(attempt.past_errors, line),
        delay=delay,
        replacement=attempt.replacement if reason == "retry" else None,
        prunable=reason == "failed" and not attempt.is_job,
        error=attempt_errors.type_of(line),
        reason=reason,
        seconds=seconds,
        started_at=started,
    )


def _entry(attempt: Attempt, run: Run, cause: Cause, reason: Reason) -> HistoryEntry | None:
    is_expired = attempt.expired or cause is Cause.EXPIRED
    state = reason if reason == "completed" else "expired" if is_expired else "cancelled"
    try:
        return chronicle.entry_of(attempt, run, state)
    except Exception as error:  # The outcome must stand, even at a time limit.
        logger.warning("%r is left out of history: %s", attempt, type(error).__name__)
        return None


def conclude(
    attempt: Attempt, cause: Cause, error: BaseException | None = None, trace: str | None = None
) -> Outcome:
    """Decide the outcome, and call the Job's hooks for it."""
    outcome = decide(attempt, cause, error, trace)
    if attempt.context and cause is Cause.RAN:
        attempt.context._fire(outcome.reason)
    if outcome.action == "fail":
        hooks.call_failed(attempt, outcome)
    return outcome


def with_writes(attempt: Attempt, outcome: Outcome) -> Outcome:
    """Move the attempt's follow-ups and values into its outcome."""
    if not (attempt.follow_ups or attempt.values):
        return outcome
    follow_ups, attempt.follow_ups = [*outcome.follow_ups, *attempt.follow_ups], []
    values, attempt.values = {v.name: v for v in outcome.values} | attempt.values, {}
    return outcome._replace(follow_ups=follow_ups, values=list(values.values()))


def _judge(attempt: Attempt, cause: Cause, error: BaseException | None) -> tuple[Reason, float]:
    """Why the claim ends, and the wait before the job may run again."""
    if cause is Cause.RAN:
        return _after_running(attempt, error)
    if cause is Cause.CRASHED:
        return _after_crash(attempt, error)
    if cause is Cause.EXPIRED:
        # Dropping a Job that has failed before would hide that its work is undone.
        return ("refused" if attempt.is_job and attempt.attempts else "dropped"), 0.0
    if cause is Cause.UNSTORABLE:
        return "failed", 0.0
    return _WITHOUT_ERROR.get(cause, "refused"), 0.0


def _after_running(attempt: Attempt, error: BaseException | None) -> tuple[Reason, float]:
    wait = attempt.retry_in
    if attempt.released:
        return "released", wait or 0.0
    if isinstance(error, Reject):
        return ("released" if error.requeue and attempt.task.acks_late else "failed"), 0.0
    if wait is None and (error is None or isinstance(error, Ignore)):
        return ("dropped" if attempt.expired else "completed"), 0.0
    if not attempt.is_job:
        return ("retry" if isinstance(error, Retry) else "failed"), 0.0
    if attempt.is_bulk:
        return _by_retry_rule(attempt, attempt.error or error)
    return ("failed", 0.0) if wait is None else ("retry", wait)


def _after_crash(attempt: Attempt, error: BaseException | None) -> tuple[Reason, float]:
    task = attempt.task
    if not attempt.is_job:  # By Celery's rules, which its request has just applied.
        recovered: Reason = "completed" if attempt.is_recovered else "failed"
        return ("released" if attempt.released else recovered), 0.0
    if isinstance(error, Reject) and error.requeue:
        return "released", 0.0
    attempt.retry_in = None
    attempt.unhandled = bool(task.retry_rule.max_crashes and not task.max_exceptions)
    return _by_retry_rule(attempt, error)


def _by_retry_rule(attempt: Attempt, error: BaseException | None) -> tuple[Reason, float]:
    """For a failure that `Job.retry` has not judged: a crash, or that of one job in a bulk call."""
    task, number, limit = attempt.task, attempt.attempts + 1, attempt.max_retries
    has_more = task.retry_rule.allows_after(number) if limit is None else number <= limit
    is_final = isinstance(error, task.never_retried) and attempt.retry_in is None
    if attempt.unhandled:
        is_final |= not isinstance(error, task.retried)
        is_final |= task.has_raised_enough(attempt.past_errors, attempt.attempts)
    if is_final or not has_more:
        return "failed", 0.0
    if attempt.record and attempt.record.started:  # Its worker died, and a lease has passed since.
        return "retry", 0.0
    return "retry", task.wait_after(number, error) if attempt.retry_in is None else attempt.retry_in


def _error(
    attempt: Attempt, cause: Cause, error: BaseException | None, trace: str | None, run: Run
) -> str:
    """The line for the job's errors."""
    if cause is Cause.EXPIRED:
        error, trace = TaskRevokedError("It expired while it waited for its next attempt"), ""
    if cause is not Cause.RAN or attempt.error is None or isinstance(error, Reject):
        attempt.error = error
    assert attempt.error is not None
    if trace is None and error is not None and not attempt.error.__traceback__:
        trace = "".join(traceback.format_exception(error))  # As with `retry(exc=Error())`.
    keyring = attempt.runtime.settings.keyring if attempt.runtime else None
    if cause is Cause.UNREADABLE:
        # The library's own reasons quote no payload, and stay readable for whoever lacks the key.
        secret = not isinstance(error, UnreadableMessage)
    else:
        secret = attempt.secret
    return attempt_errors.entry(
        attempt.error,
        str(attempt.id),
        keyring if secret else None,
        trace,
        unhandled=attempt.unhandled,
        run=run,
    )


def as_failed(job: NewJob, attempts: int, errors: str, *, prunable: bool) -> NewJob:
    """For a failure of something that the storage does not hold yet."""
    error = attempt_errors.type_of(attempt_errors.last(errors))
    return job._replace(
        state="failed", delay=0.0, attempts=attempts, errors=errors, prunable=prunable, error=error
    )
