"""Celery's request. It tells Celery's hooks, signals and events how an attempt went.

Under Celery's own pools it also carries the attempt to the pool and back. It decides nothing:
`execution.outcome` does.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import islice
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.app.task import Context
from celery.exceptions import Retry, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request as CeleryRequest
from kombu.utils.imports import symbol_by_name

from celery_jobs import backend
from celery_jobs.encryption import redaction
from celery_jobs.execution import bulk, hooks, limits
from celery_jobs.execution.attempt import Attempt, Cause, current_attempt
from celery_jobs.execution.ending import note_returns
from celery_jobs.execution.executor import Report, exception_of, execute_in_pool, stopped
from celery_jobs.execution.outcome import decide
from celery_jobs.listing import Listing
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Outcome

logger = logging.getLogger(__name__)

_DEATHS = (WorkerLostError, SystemExit, KeyboardInterrupt)
_AT_ONCE = nullcontext()


def prepare(task: Any, runtime: Runtime) -> None:
    """Make a task ready to be run by this process and its children."""
    task.Request = _extended(symbol_by_name(task.Request))
    backend.protect(task.backend)
    note_returns(task)
    if runtime.settings.keyring and task.MaxRetriesExceededError.__module__ == "celery.exceptions":
        task.MaxRetriesExceededError = redaction.MaxRetriesExceededError


def is_prepared(task: Any) -> bool:
    return isinstance(task.Request, type) and issubclass(task.Request, Request)


@cache
def _extended(base: Any) -> Any:
    """A project's own class goes in front, so its hooks run first and its `super()` is ours."""
    if issubclass(base, Request):
        return base
    return Request if base is CeleryRequest else type(base.__name__, (base, Request), {})


def raised(error: Exception) -> Any:
    """The `ExceptionInfo` for an error that happened in another process, or in none."""
    try:
        raise error
    except Exception:
        return ExceptionInfo()


def is_cold_shutdown() -> bool:
    return state.should_terminate is not None and state.should_terminate is not False


class Request(CeleryRequest):  # type: ignore[misc]
    #: Set where another process runs the job and may end it first. Returns whether it has not.
    before_ending: Callable[[], bool] | None = None
    #: When it started, by the monotonic clock. 0 until then.
    started = 0.0
    #: While a Job's crash is being told: its outcome.
    _crash: Outcome | None = None
    #: While the outcome is on its way: the acknowledgements that have to wait for it.
    _answers: list[Callable[[], None]] | None = None

    def __init_subclass__(cls) -> None:
        # Celery's strategy makes a subclass whose inlined copy of this method would hide ours.
        if "execute_using_pool" in vars(cls):
            del cls.execute_using_pool

    def __init__(self, message: Any, on_ack: Any = None, on_reject: Any = None, **kw: Any) -> None:
        super().__init__(message, on_ack=_ignore, on_reject=_ignore, **kw)
        self.attempt: Attempt = vars(message).pop("attempt")
        if record := self.attempt.record:  # Its outcome is its acknowledgement.
            self.request_dict["retries"] = record.attempts
            self.request_dict["eta"] = self.attempt.eta or self.request_dict.get("eta")
        self._ack: Any = _ignore if record else on_ack
        self._reject: Any = _ignore if record else on_reject

    def acknowledge(self) -> None:
        if not self.acknowledged:
            super().acknowledge()
            self._answer(partial(self._ack, logger, self.connection_errors))

    def reject(self, requeue: bool = False) -> None:
        if not self.acknowledged:
            super().reject(requeue)
            self.attempt.released = requeue
            self._answer(partial(self._reject, logger, self.connection_errors, requeue))

    def _answer(self, answer: Callable[[], None]) -> None:
        if self._answers is None:
            answer()
        else:
            self._answers.append(answer)

    # Into the pool

    def revoked(self) -> bool:
        attempt = self.attempt
        if attempt.record is None:
            if is_revoked := bool(super().revoked()):
                cause = Cause.EXPIRED if self.maybe_expire() else Cause.CANCELLED
                attempt.finish([decide(attempt, cause)])
            return is_revoked
        if attempt.holder and not attempt.is_finished:
            attempt.holder.before_start(attempt)
            if attempt.stop:
                self.finish(stopped(attempt, attempt.stop))
        return attempt.is_finished

    def execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        return super().execute_using_pool(_PoolAdapter(self, pool), **kwargs)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.started = time_accepted
        if self.attempt.holder:
            self.attempt.holder.note_start(self.attempt)
        super().on_accepted(pid, time_accepted)

    # Out of the pool

    def finish(self, report: Report, **_: Any) -> None:
        """Tell Celery of the report, and pass its outcomes on."""
        if isinstance(report, ExceptionInfo):  # From the threads or solo pool.
            self.finish_crashed(report)
        elif report.crash:
            self.finish_crashed(report.crash)
        else:
            with self._outcome_first():
                if report.traced:
                    self._tell(self.on_success, report.traced)
                elif report.stop in limits.REVOKED_AS and not self.attempt.is_finished:
                    self._tell(self._announce_stop, report.stop)
                state.task_ready(self)
                self.attempt.finish(report.outcomes)

    def finish_crashed(self, info: Any, tell: Callable[[], None] | None = None) -> None:
        """For a dead child, a hard time limit, or an error outside the task's own code."""
        attempt, error = self.attempt, exception_of(info)
        tell = tell or partial(self.on_failure, info)
        self._recover()
        with self._outcome_first():
            if attempt.is_finished:
                outcomes: Sequence[Outcome] = ()
            elif is_cold_shutdown() or isinstance(error, Terminated):
                if not attempt.is_job or isinstance(error, Terminated):
                    self._tell(tell)
                cause = Cause.INTERRUPTED if is_cold_shutdown() else Cause.CANCELLED
                outcomes = stopped(attempt, cause).outcomes
            elif attempt.is_job:
                outcomes = self._after_crash_of_job(error, info.traceback, tell)
            else:  # Celery's rules for the task decide, as it is told.
                self._tell(tell)
                outcomes = [decide(attempt, Cause.CRASHED, error, info.traceback)]
            state.task_ready(self)
            attempt.finish(outcomes)

    def _recover(self) -> None:
        """The process that ran the job will not report its start and its log."""
        attempt = self.attempt
        is_over = attempt.is_finished or is_cold_shutdown()
        if self.started and attempt.holder and not (attempt.began or is_over):
            attempt.began = self.started
            attempt.holder.recover_reports(attempt)

    def finish_timed_out(self, soft: bool, timeout: float) -> None:
        """Prefork reports a hard limit as a crash first. The gevent pool reports it only here."""
        if soft or self.attempt.is_finished:
            self._tell(self.on_timeout, soft, timeout)
        else:
            tell = None if self.attempt.is_job else partial(self.on_timeout, soft, timeout)
            self.finish_crashed(raised(TimeLimitExceeded(timeout)), tell)

    def _after_crash_of_job(
        self, error: BaseException, trace: str, tell: Callable[[], None]
    ) -> list[Outcome]:
        attempt = self.attempt
        outcomes = [outcome := decide(attempt, Cause.CRASHED, error, trace)]
        self._crash = outcome
        self._tell(tell)
        if outcome.reason == "failed":
            hooks.call_failed(attempt, outcome)
        bulk.decode_members(attempt)
        for member in attempt.members:
            cause = Cause.SKIPPED if member.stop else Cause.CRASHED
            outcomes.append(bulk.end_member(member, cause, error, ""))
        return outcomes

    def _outcome_first(self) -> AbstractContextManager[None]:
        """A broker's message is acknowledged only after its failure has been stored."""
        return _AT_ONCE if self.attempt.record else self._holding_answers()

    @contextmanager
    def _holding_answers(self) -> Iterator[None]:
        answers = self._answers = list[Callable[[], None]]()
        try:
            yield
        finally:
            self._answers = None
            for answer in answers:
                answer()

    def _tell(self, handler: Callable[..., Any], *args: Any) -> None:
        """Celery's handlers write to the result backend; its trouble must not cost the outcome."""
        token = current_attempt.set(self.attempt)
        try:
            handler(*args)
        except Exception:
            logger.exception("Reporting the end of %s[%s] failed", self.name, self.id)
        finally:
            current_attempt.reset(token)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        outcome, self._crash = self._crash, None
        if outcome and outcome.reason in ("retry", "failed"):
            self._announce_crash(outcome, exc_info)
            return
        super().on_failure(exc_info, *args, **kwargs)
        # The result backend notes on the attempt each failure that Celery records.
        is_death = isinstance(exception_of(exc_info), _DEATHS)
        self.attempt.is_recovered = is_death and self.attempt.error is None

    def _announce_crash(self, outcome: Outcome, info: Any) -> None:
        """Report a Job's crash as Celery's tracer reports an exception."""
        error, task, call = exception_of(info), self.task, (self.id, self.args, self.kwargs)
        if not isinstance(error, Exception):  # Whoever reads the result must not exit.
            error = WorkerLostError(f"Worker exited prematurely: {error!r}.")
        context = Context({**self.request_dict, **self.attempt.payload[2]})
        details = {"exception": repr(error), "traceback": info.traceback}
        if outcome.reason == "retry":
            reason = Retry(exc=error, when=outcome.delay)
            logger.error("Task %s[%s] retry: %s", self.name, self.id, reason)
            self.send_event("task-retried", **details)
            if self.store_errors:
                task.backend.mark_as_retry(self.id, error, info.traceback, request=context)
            task.on_retry(error, *call, info)
            signals.task_retry.send(sender=task, request=context, reason=reason, einfo=info)
            return
        logger.error("Task %s[%s] failed: %r", self.name, self.id, error, exc_info=info.exc_info)
        self.send_event("task-failed", **details)
        task.backend.mark_as_failure(
            self.id, error, request=context, store_result=self.store_errors
        )
        task.request_stack.push(context)
        try:
            task.on_failure(error, *call, info)
            signals.task_failure.send(
                sender=task,
                task_id=self.id,
                exception=error,
                args=self.args,
                kwargs=self.kwargs,
                traceback=info.traceback,
                einfo=info,
            )
        finally:
            task.request_stack.pop()

    def on_timeout(self, soft: bool, timeout: float) -> None:
        # For a Job, `on_failure` has told it all; Celery would record a second, final failure.
        if soft or not self.attempt.is_job:
            super().on_timeout(soft, timeout)

    # Revoked, expired, or stopped by a cold shutdown

    def _announce_stop(self, cause: Cause) -> None:
        logger.info("Discarding revoked task: %s[%s]", self.name, self.id)
        self._announce_revoked(limits.REVOKED_AS[cause], False, None, cause is Cause.EXPIRED)
        attempt = self.attempt
        if attempt.values and attempt.record and _has_later_namesake(attempt, attempt.record.key):
            # The result under this id belongs to the latest job that has it.
            attempt.values.pop(self.task.backend.get_key_for_task(attempt.id), None)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        self._stop_running(Cause.CANCELLED, partial(super().terminate, *args, **kwargs))

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self._stop_running(Cause.INTERRUPTED, partial(super().cancel, *args, **kwargs))

    def _stop_running(self, cause: Cause, stop: Callable[[], None]) -> None:
        if self.before_ending and not self.before_ending():
            return
        has_started = self.time_start  # Or Celery stops it later, once a child has accepted it.
        token = current_attempt.set(self.attempt)
        try:
            stop()
        except NotImplementedError:  # This pool cannot stop a job.
            has_started = False
            raise
        finally:
            current_attempt.reset(token)
            if has_started:
                self._recover()
                self.attempt.finish(stopped(self.attempt, cause).outcomes)

    # What monitors see

    def send_event(self, type: str, **fields: Any) -> None:
        if self.eventer and self.attempt.secret and fields:
            fields = redaction.redact_event(fields)
        super().send_event(type, **fields)

    def info(self, safe: bool = False) -> dict[str, Any]:
        return dict(super().info(safe or self.attempt.secret))


def _has_later_namesake(attempt: Attempt, key: int) -> bool:
    """Whether a later job has its id, and is stored or has just ended."""
    listing = Listing(attempt.runtime)
    if any(job.key > key for job in listing.storage.find([attempt.id])):
        return True
    return any(entry.key > key for entry in islice(listing.history(attempt.id), 1))


def _ignore(*args: Any) -> None:
    pass


class _PoolAdapter:
    """Stands in for Celery's pool, so that the pool runs the executor and not the bare tracer."""

    def __init__(self, request: Request, pool: Any) -> None:
        self._request, self._pool = request, pool

    def apply_async(self, trace: Any, args: tuple[Any, ...], **options: Any) -> Any:
        request = self._request
        options["callback"], options["error_callback"] = request.finish, request.finish_crashed
        options["timeout_callback"] = request.finish_timed_out
        fields = _Fields(request.request_dict)
        return self._pool.apply_async(execute_in_pool, args=(request.attempt, fields), **options)


class _Fields(dict[str, Any]):
    """The pool logs what it is given, and these hold the task's arguments."""

    def __repr__(self) -> str:
        return "{...}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
