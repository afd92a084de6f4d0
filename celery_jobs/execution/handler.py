"""What Celery's tracer calls as a Job's `run`: middleware, the handler, and its return value."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, cast

from celery.exceptions import Ignore, Reject, Retry

from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.errors import WrongArguments
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.awaiting import resolve
from celery_jobs.execution.middleware import call_through
from celery_jobs.execution.time_limits import call_with_alarm, limits_of
from celery_jobs.execution.verdicts import Abort, JobFailed, JobResult, Release

#: How long the alarm waits for the pool's own signal, which also tells Celery's hooks and log.
POOL_SECONDS = 0.2


def wrap(task: Any, work: Callable[..., Any]) -> Callable[..., Any]:
    unpack = task.arguments.unpack

    @wraps(work)
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt, request = current_attempt.get(), task.request
        # Called as a function: by the user's code, or by Celery's map, starmap and chunks.
        if attempt is None or attempt.request is not None or request.called_directly:
            direct = Call(args, kwargs) if task.bulk else unpack(Call(args, kwargs))
            return resolve(work(*direct.args, **direct.kwargs), limits_of(task, request)[0])
        attempt.request, attempt.id = request, request.id
        try:
            if task.bulk or attempt.packing or task.arguments.annotated:
                args, kwargs = _unpacked(task, attempt, args, kwargs)
        except WrongArguments as error:  # No retry can mend the arguments.
            raise Abort(str(error)) from None
        try:
            result = _call(attempt, partial(work, *args, **kwargs))
        except Release as release:
            attempt.error = None
            attempt.retry_in, attempt.released = release.delay, True
            if attempt.eager:  # There is no queue to wait in.
                raise Ignore from release
            raise Retry(f"Released for {release.delay:g} s", when=release.delay) from None
        if task.bulk:
            result = _bulk_result(attempt, args[0], result)
        if type(result) is JobResult:
            _obey(task, attempt, result)
            result = None
        attempt.result = result
        return result

    return run


def _call(attempt: Attempt, handler: Callable[[], Any]) -> Any:
    task = attempt.task
    soft, hard = limits_of(task, attempt.request)
    try:
        if not (soft or hard) or attempt.alarms == "none":
            return call_through(task.middleware_layers, handler, task.is_async, soft)
        call = partial(call_through, task.middleware_layers, handler, task.is_async, soft)
        soft = None if task.is_async else soft  # The event loop cancels it.
        if attempt.alarms == "both":
            return call_with_alarm(call, attempt, soft, hard)
        return call_with_alarm(call, attempt, soft and soft + POOL_SECONDS, None)
    except ExceptionGroup as group:
        if verdict := _verdict_in(group):
            raise verdict from verdict.__cause__
        raise


def _verdict_in(group: ExceptionGroup[Exception]) -> Exception | None:
    """What a `TaskGroup` has wrapped. Beside a real error, only `Abort` still holds."""
    verdicts, errors = group.split((Release, Retry, Ignore, Reject))
    found: Any = group.subgroup(Abort) or (None if errors else verdicts)
    while isinstance(found, ExceptionGroup):
        found = found.exceptions[0]
    return cast(Exception | None, found)


def _obey(task: Any, attempt: Attempt, result: JobResult) -> None:
    if result is JobResult.EXPIRED:
        attempt.expired, attempt.retry_in = True, None
        if not (attempt.eager or task.bulk):
            store = not attempt.request.ignore_result
            task.backend.mark_as_revoked(attempt.id, "expired", attempt.request, store)
        raise Ignore
    if result is not JobResult.SUCCESS:
        attempt.reported = True
        if result is JobResult.ABORT:
            raise Abort("The job returned JobResult.ABORT")
        error = JobFailed("The job returned JobResult.FAILED")
        raise error if task.bulk else task.retry(exc=error)


def _unpacked(task: Any, attempt: Attempt, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if task.bulk and not attempt.eager:  # A worker passes the mapping, already unpacked.
        return args, {}
    came, request = Call(args, kwargs, attempt.packing), attempt.request
    args, kwargs, _ = call = task.arguments.unpack(came)
    if call is not came:
        # Whatever sends the request again, as a retry may, has to start from the real values.
        attempt.packed = sent = Call(request.args, request.kwargs, attempt.packing)
        added = len(args) > len(sent.args) or len(kwargs) > len(sent.kwargs)  # By `__call__`.
        request.args, request.kwargs, _ = task.arguments.restore(sent) if added else call
    return ([{attempt.id: args[0]}], {}) if task.bulk else (args, kwargs)


def _bulk_result(attempt: Attempt, payloads: dict[str, Any], result: Any) -> JobResult | None:
    if result is False or (isinstance(result, JobResult) and result is not JobResult.SUCCESS):
        return result or JobResult.FAILED
    if result is None or result is True or result is JobResult.SUCCESS:
        attempt.succeeded = set(payloads)
        return None
    verdicts = isinstance(result, dict) and result is not payloads and False in result.values()
    if verdicts or isinstance(result, str) or not isinstance(result, Iterable):
        raise TypeError("A bulk handler returns the ids that succeeded, None for all, or False")
    succeeded = set(result)
    if strangers := succeeded - payloads.keys():
        raise ValueError(f"The handler returned {len(strangers)} id(s) that it was not given")
    attempt.succeeded = succeeded
    return JobResult.FAILED if attempt.eager and not succeeded else None
