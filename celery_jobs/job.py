"""`Job`: a Celery task with a limit on attempts and a growing wait between them."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

from celery import Task
from celery.app.autoretry import add_autoretry_behaviour
from celery.app.trace import task_has_custom
from celery.exceptions import MaxRetriesExceededError, Reject, Retry

from celery_jobs import class_form, parsing
from celery_jobs.class_form import OnClass, SignatureOnClass
from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.attempt import Attempt, current_attempt
from celery_jobs.lifecycle.retries import FIXED_OPTIONS, RetryRule
from celery_jobs.publish import outbox, timing
from celery_jobs.runtime import runtime_of

logger = logging.getLogger(__name__)

Seconds = float | timedelta


class Job(Task):  # type: ignore[misc]
    """Subclass it and write `handle`, or pass it as `base=` to a task decorator."""

    #: Runs in total, the first included. None for no limit.
    max_attempts: ClassVar[int | None] = 3
    #: The wait after attempt n is `retry_delay * n`. A list gives each wait; the last repeats.
    retry_delay: ClassVar[Seconds | Sequence[Seconds]] = 30

    autoretry_for: ClassVar[Sequence[type[BaseException]]] = (Exception,)
    dont_autoretry_for: ClassVar[Sequence[type[BaseException]]] = ()
    retry_kwargs: ClassVar[dict[str, Any]] = {}
    # task_default_priority is on the broker's scale, which on Redis runs the other way.
    priority: ClassVar[int | None] = None
    from_config = tuple(pair for pair in Task.from_config if pair[0] != "priority")

    retry_rule: ClassVar[RetryRule] = RetryRule()

    def handle(self, *args: Any, **kwargs: Any) -> Any:
        """The work."""
        raise NotImplementedError(f"{type(self).__name__} has no handle() method")

    def backoff(self, attempt: int, exc: BaseException | None) -> Seconds:
        """How long to wait after attempt number `attempt`, counted from 1, ended with `exc`."""
        return self.retry_rule.wait(attempt, self)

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
            rule = RetryRule()
            for owner in reversed(cls.__mro__):
                if owner not in Job.__mro__:
                    rule = rule.updated(owner.__name__, vars(owner))
            cls.retry_rule = rule
            if cls.priority is not None:
                cls.priority = timing.job_priority(f"{cls.__name__}.priority", cls.priority)
            class_form.define(cls, Job)

    def __new__(cls) -> Any:
        return class_form.instantiate(cls)

    @classmethod
    def bind(cls, app: Any) -> Any:
        first = not vars(cls).get("__bound__")
        super().bind(app)
        if first and "_for_app" in vars(cls):
            # This class holds nothing of the user's but what task_annotations has just set.
            annotated = {k: v for k, v in vars(cls).items() if k not in FIXED_OPTIONS}
            cls.retry_rule = cls.retry_rule.updated(cls.__name__, annotated)
            cls.max_attempts = limit = cls.retry_rule.max_attempts
            cls.max_retries = None if limit is None else limit - 1
            for name, value in FIXED_OPTIONS.items():
                setattr(cls, name, value)
        return app

    def _prepare(self) -> None:
        """Put Celery's autoretry around everything that runs as part of an attempt."""
        work = self.run

        @wraps(work)
        def run(*args: Any, **kwargs: Any) -> Any:
            result = work(*args, **kwargs)
            if (attempt := current_attempt.get()) and attempt.id == self.request.id:
                attempt.returned = True
            return result

        self.run: Callable[..., Any] = self._retrying(run)
        self._orig_run = work  # Tells Celery that autoretry is in place.
        cls = type(self)
        for name in ("before_start", "__call__"):
            if task_has_custom(self, name):
                setattr(cls, name, self._retrying(getattr(cls, name)))

    def _retrying(self, function: Callable[..., Any]) -> Any:
        passed_on = {k: v for k, v in self.retry_kwargs.items() if k not in _IN_THE_RULE}
        holder = SimpleNamespace(run=function, retry=partial(self.retry, **passed_on))
        add_autoretry_behaviour(
            holder, autoretry_for=self.autoretry_for, dont_autoretry_for=self.never_retried
        )
        return holder.run

    # Sending

    @OnClass
    def apply_async(self, *args: Any, **options: Any) -> Any:
        if not self.app.conf.task_always_eager:
            runtime_of(self.app)
        return super().apply_async(*args, **options)

    @OnClass
    def apply(self, *args: Any, **options: Any) -> Any:
        outer = current_attempt.get()
        attempt = Attempt(options.get("task_id") or "", eager=True)
        if outer:
            attempt.secret = outer.secret
            if outer.eager and outer.id == attempt.id and outer.error:  # An eager retry.
                attempt.history = history.extend(
                    outer.history, history.entry(outer.error, "", None)
                )
        token = current_attempt.set(attempt)
        try:
            return super().apply(*args, **options)
        except Retry as retry:  # Under task_eager_propagates, Celery stops at the first retry.
            if retry.sig is None or retry.sig.id != attempt.id:
                raise
            return retry.sig.apply(throw=True)
        finally:
            current_attempt.reset(token)

    # Retrying

    @property
    def never_retried(self) -> tuple[type[BaseException], ...]:
        return (Reject, *self.throws, *self.dont_autoretry_for)

    def wait_after(self, attempt: int, exc: BaseException | None) -> float:
        try:
            return parsing.seconds("Its result", self.backoff(attempt, exc))
        except Exception:
            logger.exception("%s.backoff() failed, so retry_delay applies", self.name)
            return self.retry_rule.wait(attempt, self)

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
        number = request.retries + 1
        limit = self.max_retries if max_retries is None else max_retries
        if (limit is not None and number > limit) or (exc and exc is attempt.given_up):
            self._give_up(attempt, exc, number)
        if eta:
            wait = timing.seconds_until(eta, self.app)
        elif countdown is not None:
            wait = max(0.0, float(countdown))
        else:
            wait = self.wait_after(number, exc)
        retry = Retry(exc=exc, when=eta or wait)
        change = partial(super().retry, args, kwargs, exc, False, None, wait, number, **options)
        if request.is_eager:
            attempt.id, retry = request.id, change()
        elif args is not None or kwargs is not None or options:
            with outbox.capture(attempt):
                change()
        attempt.retry_in, attempt.error = wait, exc or retry
        if throw:
            raise retry
        return retry

    def _give_up(self, attempt: Attempt, exc: BaseException | None, number: int) -> NoReturn:
        attempt.retry_in = None
        attempt.given_up = exc or MaxRetriesExceededError(
            f"{self.name}[{attempt.id}] asked for a retry after its last attempt ({number})"
        )
        raise attempt.given_up

    @property
    def override_max_retries(self) -> NoReturn:
        """Celery keeps `retry(max_retries=…)` here, where it would leak into other jobs."""
        raise AttributeError("override_max_retries")

    @override_max_retries.setter
    def override_max_retries(self, value: Any) -> None:
        pass


_IN_THE_RULE = ("max_retries", "countdown")
