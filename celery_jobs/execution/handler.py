"""What Celery's tracer calls as a Job's `run`: middleware, the handler, and its return value."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

from celery.exceptions import Ignore, Retry

from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.errors import WrongArguments
from celery_jobs.execution import loop
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.context import context
from celery_jobs.execution.verdicts import Abort, JobFailed, JobResult, Release
from celery_jobs.runtime import find_runtime


def wrap(task: Any, work: Callable[..., Any]) -> Callable[..., Any]:
    layers: list[Sequence[Any]] = []  # Read at the first run, when the app's settings are known.
    unpack = task.arguments.unpack

    def call(args: Any, kwargs: Any, request: Any) -> Any:
        result = work(*args, **kwargs)
        if result is None:
            return None
        return loop.resolve(result, (request.timelimit or (0, 0))[1] or task.soft_time_limit)

    @wraps(work)
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt, request = current_attempt.get(), task.request
        # Called as a function: by the user's code, or by Celery's map, starmap and chunks.
        if attempt is None or attempt.request is not None or request.called_directly:
            direct = Call(args, kwargs) if task.bulk else unpack(Call(args, kwargs))
            return call(direct.args, direct.kwargs, request)
        attempt.request, attempt.id = request, request.id
        if not layers:
            runtime = find_runtime(task.app)
            layers.append(
                [*(runtime.settings.middleware if runtime else ()), *task.middleware][::-1]
            )
        try:
            if task.bulk or attempt.packing or task.arguments.annotated:
                args, kwargs = _unpacked(task, attempt, args, kwargs)
        except WrongArguments as error:  # No retry can mend the arguments.
            raise Abort(str(error)) from None
        try:
            inner = partial(call, args, kwargs, request)
            for layer in layers[0]:
                inner = partial(layer, context(), inner)
            result = inner()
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
