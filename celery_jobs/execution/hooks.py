"""Calls a Job's hooks. Whatever they raise, the job's outcome stands."""

import logging
import time
from collections.abc import Callable
from typing import Any

from celery_jobs.execution import authentication, chronicle, greenlets
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.awaiting import resolve
from celery_jobs.fleet import Live, Start
from celery_jobs.queued_job import QueuedJob
from celery_jobs.storage import NewJob, Outcome, Record

logger = logging.getLogger(__name__)


def call(task: Any, hook: Callable[..., object], *args: Any) -> None:
    try:
        # On the event loop, the job's time limit ends the wait for a hook that blocks.
        result = (
            resolve(greenlets.on_a_thread(hook, *args)) if greenlets.is_hosted() else hook(*args)
        )
        resolve(result)
    except Exception:
        logger.exception("A callback of %s raised; the job's outcome stands", task.name)


def call_failed(attempt: Attempt, outcome: Outcome) -> None:
    """Call `Job.failed` with the job as it is about to be stored."""
    task = attempt.task
    if not (attempt.is_job and task.has_failed_hook and (attempt.record or attempt.eager)):
        return
    record = record_of(attempt)._replace(
        state="failed", failed_at=time.time(), attempts=outcome.attempts, errors=outcome.errors
    )
    if attempt.record and attempt.payload is None and authentication.is_required(attempt.runtime):
        # The hook may act on the arguments, so it gets none that a stranger could have written.
        record = record._replace(message=b"")
    call(task, task.failed, attempt.error, queued_job(attempt, record))


def record_of(attempt: Attempt) -> Record:
    """The attempt's stored job. In eager mode there is none, so one is made up."""
    if attempt.record:
        return attempt.record
    queue = attempt.task.app.conf.task_default_queue
    priority = attempt.request and (attempt.request.delivery_info or {}).get("priority")
    job = NewJob(
        attempt.id, attempt.task.name, queue, priority or 0, b"", errors=attempt.past_errors
    )
    return job.as_record(time.time())._replace(state="running", attempts=attempt.attempts)


def queued_job(attempt: Attempt, record: Record) -> QueuedJob:
    """The job as its own code sees it, with the arguments as they were stored."""
    request = attempt.request
    sent = (request.args, request.kwargs) if request else attempt.payload or (None, None)
    args, kwargs, *_ = attempt.packed or sent
    start = start_of(attempt) if record.state == "running" else None
    return QueuedJob.in_hand(record, attempt.runtime, start, args, kwargs)


def start_of(attempt: Attempt) -> Start:
    return Start(attempt.worker, chronicle.started_at(attempt), None, Live(attempt.progress))
