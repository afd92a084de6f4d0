"""`Job`: a Celery task with a limit on attempts and a growing wait between them."""

import inspect
import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

from celery import Task
from celery.app.autoretry import add_autoretry_behaviour
from celery.exceptions import MaxRetriesExceededError, Reject, Retry, SoftTimeLimitExceeded

from celery_jobs import attempt_errors, interruption, parsing, timing
from celery_jobs.definition import class_form, options
from celery_jobs.definition.arguments.parameters import Arguments
from celery_jobs.definition.class_form import OnClass, SignatureOnClass
from celery_jobs.definition.retries import RetryRule
from celery_jobs.execution import eager, handler
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.awaiting import as_sync, on_own_thread
from celery_jobs.execution.context import JobContext, context
from celery_jobs.execution.middleware import Layer, layers_of
from celery_jobs.execution.request_stack import RequestStack
from celery_jobs.execution.verdicts import Abort
from celery_jobs.flow.concurrency import Concurrency
from celery_jobs.flow.debounce import Debounce
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.throttle import Throttle
from celery_jobs.flow.unique import Unique
from celery_jobs.publish import buffer
from celery_jobs.publish.job_sender import JobSender
from celery_jobs.queued_job import QueuedJob

logger = logging.getLogger(__name__)

Seconds = float | timedelta
Errors = Sequence[type[BaseException]]
Middleware = Callable[[JobContext, Callable[[], Any]], Any]


class Job(Task):  # type: ignore[misc]
    """Subclass it and write `handle`, or pass it as `base=` to a task decorator."""

    #: Runs in total, the first included. None for no limit.
    max_attempts: ClassVar[int | None] = 3
    #: The wait after attempt n is `retry_delay * n`. A list gives each wait; the last repeats.
    retry_delay: ClassVar[Seconds | Sequence[Seconds]] = 30
    #: Fail after this many unhandled exceptions, even with attempts left.
    max_exceptions: ClassVar[int | None] = None
    #: Seconds after which an attempt is stopped, and counts as failed.
    timeout: ClassVar[Seconds | None] = None
    #: Hold each dispatch back until the open Django or SQLAlchemy transaction commits.
    after_commit: ClassVar[bool] = False
    #: Check each call against the annotations. Default: True for a class, False under `base=Job`.
    typed: ClassVar[bool | None] = None
    middleware: ClassVar[Sequence[Middleware | str]] = ()

    unique: ClassVar[bool | Unique] = False
    debounce: ClassVar[Seconds | Debounce | None] = None
    throttle: ClassVar[Throttle | None] = None
    concurrency: ClassVar[int | Concurrency | None] = None
    #: The handler gets a mapping of job id to payload, of up to `bulk_size` (100) jobs.
    bulk: ClassVar[bool] = False
    bulk_size: ClassVar[int | None] = None
    minimum_count: ClassVar[int | None] = None
    update_interval: ClassVar[Seconds | None] = None
    max_wait: ClassVar[Seconds | None] = None

    autoretry_for: ClassVar[Errors] = (Exception,)
    dont_autoretry_for: ClassVar[Errors] = ()
    retry_kwargs: ClassVar[dict[str, Any]] = {}
    # task_default_priority is on the broker's scale, which on Redis runs the other way.
    priority: ClassVar[int | None] = None
    from_config = tuple(pair for pair in Task.from_config if pair[0] != "priority")

    #: The options above, checked.
    retry_rule: ClassVar[RetryRule] = RetryRule()
    flow_rules: ClassVar[Rules | None] = None
    is_internal: ClassVar[bool] = False

    def handle(self, *args: Any, **kwargs: Any) -> Any:
        """The work. It may be `async def`."""
        raise NotImplementedError(f"{type(self).__name__} has no handle() method")

    def backoff(self, attempt: int, exc: BaseException | None) -> Seconds:
        """How long to wait after attempt number `attempt`, counted from 1, ended with `exc`."""
        return self.retry_rule.wait(attempt, self)

    def failed(self, exc: BaseException, job: QueuedJob) -> Any:
        """Called as the job joins the failed jobs, whatever the cause."""

    @property
    def context(self) -> JobContext:
        return context()

    # Definition and registration

    s = SignatureOnClass()
    si = SignatureOnClass()
    signature = OnClass()
    delay = OnClass()
    delay_on_commit = OnClass()
    apply_async_on_commit = OnClass()
    chunks = OnClass()
    map = OnClass()
    starmap = OnClass()
    AsyncResult = OnClass()

    def __init_subclass__(cls, *, _for_app: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not _for_app:
            options.check(cls, Job)
            class_form.define(cls, Job)

    def __new__(cls) -> Any:
        return class_form.instantiate(cls)

    @classmethod
    def bind(cls, app: Any) -> Any:
        first = not vars(cls).get("__bound__")
        super().bind(app)
        cls.request_stack = RequestStack()
        if first and "_for_app" in vars(cls):
            options.settle(cls, Job)
        return app

    def _prepare(self) -> None:
        """Put Celery's autoretry around everything that runs as part of an attempt."""
        cls = type(self)
        self._orig_run: Callable[..., Any] = self.run  # Tells Celery that autoretry is in place.
        self.arguments = Arguments(self, self._orig_run)
        self.is_async = inspect.iscoroutinefunction(self._orig_run)
        self.has_failed_hook = cls.failed is not Job.failed
        self.retried = (*self.autoretry_for, *[SoftTimeLimitExceeded] * bool(self.timeout))
        self.never_retried = (Reject, Abort, *self.throws, *self.dont_autoretry_for)
        self.run: Callable[..., Any] = self._retrying(handler.wrap(self, self._orig_run))
        for name in ("before_start", "on_success", "on_retry", "on_failure", "after_return"):
            if inspect.iscoroutinefunction(hook := getattr(cls, name)):
                setattr(cls, name, as_sync(hook))
        for name in ("before_start", "__call__"):
            if not getattr(cls, name).__module__.startswith("celery.app."):
                setattr(cls, name, self._retrying(getattr(cls, name)))
        self._sender = JobSender(self, super())

    def _retrying(self, function: Callable[..., Any]) -> Any:
        holder = SimpleNamespace(run=function, retry=self._retry_unhandled)
        add_autoretry_behaviour(
            holder, autoretry_for=self.retried, dont_autoretry_for=self.never_retried
        )
        return holder.run

    @cached_property
    def middleware_layers(self) -> list[Layer]:
        """Its middleware, read at the first run, when the app's settings are known."""
        return layers_of(self)

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        on_own_thread(partial(super().update_state, *args, **kwargs))

    # Sending

    @OnClass
    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: Any = None, *rest: Any, **options: Any
    ) -> Any:
        return self._sender.send(args, kwargs, task_id, rest, options)

    @OnClass
    def apply(self, *args: Any, **options: Any) -> Any:
        return eager.apply(self, super().apply, args, options)

    # Retrying

    def wait_after(self, attempt: int, exc: BaseException | None) -> float:
        try:
            return parsing.seconds("Its result", self.backoff(attempt, exc))
        except Exception as error:
            interruption.reraise(error)
            logger.exception("%s.backoff() failed, so retry_delay applies", self.name)
            return self.retry_rule.wait(attempt, self)

    def has_raised_enough(self, errors: str, attempts: int) -> bool:
        """Whether one more unhandled exception, after this history, reaches `max_exceptions`."""
        limit = self.max_exceptions or self.retry_rule.max_crashes
        return limit is not None and attempt_errors.count_unhandled(errors, attempts) + 1 >= limit

    def _retry_unhandled(self, exc: BaseException) -> Any:
        attempt, request = current_attempt.get(), self.request
        if attempt and not request.called_directly and exc is not attempt.given_up:
            attempt.unhandled = not attempt.reported
            if attempt.is_bulk:  # Each job of the call has attempts of its own.
                raise exc
            if attempt.unhandled and self.has_raised_enough(attempt.past_errors, request.retries):
                attempt.given_up = exc
        in_the_rule = ("max_retries", "countdown")
        return self.retry(
            exc=exc, **{k: v for k, v in self.retry_kwargs.items() if k not in in_the_rule}
        )

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: Any = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
        """Ask for another attempt. It is stored with this one's outcome, not published."""
        request, attempt = self.request, current_attempt.get()
        if request.called_directly or attempt is None:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        if eta:
            countdown = timing.seconds_until(eta, self.app)
        elif countdown is not None:
            countdown = parsing.seconds("countdown", max(0.0, float(countdown)))
        is_changed = args is not None or kwargs is not None or bool(options)
        if attempt.is_bulk:
            if is_changed:
                raise ValueError(f"{self.name} is a bulk Job, whose retry cannot change the call")
            # Each job of the call has attempts of its own, and so is judged by itself.
            attempt.retry_in, attempt.max_retries = countdown, max_retries
            return _raise_retry(attempt, Retry(exc=exc, when=eta or countdown), exc, throw)
        number = request.retries + 1
        limit = self.max_retries if max_retries is None else max_retries
        if (limit is not None and number > limit) or (exc is not None and exc is attempt.given_up):
            _give_up(self, attempt, exc, number)
        wait = self.wait_after(number, exc) if countdown is None else countdown
        retry = Retry(exc=exc, when=eta or wait)
        if attempt.record and not options.keys() & {"queue", "exchange", "routing_key"}:
            options["queue"] = attempt.record.queue  # Only a broker may know its message's route.
        change = partial(super().retry, args, kwargs, exc, False, None, wait, number, **options)
        if request.is_eager:
            attempt.id, retry = request.id, change()
        elif is_changed:
            buffer.capture(attempt, change)
        attempt.retry_in = wait
        return _raise_retry(attempt, retry, exc, throw)

    def replace(self, sig: Any) -> Any:
        """The replacement is stored with this job's outcome, as a chain's next step is."""
        if attempt := current_attempt.get():
            attempt.is_ending = True
        try:
            return super().replace(sig)
        finally:
            if attempt:
                attempt.is_ending = False

    @property
    def override_max_retries(self) -> NoReturn:
        """Celery keeps `retry(max_retries=…)` here, where it would leak into other jobs."""
        raise AttributeError("override_max_retries")

    @override_max_retries.setter
    def override_max_retries(self, value: Any) -> None:
        pass


def _raise_retry(attempt: Attempt, retry: Any, exc: BaseException | None, throw: bool) -> Any:
    attempt.error = retry if exc is None else exc
    if throw:
        raise retry
    return retry


def _give_up(task: Job, attempt: Attempt, exc: BaseException | None, number: int) -> NoReturn:
    if exc is None:
        exc = MaxRetriesExceededError(
            f"{task.name} asked for a retry after attempt {number}, its last"
        )
    attempt.retry_in, attempt.given_up = None, exc
    raise exc
