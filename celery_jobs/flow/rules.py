"""The flow rules of one Job, from its options."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from celery_jobs import parsing
from celery_jobs.definition.arguments.annotations import signature_of
from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.concurrency import Concurrency
from celery_jobs.flow.debounce import Debounce
from celery_jobs.flow.gate import Gate
from celery_jobs.flow.names import Scope, state_key
from celery_jobs.flow.rule import Rule
from celery_jobs.flow.throttle import Throttle
from celery_jobs.flow.unique import Unique
from celery_jobs.storage import NewJob

MAX_BULK_SIZE = 10_000

#: By option: its rule, and how to make one from a shorthand. New jobs join the first wait queue.
OPTIONS: dict[str, tuple[type[Rule], Callable[[Any], Rule] | None]] = {
    "concurrency": (Concurrency, Concurrency),
    "throttle": (Throttle, None),
    "unique": (Unique, None),
    "debounce": (Debounce, Debounce),
}


@dataclass(frozen=True)
class Rules:
    rules: tuple[Rule, ...]
    #: How many jobs one call of the handler takes. None unless it is a bulk Job.
    bulk_size: int | None
    gate: Gate | None

    @classmethod
    def of(cls, job: Any) -> Rules | None:
        """The rules of a Job class. None if it has none, so that such Jobs pay nothing."""
        owner = job.__name__
        rules = [
            _rule(owner, option, value)
            for option in OPTIONS
            if (value := getattr(job, option)) is not None and value is not False
        ]
        if job.unique and job.debounce:
            raise ConfigurationError(
                f"{owner} sets unique, which keeps the first dispatch, and debounce, which keeps "
                "the last; keep one"
            )
        size = _bulk_size(job, rules)
        gates = job.minimum_count, job.update_interval, job.max_wait
        gate = Gate(owner, *gates) if size or gates != (None, None, None) else None
        return cls((*filter(None, [gate]), *rules), size, gate) if gate or rules else None

    @cached_property
    def takes_locks(self) -> bool:
        return any(rule.takes_lock for rule in self.rules)

    @cached_property
    def has_wait_queue(self) -> bool:
        return any(rule.has_wait_queue for rule in self.rules)

    @property
    def features(self) -> str:
        names = [
            "bulk" if rule is self.gate and self.bulk_size else rule.kind for rule in self.rules
        ]
        return " and ".join(names)

    def keys(self, task: Any, call: Call, salt: bytes, scope: Scope) -> dict[str, str]:
        """The key of each rule's state for this call, by the rule's kind.

        Key functions get the arguments as the handler would, however they were passed.
        """
        args: Any = call.args
        kwargs: Any = call.kwargs
        named: dict[str, Any] = {}
        if any(rule.key or isinstance(rule, Unique | Debounce) for rule in self.rules):
            args, kwargs, _ = task.arguments.unpack(call)
            if self.bulk_size:
                named = {"payload": args[0]}
            else:
                bound: inspect.BoundArguments = task.arguments.signature.bind(*args, **kwargs)
                bound.apply_defaults()
                args, kwargs, named = bound.args, bound.kwargs, dict(bound.arguments)
        return {
            rule.kind: state_key(
                rule.kind,
                rule.name or task.name,
                _key(task, rule, args, kwargs, named),
                salt,
                scope if self._is_per_scope(rule) else (),
            )
            for rule in self.rules
        }

    def _is_per_scope(self, rule: Rule) -> bool:
        """Rules under which jobs stand in for each other, or run as one. Limits are fleet-wide."""
        return isinstance(rule, Unique | Debounce) or bool(self.bulk_size and rule is self.gate)

    def apply(self, job: NewJob, keys: dict[str, str], standalone: bool) -> NewJob:
        """Give a new job its locks and its wait queue.

        A job that is not `standalone` gets no locks: its canvas waits for its id, so it must run.
        """
        locks = {}
        for rule in self.rules:
            if standalone and (lock := rule.lock(keys[rule.kind])):
                locks[rule.kind], job = lock, rule.prepare(job)
        wait_queue = next((keys[rule.kind] for rule in self.rules if rule.has_wait_queue), None)
        state = "blocked" if wait_queue and job.state == "ready" else job.state
        return job._replace(state=state, line=wait_queue, ties=json.dumps(locks) if locks else "")


def _key(task: Any, rule: Rule, args: Sequence[Any], kwargs: Any, named: dict[str, Any]) -> Any:
    try:
        return rule.key_of(args, kwargs, named)
    except TypeError as error:
        try:
            signature_of(rule.key or dict).bind(*args, **kwargs)
        except TypeError:
            raise ConfigurationError(
                f"The {rule.kind} key of {task.name} must take the handler's arguments, without "
                f"self: {error}"
            ) from None
        except ValueError:  # A built-in, whose parameters are not known.
            pass
        raise


def _rule(owner: str, option: str, value: Any) -> Rule:
    kind, shorthand = OPTIONS[option]
    if isinstance(value, kind):
        return value
    if value is True and kind is Unique:
        return Unique()
    if shorthand and not isinstance(value, bool | Rule):
        return shorthand(value)
    raise ConfigurationError(f"{owner}.{option} is {value!r}; use {kind.__name__}(…)")


def _bulk_size(job: Any, rules: list[Rule]) -> int | None:
    owner = job.__name__
    if not isinstance(job.bulk, bool):
        raise ConfigurationError(f"{owner}.bulk is {job.bulk!r}; use True or False")
    if not job.bulk:
        if job.bulk_size is not None:
            raise ConfigurationError(f"{owner} sets bulk_size without bulk; add bulk = True")
        return None
    if keyed := next((rule for rule in rules if rule.has_wait_queue and rule.key), None):
        raise ConfigurationError(
            f"{owner} is a bulk Job, whose {keyed.kind} counts calls of its handler; remove the key"
        )
    size = 100 if job.bulk_size is None else job.bulk_size
    return parsing.integer(f"{owner}.bulk_size", size, 1, MAX_BULK_SIZE)
