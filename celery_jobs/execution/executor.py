"""What runs in the pool: Celery's tracer, with the attempt around it."""

import logging
import pickle
import traceback
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, Retry, WorkerLostError
from celery.utils.serialization import UnpickleableExceptionWrapper

from celery_jobs import attempt_errors, events
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.parameters import PACKING
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.execution import bulk, limits, postrun
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.context import call_failed_hook
from celery_jobs.execution.outcome import COMPLETED, DROPPED, RELEASED, Ending
from celery_jobs.job import Job
from celery_jobs.runtime import Runtime, current_runtime
from celery_jobs.worker.order import Order, Plan

#: What the tracer returned, and the ending: None for a plain success, which is most jobs.
#: If the tracer was not reached, the first is None. If it did not return, the first is an
#: `ExceptionInfo`, for the holder of the claim to judge.
Report = tuple[Any, Ending | None]


def execute(order: Order | Plan) -> Report:
    if isinstance(order, Order):
        return run(order.delivery.runtime, order.plan())
    traced, ending = run(current_runtime(), order)
    if isinstance(traced, ExceptionInfo):
        _make_portable(traced)
    elif traced and traced[0]:
        _make_portable(traced[1])
    return traced, ending


def run(runtime: Runtime, plan: Plan) -> Report:
    if plan.stop:
        return None, plan.stop
    attempt = Attempt(plan.id, plan.secret, plan.history, plan.job, False, plan.unsealed_headers)
    token = current_attempt.set(attempt)
    try:
        return _run(runtime, plan, attempt)
    except Exception:
        return ExceptionInfo(), None
    finally:
        current_attempt.reset(token)


def _run(runtime: Runtime, plan: Plan, attempt: Attempt) -> Report:
    app, job, request, payload = runtime.app, plan.job, plan.request, plan.payload
    task = runtime.tasks[plan.name]
    if job and job.started:
        raise WorkerLostError("Its worker died or was stopped while running it")
    call = None
    if payload[2] or plan.name in steps.MAPS:
        payload = _unembedded(runtime, plan, attempt)
    if plan.members:
        if unfit := bulk.read(runtime, plan.members, plan.secret, plan.members[0].scope):
            plan.members = tuple(one for one in plan.members if one.job.key not in unfit)
        stopped = limits.turn_away(runtime, task, plan)
        if getattr(task, "bulk", False):
            call = bulk.Call(runtime, task, plan, stopped)
            if not call.payloads:
                return None, call.ending()
            request, payload = {**request, "ignore_result": True}, ([call.payloads], {}, None)
        elif stopped:
            return None, next(iter(stopped.values()))
    if job and isinstance(task, Job) and runtime.event_publisher.wants(events.job_processing):
        _announce(runtime, task, call.running if call else [job])
    conclude = partial(_conclude, runtime, task, attempt, call, payload)
    conclusion = postrun.early(attempt, conclude) if isinstance(task, Job) else conclude
    failed, value, seconds = plan.trace(plan.name, plan.id, request, payload, None, None, app=app)
    ending = conclusion(exc := exception_of(value) if failed else None)
    # These refer back to the attempt, and would keep the payload in memory.
    attempt.context = attempt.before_postrun = None
    if failed or attempt.error:
        _drop_frames(attempt.error, exc)
    return (failed, HIDDEN if plan.secret and not failed else value, seconds), ending


def _unembedded(runtime: Runtime, plan: Plan, attempt: Attempt) -> Any:
    """The payload for Celery, which would take the packing for a header."""
    args, kwargs, canvas = plan.payload
    canvas = dict(canvas)
    attempt.packing = canvas.pop(PACKING, None)
    if steps.has_any(plan.name, canvas):
        return steps.receive(runtime.tasks, plan.name, (args, kwargs, canvas))
    return args, kwargs, canvas


def _conclude(
    runtime: Runtime,
    task: Any,
    attempt: Attempt,
    call: bulk.Call | None,
    payload: Any,
    exc: BaseException | None,
) -> Ending | None:
    """Judge how the attempt ended, and call the Job's hooks for that."""
    if call:
        ending = call.ending(attempt, exc)
    elif exc is not None or attempt.retry_in is not None:
        ending = _ending(runtime, task, attempt, exc)
    else:
        ending = None
    if attempt.context and (attempt.returned or exc is not None):
        attempt.context._fire(call.kind if call else ending.kind if ending else "completed")
    if ending and ending.kind == "failed" and isinstance(task, Job) and attempt.job and not call:
        spent = attempt.job._replace(attempts=attempt.job.attempts + 1)
        call_failed_hook(task, spent, ending.error, attempt.error or Exception(), *payload[:2])
    return ending


def _drop_frames(*errors: Any) -> None:
    """The frames lead back to their errors. Such a cycle holds the payload and some 400 kB of
    Celery's copy of the traceback until a full collection, which is rare."""
    waiting, seen = list(errors), set()
    while waiting:
        if isinstance(error := waiting.pop(), BaseException) and id(error) not in seen:
            seen.add(id(error))
            BaseException.with_traceback(error, None)
            waiting += [error.__cause__, error.__context__, getattr(error, "exc", None)]


def _announce(runtime: Runtime, task: Any, jobs: list[Any]) -> None:
    for job in jobs:
        fields = {"id": job.id, "name": job.name, "queue": job.queue, "attempt": job.attempts + 1}
        runtime.event_publisher.send(events.job_processing, task, fields.copy)


def _ending(runtime: Runtime, task: Any, attempt: Attempt, exc: Any) -> Ending:
    if attempt.released and attempt.retry_in is not None:
        return RELEASED._replace(delay=attempt.retry_in)
    if isinstance(exc, Reject):
        if exc.requeue and task.acks_late:
            return RELEASED
        attempt.error, attempt.retry_in = exc, None
    elif attempt.retry_in is None and isinstance(exc, Ignore):
        return DROPPED if attempt.expired else COMPLETED
    error = attempt.error = exc if attempt.error is None else attempt.error
    keyring = runtime.settings.keyring if attempt.secret else None
    never_raised = exc is not None and not error.__traceback__  # As with `retry(exc=Error())`.
    trace = "".join(traceback.format_exception(exc)) if never_raised else None
    line = attempt_errors.entry(error, str(attempt.id), keyring, trace, unhandled=attempt.unhandled)
    if attempt.retry_in is not None:
        return Ending("retry", line, attempt.retry_in, attempt.replacement)
    return Ending("failed", line)


def exception_of(info: Any) -> Any:
    exc = info.exception
    return exc.exc if isinstance(exc, ExceptionWithTraceback) else exc


def _make_portable(info: Any) -> None:
    """An exception that cannot be rebuilt in the main process would break the pool's pipe."""
    try:
        pickle.loads(pickle.dumps(info))
    except Exception:
        exc = exception_of(info)
        if isinstance(exc, Retry):
            info.exception = Retry(when=exc.when)
        elif isinstance(exc, Reject):
            info.exception = Reject(requeue=exc.requeue)
        else:
            info.exception = UnpickleableExceptionWrapper(
                type(exc).__module__, type(exc).__name__, ()
            )
        info.type = type(info.exception)


class _HideResults(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        attempt, fields = current_attempt.get(), record.args
        # The same dict is the record's `data` extra.
        if attempt and attempt.secret and isinstance(fields, dict) and "return_value" in fields:
            fields["return_value"] = HIDDEN
        return True


logging.getLogger("celery.app.trace").addFilter(_HideResults())
