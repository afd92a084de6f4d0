"""A Job's `apply_async`: its arguments, its transaction, and the way that it takes."""

import os
import time
import warnings
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery.exceptions import AlwaysEagerIgnored

from celery_jobs import parsing
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.parameters import PACKING, Call
from celery_jobs.errors import ConfigurationError, WrongArguments
from celery_jobs.publish import buffer, transactions
from celery_jobs.publish.held import HeldJobs
from celery_jobs.publish.short_way import SIMPLE, ShortWay
from celery_jobs.runtime import Runtime, find_runtime, runtime_of

_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
#: The id that `dispatch` last made up, as against one that its caller chose.
made_up_id: ContextVar[str | None] = ContextVar("celery_jobs.made_up_id", default=None)


def new_id() -> str:
    """A version 7 UUID. It starts with the time, so the storage's index of ids grows at one end,
    where random ids would have every write touch a page of its own."""
    t, x = f"{time.time_ns() // 1_000_000:012x}", os.urandom(10).hex()
    return f"{t[:8]}-{t[8:]}-7{x[:3]}-{_VARIANTS[x[3]]}{x[4:7]}-{x[8:]}"


def send_for_real(app: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    """In eager mode, where `apply_async` would run the task."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AlwaysEagerIgnored)
        return app.send_task(name, args, kwargs, **options)


class JobSender:
    def __init__(self, task: Any, after: Any) -> None:
        """`after` is the task as the classes behind `Job` see it."""
        self._task, self._app, self._after = task, task.app, after
        self._short: ShortWay | None = None
        self._runtime: Runtime | None = None

    def send(self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]) -> Any:
        task, app = self._task, self._app
        runtime = self._runtime = self._runtime or find_runtime(app)
        eager = runtime.is_eager if runtime else app.conf.task_always_eager
        if PACKING in options:
            args, kwargs, options[PACKING] = steps.restore(task, args, kwargs, options[PACKING])
        if task.bulk and (kwargs or len(args or ()) != 1):
            raise WrongArguments(
                f"{task.name} is a bulk Job; dispatch it with one positional payload"
            )
        if (delay := options.pop("delay", None)) is not None:
            if options.get("countdown") is not None or options.get("eta"):
                raise ConfigurationError("delay, countdown and eta all say when to run; give one")
            options["countdown"] = parsing.seconds("delay", delay)
        pile = buffer.current_buffer()
        after_commit = options.pop("after_commit", None)
        if after_commit is None and task.after_commit and not (pile and pile.decided):
            after_commit = True
        on_commit = after_commit and transactions.transaction(after_commit)
        if eager and pile and pile.in_batch:
            result = send_for_real(app, task.name, args, kwargs, {**options, "task_id": task_id})
        elif eager:
            serializer = options.get("serializer") or task.serializer
            args, kwargs, options[PACKING] = task.arguments.pack(
                Call(args or (), kwargs or {}), serializer
            )
            call = partial(
                self._after.apply_async,
                args,
                kwargs,
                task_id := task_id or new_id(),
                *rest,
                **options,
            )
            held = HeldJobs(call, [(task.name, task_id)])
            result = on_commit(held) or task.AsyncResult(task_id) if on_commit else call()
        elif on_commit or task.flow_rules:
            with buffer.gathered() as pile:
                pile.on_commit = pile.on_commit or on_commit
                if task_id and task_id is not made_up_id.get():
                    pile.chosen_ids.add(str(task_id))
                result = self._publish(args, kwargs, task_id, rest, options)
            return result and buffer.marked(result, pile.duplicates, app)
        else:
            result = self._publish(args, kwargs, task_id, rest, options)
        if result is not None:
            result.duplicate = False
        return result

    def _publish(
        self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]
    ) -> Any:
        if self._short is None or self._short.pid != os.getpid():
            self._short = ShortWay(self._task, runtime_of(self._app))
        inherited = self._after.apply_async
        if not rest and options.keys() <= SIMPLE and self._short.is_open(inherited):
            result = self._short.send(args or (), kwargs or {}, task_id or new_id(), options)
            if result is not None:
                return result
        if PACKING in options and not _takes(self._task, args, kwargs):
            # A step of a canvas. It is for this job to fail, and not for the one before it.
            return self._app.send_task(self._task.name, args, kwargs, task_id=task_id, **options)
        return inherited(args, kwargs, task_id, *rest, **options)


def _takes(task: Any, args: Any, kwargs: Any) -> bool:
    try:
        task.__header__(*(args or ()), **(kwargs or {}))
    except TypeError:
        return False
    return True
