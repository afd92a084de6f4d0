"""A shutdown spends no attempt, even if it ends in the KILL after a deploy's grace period."""

from celery.worker import state

from celery_jobs.storage import FullStorage
from celery_jobs.worker.claims import Claims


def has_begun() -> bool:
    """Whether the worker is shutting down. Celery's flags then hold an exit code, even 0."""
    return any(
        flag is not None and flag is not False
        for flag in (state.should_stop, state.should_terminate)
    )


def excuse_running_jobs(claims: Claims) -> None:
    """Once a shutdown has begun, take their starts off the record. Raises `QueueUnavailable`.

    A job that may start only once keeps its record, as does a plain task.
    """
    if (
        not (has_begun() and isinstance(storage := claims.storage, FullStorage))
        or claims.health.is_down
    ):
        return
    attempts = [request.attempt for request in state.active_requests.copy()]
    on_record = [
        job.claim
        for attempt in attempts
        if attempt.is_job and not attempt.runs_once
        for job in (attempt, *attempt.members)
        if job.record and (job.record.lost or job.records_start) and not job.record.started
    ]
    if on_record:
        with claims.health.contact():
            storage.set_lost(dict.fromkeys(on_record, 0))
