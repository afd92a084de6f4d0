"""Celery's request, extended so that each way for an attempt to end reaches the finishing step."""

import logging
from collections.abc import Callable
from functools import cache
from select import PIPE_BUF
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.exceptions import Reject, Retry, TaskRevokedError, TimeLimitExceeded
from celery.worker import state
from celery.worker.request import Request as CeleryRequest
from kombu.utils.imports import symbol_by_name

from celery_jobs import backend
from celery_jobs.encryption import redaction
from celery_jobs.execution import bulk
from celery_jobs.execution.context import call_failed_hook
from celery_jobs.execution.executor import exception_of, execute
from celery_jobs.execution.outcome import (
    COMPLETED,
    DEFERRED,
    DROPPED,
    RELEASED,
    Ending,
    after_failure,
)
from celery_jobs.job import Job
from celery_jobs.runtime import Runtime
from celery_jobs.worker.delivery import Delivery, StoredDelivery
from celery_jobs.worker.order import Order, member_of

logger = logging.getLogger(__name__)


def prepare(task: Any, runtime: Runtime) -> None:
    """Make a task ready to be run by this process and its children."""
    task.Request = _extended(symbol_by_name(task.Request))
    backend.protect(task.backend)
    if runtime.settings.keyring and task.MaxRetriesExceededError.__module__ == "celery.exceptions":
        task.MaxRetriesExceededError = redaction.MaxRetriesExceededError


@cache
def _extended(base: Any) -> Any:
    """A project's own class goes in front, so its hooks run first and its `super()` is ours."""
    if issubclass(base, Request):
        return base
    return Request if base is CeleryRequest else type(base.__name__, (base, Request), {})


class Request(CeleryRequest):  # type: ignore[misc]
    #: How a Job's attempt ends where the pool, not the tracer, has reported it.
    _crash: Ending | None = None
    _last_event = ""
    #: Set where another process runs the job and may end it first. Returns whether it has not.
    before_ending: Callable[[], bool] | None = None

    def __init_subclass__(cls) -> None:
        # Celery's strategy makes a subclass whose inlined copy of this method would hide ours.
        if "execute_using_pool" in vars(cls):
            del cls.execute_using_pool

    def __init__(self, message: Any, on_ack: Any = None, on_reject: Any = None, **kw: Any) -> None:
        self.delivery: Delivery = vars(message).pop("delivery")
        on_ack, on_reject = self.delivery.acknowledgers(on_ack, on_reject)
        super().__init__(message, on_ack=on_ack, on_reject=on_reject, **kw)
        if self.delivery.eta:
            self.request_dict["eta"] = self.delivery.eta
        if self.delivery.job:
            self.request_dict["retries"] = self.delivery.job.attempts
        self.delivery.accepted = True

    # Into the pool

    def execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        return super().execute_using_pool(_Handover(self, pool), **kwargs)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.delivery.note_start()
        super().on_accepted(pid, time_accepted)

    # Out of the pool

    def _returned(self, report: Any, **_: Any) -> None:
        # The threads and solo pools pass a BaseException to the callback for success.
        traced, ending = (report, None) if isinstance(report, ExceptionInfo) else report
        if isinstance(traced, ExceptionInfo):
            self._errored(traced)
        elif traced is None:
            assert ending
            if ending.kind == "dropped" and not ending.members:
                self._announce_revoked(ending.error or "revoked", False, None, False)
            state.task_ready(self)
            self._end(ending)
        elif ending is None:
            self._tell(self.on_success, traced)
            self._end(COMPLETED, traced[2])
        else:
            self.delivery.hold()
            self._tell(self.on_success, traced)
            exc = exception_of(traced[1]) if traced[0] else None
            self._end(ending if ending.members else self._by_celerys_rules(ending, exc), traced[2])

    def _errored(self, info: Any, tell: Callable[[], None] | None = None) -> None:
        """A dead child, a time limit, or an error outside the task's own code."""
        exc, task, delivery = exception_of(info), self.task, self.delivery
        job = delivery.job if isinstance(task, Job) and not delivery.ended else None
        counts = bool(job and task.retry_rule.max_crashes and not task.max_exceptions)
        ending = Ending("failed", delivery.error(exc, info.traceback, unhandled=counts))
        if state.should_terminate is not None and state.should_terminate is not False:
            ending = DEFERRED
        elif job:
            ending = self._crash = after_failure(task, job, exc, ending.error, counts)
        delivery.hold()
        self._tell(tell or (lambda: self.on_failure(info)))
        ending = self._by_celerys_rules(ending, exc)
        if job and ending.kind == "failed":
            spent = job._replace(attempts=job.attempts + 1)
            call_failed_hook(task, spent, ending.error, exc, self.args, self.kwargs)
        if job and ending.kind in ("retry", "failed") and isinstance(delivery, StoredDelivery):
            followers = list(map(member_of, delivery.followers))
            members = bulk.read(delivery.runtime, followers, delivery.secret, delivery.scope)
            for one, member in zip(delivery.followers, followers, strict=True):
                if one.job.key not in members:
                    line = one.error(exc, "", unhandled=counts)
                    members[one.job.key] = bulk.fail_member(task, member, exc, line, counts)
            ending = ending._replace(members=members)
        self._end(ending)

    def _timed_out(self, soft: bool, timeout: float) -> None:
        """Prefork reports a hard limit as an error first. The gevent pool reports it only here."""
        if soft or self.delivery.ended:
            self._tell(self.on_timeout, soft, timeout)
            return
        try:
            raise TimeLimitExceeded(timeout)
        except TimeLimitExceeded:
            info = ExceptionInfo()
        is_job = isinstance(self.task, Job)
        self._errored(info, None if is_job else lambda: self.on_timeout(soft, timeout))

    def _by_celerys_rules(self, ending: Ending, exc: BaseException | None) -> Ending:
        if self.delivery.requeue:
            return RELEASED
        if self._already_revoked:
            return DROPPED
        if ending.kind == "failed":
            # A plain task's retry is a message of its own by now. And Celery 5.7 counts a task as a
            # success if its result was stored before its process died.
            retried = isinstance(exc, Retry) or self._last_event == "task-retried"
            if self._last_event == "task-succeeded" or (retried and not isinstance(self.task, Job)):
                return COMPLETED
        return ending

    def _tell(self, handler: Callable[..., Any], *args: Any) -> None:
        """Celery's handlers write to the result backend; its trouble must not cost the outcome."""
        try:
            handler(*args)
        except Exception:
            state.task_ready(self)
            logger.exception("Reporting the end of %s[%s] failed", self.name, self.id)

    def _end(self, ending: Ending, seconds: float | None = None) -> None:
        if not self.delivery.ended:
            self.delivery.end(ending, seconds)

    # A Job's crash, as Celery's hooks, signals and events tell it

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        crash, self._crash = self._crash, None
        if crash is None:
            return super().on_failure(exc_info, *args, **kwargs)
        exc, task = exception_of(exc_info), self.task
        if crash.kind != "retry":
            super().on_failure(exc_info, *args, **kwargs)
            if self._last_event == "task-failed" and not isinstance(exc, Reject):
                task.on_failure(exc, self.id, self.args, self.kwargs, exc_info)
            return None
        state.task_ready(self)
        reason = Retry(exc=exc, when=crash.delay)
        logger.error("Task %s[%s] retry: %s", self.name, self.id, reason)
        self.send_event("task-retried", exception=repr(exc), traceback=exc_info.traceback)
        if self.store_errors:
            task.backend.mark_as_retry(self.id, exc, exc_info.traceback, request=self._context)
        task.on_retry(exc, self.id, self.args, self.kwargs, exc_info)
        signals.task_retry.send(sender=task, request=self._context, reason=reason, einfo=exc_info)
        return None

    def on_timeout(self, soft: bool, timeout: float) -> None:
        # For a Job, on_failure has told it all; Celery would record a second, final failure.
        if soft or not isinstance(self.task, Job):
            super().on_timeout(soft, timeout)

    # Revoked, expired, or stopped by a cold shutdown

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self._tell(super()._announce_revoked, reason, terminated, signum, expired)
        self._already_revoked = True
        delivery, job = self.delivery, self.delivery.job
        if expired and delivery.is_job and job and job.attempts and not job.cancelled:
            # Its errors would go with it, and nobody would learn that its work is undone.
            exc = TaskRevokedError("It expired while it waited for its next attempt")
            line = delivery.error(exc, "")
            call_failed_hook(self.task, job, line, exc, self.args, self.kwargs)
            self._end(Ending("refused", line))
        else:
            self._end(DROPPED)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        if self.before_ending is None or self.before_ending():
            super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        if self.before_ending and not self.before_ending():
            return
        super().cancel(*args, **kwargs)
        if self._already_cancelled:
            self._end(DEFERRED)

    # What monitors see

    def send_event(self, type: str, **fields: Any) -> None:
        self._last_event = type
        if self.delivery.secret and fields:
            fields = redaction.redact_event(fields)
        super().send_event(type, **fields)

    def info(self, safe: bool = False) -> dict[str, Any]:
        return dict(super().info(safe or self.delivery.secret))


class _Handover:
    """Stands in for the pool, to put `execute` around the tracer and the request after it."""

    def __init__(self, request: Request, pool: Any) -> None:
        self._request, self._pool = request, pool

    def apply_async(self, trace: Any, args: tuple[Any, ...], **options: Any) -> Any:
        request = self._request
        options["callback"], options["error_callback"] = request._returned, request._errored
        options["timeout_callback"] = request._timed_out
        request.delivery.hand_over()
        order = Order(request.delivery, trace, request.request_dict)
        result = self._pool.apply_async(execute, args=(order,), **options)
        _send_in_one_write(result)
        return result


def _send_in_one_write(result: Any) -> None:
    """Prefork writes a job's length and then the job, which wakes the child twice. A pipe takes a
    short write whole or not at all, so then the first can carry both."""
    match getattr(result, "_payload", None):
        case (memoryview() as length, memoryview() as body, int() as size) if size + 4 <= PIPE_BUF:
            result._payload = b"".join((length, body)), b"", 0
