"""What Celery's tracer calls as a Job's `run`: middleware, the handler, and its return value."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

from celery.exceptions import Ignore, Retry

from celery_jobs.errors import WrongArguments
from celery_jobs.lifecycle import loop
from celery_jobs.lifecycle.attempt import Attempt, current_attempt
from celery_jobs.lifecycle.context import context
from celery_jobs.lifecycle.outcomes import Abort, JobFailed, JobResult, Release
from celery_jobs.runtime import find_runtime


def wrap(task: Any, work: Callable[..., Any]) -> Callable[..., Any]:
    layers: list[Sequence[Any]] = []  # Read at the first run, when the app's settings are known.
    load = task.arguments.load

    def call(args: Any, kwargs: Any, request: Any) -> Any:
        result = work(*args, **kwargs)
        if result is None:
            return None
        return loop.resolve(result, (request.timelimit or (0, 0))[1] or task.soft_time_limit)

    @wraps(work)
    def run(*args: Any, **kwargs: Any) -> Any:
        attempt, request = current_attempt.get(), task.request
        # Called as a function: by the user's code, or by Celery's map, starmap and chunks.
        if attempt is None or attempt.task is not None or request.called_directly:
            args, kwargs = (args, kwargs) if task.bulk else load(args, kwargs)
            return call(args, kwargs, request)
        attempt.task, attempt.request, attempt.id = task, request, request.id
        if not layers:
            runtime = find_runtime(task.app)
            layers.append(
                [*(runtime.settings.middleware if runtime else ()), *task.middleware][::-1]
            )
        try:
            args, kwargs = _bulk_call(task, attempt, args) if task.bulk else load(args, kwargs)
        except WrongArguments as error:  # No retry can mend the arguments.
            raise Abort(str(error)) from None
        try:
            inner = partial(call, args, kwargs, request)
            for layer in layers[0]:
                inner = partial(layer, context(), inner)
            result = inner()
        except Release as release:
            attempt.retry_in, attempt.released = release.delay, True
            if attempt.eager:  # There is no queue to wait in.
                raise Ignore from release
            raise Retry(f"Released for {release.delay:g} s", when=release.delay) from None
        if task.bulk:
            result = _bulk_result(attempt, args[0], result)
        if type(result) is JobResult:
            _obey(task, attempt, result)
            result = None
        attempt.returned = True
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


def _bulk_call(task: Any, attempt: Attempt, args: Any) -> tuple[Any, Any]:
    """A worker passes the mapping, already typed. In eager mode each job is a call of its own."""
    return ([{attempt.id: task.arguments.load_payload(args[0])}] if attempt.eager else args), {}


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
