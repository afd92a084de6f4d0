"""Failed jobs under `task_always_eager`, where there is no message and no worker."""

import logging
from typing import Any

from kombu import serialization
from kombu.utils.encoding import ensure_bytes

from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.attempt import current_attempt
from celery_jobs.runtime import Runtime
from celery_jobs.transport.wire import Wire

logger = logging.getLogger(__name__)


def keep_failure(runtime: Runtime, request: Any, exc: BaseException) -> None:
    app = runtime.app
    if not app.conf.task_always_eager:  # Then the caller of `apply` has the failure in hand.
        return
    task, attempt = app.tasks[request.task], current_attempt.get()
    plain, keep = not hasattr(task, "retry_rule"), runtime.settings.task_failures
    try:
        body: Any = request.args, request.kwargs, {}
        content_type, encoding, data = serialization.dumps(body, task.serializer)
    except Exception:
        logger.warning("%s cannot join the failed jobs: its arguments do not serialize", task.name)
        return
    headers = {**(request.headers or {}), "task": task.name, "id": request.id}
    priority = request.delivery_info.get("priority")
    wire = Wire(content_type, encoding, headers, {}, ensure_bytes(data))
    job = wire.job(app.conf.task_default_queue, priority if type(priority) is int else 0, app)
    earlier = attempt.history if attempt and attempt.id == request.id else ""
    errors = history.extend(earlier, history.entry(exc, job.id, None))
    runtime.storage.push(
        [job._replace(state="failed", attempts=request.retries + 1, errors=errors, prunable=plain)]
    )
    runtime.storage.flush(keep=keep)
