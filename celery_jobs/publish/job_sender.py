"""A Job's `apply_async`: its arguments, its transaction, and eager mode."""

import os
import time
import warnings
from functools import lru_cache, partial
from typing import Any

from celery.exceptions import AlwaysEagerIgnored

from celery_jobs import parsing
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.parameters import PACKING, Call
from celery_jobs.errors import ConfigurationError, WrongArguments
from celery_jobs.publish import buffer, transactions
from celery_jobs.publish.held import HeldJobs
from celery_jobs.publish.template import OPTIONS, Template
from celery_jobs.runtime import Runtime, find_runtime, runtime_of

_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def new_id() -> str:
    """A version 7 UUID. It starts with the time, so the storage's index of ids grows at one end,
    where random ids would have every write touch a page of its own."""
    x = os.urandom(10).hex()
    return f"{_id_prefix(time.time_ns() // 1_000_000)}{x[:3]}-{_VARIANTS[x[3]]}{x[4:7]}-{x[8:]}"


@lru_cache(1)
def _id_prefix(milliseconds: int) -> str:
    digits = f"{milliseconds:012x}"
    return f"{digits[:8]}-{digits[8:]}-7"


def send_for_real(app: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    """Send a task even in eager mode, where `apply_async` would run it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AlwaysEagerIgnored)
        return app.send_task(name, args, kwargs, **options)


class JobSender:
    """Sends the calls of one Job in one app."""

    def __init__(self, task: Any, after: Any) -> None:
        """`after` is `Job`'s `super()`, whose `apply_async` is the next one to call."""
        self._task, self._app, self._after = task, task.app, after
        self._template: Template | None = None
        self._runtime: Runtime | None = None

    def send(self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]) -> Any:
        task, app = self._task, self._app
        runtime = self._runtime = self._runtime or find_runtime(app)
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
        after_commit, outer = options.pop("after_commit", None), buffer.current_buffer()
        if after_commit is None and task.after_commit:
            after_commit = not (outer and outer.decided)
        on_commit = transactions.transaction(after_commit) if after_commit else None
        may_be_eager = outer is None or outer.in_batch  # Eager mode opens no other buffer.
        if may_be_eager and (runtime.is_eager if runtime else app.conf.task_always_eager):
            result = self._run_eagerly(args, kwargs, task_id, rest, options, on_commit)
        elif on_commit or task.flow_rules:

            def publish(held: buffer.DispatchBuffer) -> Any:
                held.on_commit = held.on_commit or on_commit
                if task_id and task_id != held.generated_id:
                    held.chosen_ids.add(str(task_id))
                return self._publish(args, kwargs, task_id, rest, options)

            result, duplicates = buffer.gather(publish)
            return result and buffer.marked(result, duplicates, app)
        else:
            result = self._publish(args, kwargs, task_id, rest, options)
        if result is not None:
            result.duplicate = False
        return result

    def _run_eagerly(
        self,
        args: Any,
        kwargs: Any,
        task_id: Any,
        rest: Any,
        options: dict[str, Any],
        on_commit: transactions.OnCommit | None,
    ) -> Any:
        task, held = self._task, buffer.current_buffer()
        if held and held.in_batch:
            return send_for_real(
                self._app, task.name, args, kwargs, {**options, "task_id": task_id}
            )
        serializer, task_id = options.get("serializer") or task.serializer, task_id or new_id()
        call = Call(args or (), kwargs or {})
        args, kwargs, options[PACKING] = task.arguments.pack(call, serializer)
        run = partial(self._after.apply_async, args, kwargs, task_id, *rest, **options)
        if not on_commit:
            return run()
        on_commit(HeldJobs(run, [(task.name, task_id)]))
        return task.AsyncResult(task_id)

    def _publish(
        self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]
    ) -> Any:
        if (template := self._template) is None or not template.is_current():
            template = self._template = Template(self._task, runtime_of(self._app))
        inherited, task_id = self._after.apply_async, task_id or new_id()
        if PACKING in options and not steps.takes(self._task, args, kwargs):
            # A step of a canvas. It is for this job to fail, and not for the one before it.
            return self._app.send_task(self._task.name, args, kwargs, task_id=task_id, **options)
        if not rest and OPTIONS.issuperset(options) and template.can_replace(inherited):
            result = template.send(args or (), kwargs or {}, task_id, options)
            if result is not None:
                return result
        return inherited(args, kwargs, task_id, *rest, **options)
