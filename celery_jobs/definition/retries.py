"""A Job's retry options, with Celery's spellings of them, as one rule."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from celery.utils.time import get_exponential_backoff_interval

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError

_COUNTS = ("max_attempts", "max_retries", "retry_kwargs['max_retries']")
_WAITS = (
    "retry_delay",
    "backoff",
    "retry_backoff",
    "default_retry_delay",
    "retry_kwargs['countdown']",
)
#: The options whose misspelling would silently leave a job less protected than its author thinks.
JOB_OPTIONS = {
    "max_attempts",
    "retry_delay",
    "max_exceptions",
    "after_commit",
    "throttle",
    "concurrency",
    "minimum_count",
    "update_interval",
    "middleware",
}
#: Celery options under which a job could be lost, or run again without being counted.
FIXED_OPTIONS = {
    "acks_late": True,
    "acks_on_failure_or_timeout": True,
    "acks_on_failure": True,
    "acks_on_timeout": True,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
}


@dataclass(frozen=True)
class RetryRule:
    #: None for no limit.
    max_attempts: int | None = 3
    #: A number grows with each attempt; a tuple lists the waits.
    delay: float | tuple[float, ...] = 30.0
    exponential: bool = False
    #: The limit that the option `max_attempts` gave, before any `max_retries` took its place.
    stated_attempts: int | None = 3
    #: Whether the Job has an `autoretry_for` of its own.
    autoretries: bool = False

    def updated(self, owner: str, options: Mapping[str, Any]) -> RetryRule:
        """This rule under the options of one class body, decorator call or annotation."""
        given = dict(options)
        given |= {f"retry_kwargs[{k!r}]": v for k, v in (given.get("retry_kwargs") or {}).items()}
        if not given.get("retry_backoff"):
            given.pop("retry_backoff", None)
        _check(owner, given)
        rule = self
        counts = {n: _attempts(f"{owner}.{n}", n, given[n]) for n in _COUNTS if n in given}
        if len(set(counts.values())) > 1:
            raise _contradiction(owner, {name: given[name] for name in counts})
        if counts:
            stated = counts.get("max_attempts", rule.stated_attempts)
            rule = replace(rule, max_attempts=next(iter(counts.values())), stated_attempts=stated)
        if "autoretry_for" in given:
            rule = replace(rule, autoretries=True)
        waits = [name for name in _WAITS if name in given]
        # A curve of one's own may well be built on retry_delay.
        if len(waits) > 1 and waits != ["retry_delay", "backoff"]:
            raise _contradiction(owner, {name: given[name] for name in waits})
        if waits and waits[0] != "backoff":
            name = waits[0]
            delay = _delay(f"{owner}.{name}", name, given[name])
            rule = replace(rule, delay=delay, exponential=name == "retry_backoff")
        return rule

    @property
    def max_crashes(self) -> int | None:
        """The limit on unhandled exceptions and crashes, where `max_retries` allows more runs: on
        a plain task, it counts only the retries that the code asks for."""
        same = self.autoretries or self.max_attempts == self.stated_attempts
        return None if same else self.stated_attempts

    def allows_after(self, attempt: int) -> bool:
        return self.max_attempts is None or attempt < self.max_attempts

    def wait(self, attempt: int, task: Any) -> float:
        if isinstance(self.delay, tuple):
            return self.delay[min(attempt, len(self.delay)) - 1]
        if self.exponential:
            return float(
                get_exponential_backoff_interval(
                    factor=int(max(1.0, self.delay)),
                    retries=min(attempt - 1, 64),
                    maximum=int(getattr(task, "retry_backoff_max", 600)),
                    full_jitter=getattr(task, "retry_jitter", True),
                )
            )
        return self.delay * attempt


def is_job(task: Any) -> bool:
    """Whether the task is a `Job`, for the modules that cannot import that class."""
    return hasattr(task, "retry_rule")


def _attempts(what: str, name: str, value: Any) -> int | None:
    if value is None:
        return None
    if name == "max_attempts":
        return parsing.integer(what, value, 1)
    return parsing.integer(what, value, 0) + 1


def _delay(what: str, name: str, value: Any) -> float | tuple[float, ...]:
    if name == "retry_backoff":
        return 1.0 if value is True else parsing.seconds(what, value)
    if name != "retry_delay":
        return (parsing.seconds(what, value),)
    if isinstance(value, list | tuple) and value:
        return tuple(parsing.seconds(f"An item of {what}", item) for item in value)
    return parsing.seconds(what, value)


def _check(owner: str, given: Mapping[str, Any]) -> None:
    for name in given.keys() - JOB_OPTIONS:
        meant = not inspect.isroutine(given[name]) and parsing.closest(name, JOB_OPTIONS, 0.9)
        if meant and not name.startswith("_"):
            raise ConfigurationError(f"{owner}.{name} is not an option; did you mean {meant}?")
    if given.get("timeout") is not None and (
        limits := given.keys() & {"time_limit", "soft_time_limit"}
    ):
        raise _contradiction(owner, {name: given[name] for name in ("timeout", *limits)})
    for name in ("acks_late", "acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout"):
        if given.get(name) is False:
            raise ConfigurationError(
                f"{owner} sets {name}=False, but a Job is acknowledged exactly when its outcome is "
                "stored; remove the option (max_attempts = 1 keeps a job from starting twice)"
            )
    for name in ("autoretry_for", "dont_autoretry_for", "throws"):
        kinds = given.get(name) or ()
        if not isinstance(kinds, list | tuple | set) or not all(
            inspect.isclass(kind) and issubclass(kind, BaseException) for kind in kinds
        ):
            raise ConfigurationError(
                f"{owner}.{name} is {kinds!r}; use a tuple of exception classes, as in (KeyError,)"
            )
        if name != "autoretry_for" and (both := set(kinds) & set(given.get("autoretry_for") or ())):
            raise _contradiction(owner, {"autoretry_for": both, name: both})


def _contradiction(owner: str, options: Mapping[str, Any]) -> ConfigurationError:
    listed = " and ".join(n if callable(v) else f"{n}={v!r}" for n, v in options.items())
    return ConfigurationError(f"{owner} sets {listed}, which contradict each other; keep one")
