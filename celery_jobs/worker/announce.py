"""The log lines, signals and events with which Celery's consumer reports a message's arrival."""

import logging
from typing import Any

from celery import signals
from celery.app import trace
from celery.exceptions import NotRegistered

from celery_jobs import attempt_errors, events
from celery_jobs.definition.retries import is_job
from celery_jobs.execution.attempt import Attempt
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Outcome

logger = logging.getLogger("celery.worker.strategy")


def has_receivers() -> bool:
    """Whether a message's arrival would be logged, or heard by a receiver."""
    return bool(signals.task_received.receivers) or logger.isEnabledFor(logging.INFO)


def receipt(consumer: Any, eventer: Any, request: Any) -> None:
    """For a request that did not come through Celery's strategy."""
    shown = {"name": request.name, "args": request.argsrepr, "kwargs": request.kwargsrepr}
    context = {"id": request.id, "eta": request.eta, **shown}
    logger.info(trace.LOG_RECEIVED, context, extra={"data": context})
    signals.task_received.send(sender=consumer, request=request)
    if eventer and request.task.send_events:
        fields = {
            name: request.request_dict.get(name)
            for name in ("root_id", "parent_id", "eta", "expires")
        }
        retries = request.request_dict.get("retries", 0)
        eventer.send("task-received", uuid=request.id, retries=retries, **shown, **fields)


def refusal(consumer: Any, eventer: Any, attempt: Attempt, error: Exception) -> None:
    message = attempt.message
    if eventer and attempt.id:
        exception = f"{type(error).__name__}({attempt.name!r})"
        eventer.send("task-failed", uuid=attempt.id, exception=exception)
    if isinstance(error, NotRegistered):
        signals.task_unknown.send(
            sender=consumer, message=message, exc=error, name=attempt.name, id=attempt.id
        )
    else:
        signals.task_rejected.send(sender=consumer, message=message, exc=error)


def outcome(runtime: Runtime, id: str, name: str, queue: str, ended: Outcome) -> None:
    """Send `job_completed` or `job_failed`. Only the second is sent for plain tasks."""
    publisher, task = runtime.event_publisher, runtime.tasks.get(name)
    fields: dict[str, Any] = {"id": id, "name": name, "queue": queue}
    if ended.reason == "completed" and (task is None or is_job(task)):
        signal, fields["duration_ms"] = events.job_completed, round(ended.seconds * 1000, 3)
    elif ended.reason in ("retry", "failed", "refused"):
        signal, fields["error"] = events.job_failed, attempt_errors.last(ended.errors)
        fields |= {"will_retry": ended.reason == "retry", "attempts": ended.attempts}
    else:
        return
    if publisher.wants(signal):
        publisher.send(signal, task, lambda: {**fields, "pending": publisher.pending(queue)})
