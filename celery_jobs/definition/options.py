"""Checks a Job's options where it is defined, and maps them onto Celery's."""

from typing import Any

from celery_jobs import attempt_errors, parsing, timing
from celery_jobs.definition.class_form import is_decorated
from celery_jobs.definition.retries import FIXED_OPTIONS, RetryRule
from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.rules import Rules

#: Job's defaults for these must not hide those of `Own` in `class Base(Job, Own)`.
_AUTORETRY_OPTIONS = ("autoretry_for", "dont_autoretry_for", "retry_kwargs")


def check(cls: Any, job: type) -> None:
    """Each class body is checked alone, so that a subclass can override its parent's options."""
    rule = RetryRule()
    for owner in reversed(cls.__mro__):
        if owner not in job.__mro__:
            rule = rule.updated(owner.__name__, vars(owner))
    cls.retry_rule = rule
    _normalize(cls)


def settle(cls: Any, job: type) -> None:
    """Finish the options of one app's task. Its class holds only what `task_annotations` set."""
    annotated = {name: value for name, value in vars(cls).items() if name not in FIXED_OPTIONS}
    annotated.pop("timeout", None)  # It would conflict with the time limits that Celery binds.
    cls.retry_rule = cls.retry_rule.updated(cls.__name__, annotated)
    _normalize(cls)
    for name in _AUTORETRY_OPTIONS:
        owners = (one for one in cls.__bases__[0].__mro__ if one is not job)
        if name not in vars(cls) and (owner := next((o for o in owners if name in vars(o)), None)):
            setattr(cls, name, vars(owner)[name])
    cls.max_attempts = limit = cls.retry_rule.max_attempts
    cls.max_retries = None if limit is None else limit - 1
    cls.middleware = parsing.middleware(f"{cls.__name__}.middleware", cls.middleware)
    if cls.typed is None:
        cls.typed = not any(map(is_decorated, cls.__mro__))
    if cls.max_exceptions is not None:
        cls.max_exceptions = int(float(cls.max_exceptions))
    if cls.timeout is not None:
        # The soft limit raises inside the job. The hard one kills a job that carries on regardless.
        cls.soft_time_limit = soft = parsing.seconds("timeout", cls.timeout)
        cls.time_limit = soft + max(1.0, soft / 10)
    for name, value in FIXED_OPTIONS.items():
        setattr(cls, name, value)


def _normalize(cls: Any) -> None:
    owner = cls.__name__
    if vars(cls).get("priority") is not None:
        cls.priority = timing.job_priority(f"{owner}.priority", cls.priority)
    if cls.max_exceptions is not None:
        parsing.integer(f"{owner}.max_exceptions", cls.max_exceptions, 1, attempt_errors.MAX_ERRORS)
    if cls.timeout is not None:
        parsing.seconds(f"{owner}.timeout", cls.timeout, 0.001)
    if not isinstance(cls.after_commit, bool):
        raise ConfigurationError(f"{owner}.after_commit is {cls.after_commit!r}; use True or False")
    if not isinstance(cls.typed, bool | None):
        raise ConfigurationError(f"{owner}.typed is {cls.typed!r}; use True or False")
    # Dotted names are imported later: their module may be the one that is defining this Job.
    layers = cls.middleware
    listed = isinstance(layers, list | tuple)
    parsing.middleware(
        f"{owner}.middleware", [x for x in layers if not isinstance(x, str)] if listed else layers
    )
    cls.flow_rules = Rules.of(cls)
