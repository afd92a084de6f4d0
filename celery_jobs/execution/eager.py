"""Jobs under `.apply()` and `task_always_eager`, where there is no message and no worker."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import states
from celery.exceptions import Retry
from kombu import serialization
from kombu.utils.encoding import ensure_bytes

from celery_jobs import attempt_errors, interruption
from celery_jobs.definition.arguments.parameters import PACKING, Call
from celery_jobs.definition.retries import is_job
from celery_jobs.execution import postrun, task_stack
from celery_jobs.execution.attempt import Attempt, Cause, current_attempt
from celery_jobs.execution.outcome import as_failed, conclude
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime, find_runtime

logger = logging.getLogger(__name__)


def apply(task: Any, celery_apply: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Celery calls this again, from inside, for each retry."""
    outer = current_attempt.get()
    attempt = Attempt(options.get("task_id") or "", task.name, eager=True)
    attempt.runtime, attempt.secret = find_runtime(task.app), bool(outer and outer.secret)
    attempt.assign(task)
    attempt.stack_key = task_stack.current_key()
    attempt.packing = options.pop(PACKING, None)
    if outer and outer.eager and outer.id == attempt.id and outer.error is not None:
        attempt.past_errors = conclude(outer, Cause.RAN, outer.error).errors
    token = current_attempt.set(attempt)
    end = postrun.early(attempt, partial(_conclude, attempt))
    try:
        result = celery_apply(*args, **options)
        end(result.result if result.state in (states.FAILURE, states.REJECTED) else None)
        return result
    except Retry as retry:  # Under task_eager_propagates, Celery stops at the first retry.
        if retry.sig is None or retry.sig.id != attempt.id:
            raise
        return retry.sig.apply(throw=True)
    except Exception as error:
        end(error)
        raise
    finally:
        attempt.stack_key = None
        current_attempt.reset(token)


def _conclude(attempt: Attempt, error: BaseException | None) -> None:
    # After a retry, `error` is that of a later attempt, which has been concluded by itself.
    if attempt.request is not None:
        conclude(attempt, Cause.RAN, error if attempt.retry_in is None else attempt.error)


def keep_failure(runtime: Runtime, request: Any, exc: BaseException) -> None:
    app = runtime.app
    if not runtime.is_eager:  # Then the caller of `apply` has the failure in hand.
        return
    task, attempt = app.tasks[request.task], current_attempt.get()
    plain, keep = not is_job(task), runtime.settings.retention
    try:
        call = Call(request.args, request.kwargs)
        if not plain:
            call = task.arguments.pack(call, task.serializer, check=False)
        body: Any = call.args, call.kwargs, call.embedded()
        content_type, encoding, data = serialization.dumps(body, task.serializer)
    except Exception as error:
        interruption.reraise(error)
        logger.warning("%s cannot join the failed jobs: its arguments do not serialize", task.name)
        return
    headers = {**(request.headers or {}), "task": task.name, "id": request.id}
    priority = request.delivery_info.get("priority")
    message = Message(content_type, encoding, headers, {}, ensure_bytes(data))
    job = message.job(app.conf.task_default_queue, priority if type(priority) is int else 0, app)
    earlier = attempt.past_errors if attempt and attempt.id == request.id else ""
    errors = attempt_errors.extend(earlier, attempt_errors.entry(exc, job.id, None))
    runtime.storage.push([as_failed(job, request.retries + 1, errors, prunable=plain)])
    runtime.storage.prune_failures(keep)
