"""The log lines, signals and events with which Celery's consumer reports a message's arrival."""

import logging
from typing import Any

from celery import signals
from celery.app import trace
from celery.exceptions import NotRegistered

from celery_jobs.execution.attempt import Attempt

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
