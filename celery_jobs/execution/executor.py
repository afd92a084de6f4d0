"""Runs one attempt: its flow rules, Celery's tracer, and the decision on its outcome."""

import logging
import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.app.trace import fast_trace_task, trace_task_ret
from celery.exceptions import Reject, Retry, WorkerLostError
from celery.utils.serialization import UnpickleableExceptionWrapper
from msgspec import Struct

from celery_jobs import events
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.parameters import PACKING
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.execution import chronicle, limits, live, logs, postrun, task_stack
from celery_jobs.execution.attempt import Attempt, Cause, current_attempt
from celery_jobs.execution.bulk import BulkCall
from celery_jobs.execution.greenlets import off_loop
from celery_jobs.execution.outcome import conclude, decide, with_writes
from celery_jobs.storage import Outcome


class Report(Struct):
    """What the process that ran an attempt tells the one that holds its claim."""

    #: That of the attempt, and then those of its members.
    outcomes: Sequence[Outcome] = ()
    #: What Celery's tracer returned: whether the task failed, its value, and its seconds.
    traced: tuple[Any, Any, Any] | None = None
    #: Why the tracer was not called.
    stop: Cause | None = None
    #: The `ExceptionInfo` of an error outside the task's code. There are no outcomes then.
    crash: Any = None


def execute(attempt: Attempt, request: dict[str, Any]) -> Report:
    """`request` has the fields of the task's `self.request`."""
    token = current_attempt.set(attempt)
    attempt.is_running, attempt.stack_key = True, object()
    try:
        return _run(attempt, request)
    except Exception:
        return Report(crash=ExceptionInfo())
    finally:
        attempt.is_running = attempt.is_ending = False
        attempt.stack_key = None
        live.forget(attempt)
        current_attempt.reset(token)


def execute_in_pool(attempt: Attempt, request: dict[str, Any]) -> Report:
    """What Celery's pools call, on a thread of the worker or in a child process."""
    if attempt.holder:  # The threads pool may have kept it waiting.
        attempt.holder.before_start(attempt)
        return execute(attempt, request)
    report = execute(attempt, request)
    attempt.is_finished = True
    if info := report.crash or (report.traced and report.traced[0] and report.traced[1]):
        _make_picklable(info)
    return report


def stopped(attempt: Attempt, cause: Cause) -> Report:
    """The report of an attempt that does not run. The rest of its bulk call goes back."""
    rest = Cause.INTERRUPTED if cause is Cause.INTERRUPTED else Cause.SKIPPED
    outcomes = [conclude(attempt, cause), *(decide(member, rest) for member in attempt.members)]
    return Report(outcomes, stop=cause)


def _run(attempt: Attempt, request: dict[str, Any]) -> Report:
    if attempt.stop:
        return stopped(attempt, attempt.stop)
    record = attempt.record
    if record and record.started:
        raise WorkerLostError("Its worker died or was stopped while running it")
    if attempt.is_bulk:
        return _run_bulk(off_loop(BulkCall, attempt), request)
    if record and (attempt.rules or attempt.records_start or record.locks or record.wait_queue):
        off_loop(limits.admit, [attempt])
        if attempt.stop:
            return stopped(attempt, attempt.stop)
    if record and attempt.is_job:
        _announce([attempt])
    chronicle.keep_arguments(attempt)
    payload = attempt.payload
    if payload[2] or attempt.name in steps.MAPS:
        payload = _payload_for_celery(attempt)
    traced, outcome = _trace(attempt, request, payload, partial(conclude, attempt, Cause.RAN))
    return Report([with_writes(attempt, outcome)], traced)


def _run_bulk(call: BulkCall, request: dict[str, Any]) -> Report:
    traced = None
    if call.running:
        _announce(call.running)
        current_attempt.set(call.attempt)
        request = {**request, "ignore_result": True}
        traced, _ = _trace(call.attempt, request, ([call.payloads], {}, None), call.conclude)
    return Report(call.outcomes(), traced)


def _trace(
    attempt: Attempt,
    request: dict[str, Any],
    payload: Any,
    conclude: Callable[[BaseException | None], Any],
) -> tuple[tuple[Any, Any, Any], Any]:
    """Return what the tracer returns, and what `conclude` makes of the task's exception."""
    app = attempt.runtime.app
    trace = fast_trace_task if app.use_fast_trace_task else trace_task_ret
    if attempt.is_job:
        conclude = postrun.early(attempt, conclude)
    if attempt.keeps_contents:
        logs.capture(live.current_log)
    attempt.began = time.monotonic()
    failed, value, seconds = trace(
        attempt.name, request["id"], request, payload, None, None, app=app
    )
    attempt.is_ending = False
    conclusion = conclude(error := exception_of(value) if failed else None)
    # These refer back to the attempt, and would keep the payload in memory.
    attempt.context = attempt.before_postrun = attempt.returned = None
    attempt.children = ()
    if failed or attempt.error:
        _drop_frames(attempt.error, error)
    return (failed, HIDDEN if attempt.secret and not failed else value, seconds), conclusion


def _payload_for_celery(attempt: Attempt) -> Any:
    """Without the packing, which Celery would take for a header."""
    args, kwargs, canvas = attempt.payload
    canvas = dict(canvas)
    attempt.packing = canvas.pop(PACKING, None)
    if steps.has_any(attempt.name, canvas):
        return steps.receive(attempt.runtime.tasks, attempt.name, (args, kwargs, canvas))
    return args, kwargs, canvas


def _announce(attempts: Sequence[Attempt]) -> None:
    publisher = attempts[0].runtime.event_publisher
    if publisher.wants(events.job_processing):
        for attempt in attempts:
            assert attempt.record
            fields = {"id": attempt.id, "name": attempt.name, "queue": attempt.record.queue}
            fields["attempt"] = attempt.attempts + 1
            publisher.send(events.job_processing, attempt.task, fields.copy)


def _drop_frames(*errors: Any) -> None:
    """An exception and its frames refer to each other. Such a cycle holds the payload, and some
    400 kB of Celery's copy of the traceback, until a full garbage collection, which is rare."""
    waiting, seen = list(errors), set()
    while waiting:
        if isinstance(error := waiting.pop(), BaseException) and id(error) not in seen:
            seen.add(id(error))
            BaseException.with_traceback(error, None)
            waiting += [error.__cause__, error.__context__, getattr(error, "exc", None)]


def exception_of(info: Any) -> Any:
    """The exception in one of billiard's `ExceptionInfo`."""
    error = info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def _make_picklable(info: Any) -> None:
    """An exception that cannot be rebuilt in the main process would break the pool's pipe."""
    try:
        pickle.loads(pickle.dumps(info))
    except Exception:
        error = exception_of(info)
        if isinstance(error, Retry):
            info.exception = Retry(when=error.when)
        elif isinstance(error, Reject):
            info.exception = Reject(requeue=error.requeue)
        else:
            kind = type(error)
            info.exception = UnpickleableExceptionWrapper(kind.__module__, kind.__name__, ())
        info.type = type(info.exception)


class _HideResults(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        attempt, fields = current_attempt.get(), record.args
        # The same dict is the record's `data` extra.
        if attempt and attempt.secret and isinstance(fields, dict) and "return_value" in fields:
            fields["return_value"] = HIDDEN
        return True


logging.getLogger("celery.app.trace").addFilter(_HideResults())
task_stack.follow_attempts()
