"""What runs in the pool: Celery's tracer, with the attempt around it."""

import logging
import pickle
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, Retry, WorkerLostError
from celery.utils.serialization import UnpickleableExceptionWrapper

from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.attempt import Attempt, current_attempt, outlast_outage
from celery_jobs.lifecycle.finish import COMPLETED, SKIPPED, Ending
from celery_jobs.runtime import Runtime, current_runtime
from celery_jobs.storage import Claim


class Order:
    """One attempt for a pool to run. Its repr is blank because the pool logs it."""

    def __init__(
        self,
        runtime: Runtime | None,
        trace: Any,
        arguments: tuple[Any, ...],
        secret: bool,
        history: str,
        claim: Claim | None,
        interrupted: bool,
    ) -> None:
        self.runtime, self.trace, self.arguments = runtime, trace, arguments
        self.secret, self.history = secret, history
        self.claim, self.interrupted = claim, interrupted

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.trace, self.arguments, self.secret, self.history, self.claim, self.interrupted
        return Order, (None, *fields)

    def __repr__(self) -> str:
        return f"<{self.arguments[0]}[{self.arguments[1]}]>"


def execute(order: Order) -> tuple[Any, Ending | None]:
    """Return what the tracer returned, and the ending: None for success, which is most jobs.

    If the tracer did not return, the first is an `ExceptionInfo` for the main process to judge.
    """
    runtime = order.runtime or current_runtime()
    attempt = Attempt(order.arguments[1], order.secret, order.history)
    token = current_attempt.set(attempt)
    try:
        if order.interrupted:
            raise WorkerLostError("Its worker died or was stopped while running it")
        if order.claim and not _record_start(runtime, order.claim):
            return None, SKIPPED
        failed, value, seconds = order.trace(*order.arguments, app=runtime.app)
    except Exception:
        return _portable(ExceptionInfo(), order), None
    finally:
        current_attempt.reset(token)
    if not failed:
        traced = 0, HIDDEN if order.secret else value, seconds
        return traced, None if attempt.retry_in is None else _ending(runtime, attempt, None)
    ending = _ending(runtime, attempt, value)
    return (failed, _portable(value, order), seconds), ending


def _record_start(runtime: Runtime, claim: Claim) -> bool:
    storage, lease = runtime.storage, runtime.settings.lease
    return not outlast_outage(lambda: storage.renew([claim], lease, started=True))


def _ending(runtime: Runtime, attempt: Attempt, info: Any) -> Ending:
    exc = info and exception_of(info)
    if isinstance(exc, Reject):
        attempt.error, attempt.retry_in = exc, None
    elif attempt.retry_in is None and isinstance(exc, Ignore):
        return COMPLETED
    error = attempt.error or exc
    keyring = runtime.settings.keyring if attempt.secret else None
    trace = info.traceback if info and not error.__traceback__ else None
    line = history.entry(error, str(attempt.id), keyring, trace)
    if attempt.retry_in is not None:
        return Ending("retry", line, attempt.retry_in, attempt.replacement)
    return Ending("failed", line)


def exception_of(info: Any) -> Any:
    exc = info.exception
    return exc.exc if isinstance(exc, ExceptionWithTraceback) else exc


def _portable(info: Any, order: Order) -> Any:
    """An exception that cannot be rebuilt in the main process would break the pool's pipe."""
    if order.runtime is None:
        exc = exception_of(info)
        try:
            pickle.loads(pickle.dumps(info))
        except Exception:
            kind = type(exc)
            info.exception = UnpickleableExceptionWrapper(kind.__module__, kind.__name__, ())
            if isinstance(exc, Retry):
                info.exception = Retry(when=exc.when)
            elif isinstance(exc, Reject):
                info.exception = Reject(requeue=exc.requeue)
            info.type = type(info.exception)
    return info


class _HideResults(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        attempt = current_attempt.get()
        # The same dict is the record's `data` extra.
        fields = record.args
        if attempt and attempt.secret and isinstance(fields, dict) and "return_value" in fields:
            fields["return_value"] = HIDDEN
        return True


logging.getLogger("celery.app.trace").addFilter(_HideResults())
