"""A Job's `apply_async`: its arguments, its transaction, and a short way for the usual call."""

import os
import time
import warnings
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from celery import Celery, Task, _state, signals
from celery.app.amqp import AMQP
from celery.app.routes import MapRoute
from celery.backends.base import Backend
from celery.exceptions import AlwaysEagerIgnored
from celery.utils.saferepr import saferepr

from celery_jobs import integrations, parsing
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.errors import ConfigurationError, WrongArguments
from celery_jobs.publish import message, outbox
from celery_jobs.runtime import Runtime, runtime_of
from celery_jobs.transport.wire import PlainHeaders

#: The options that the short way knows.
SIMPLE = frozenset({"priority", "queue", "countdown", "eta"})
_OBSERVERS = signals.before_task_publish, signals.after_task_publish, signals.task_sent
_NO_CANVAS = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))


def new_id() -> str:
    """A version 7 UUID. It starts with the time, so the storage's index of ids grows at one end,
    where random ids would have every write touch a page of its own."""
    t, x = f"{time.time_ns() // 1_000_000:012x}", os.urandom(10).hex()
    return f"{t[:8]}-{t[8:]}-7{x[:3]}-{'89ab'[int(x[3], 16) & 3]}{x[4:7]}-{x[8:]}"


def send_for_real(app: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    """In eager mode, where `apply_async` would run the task."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AlwaysEagerIgnored)
        return app.send_task(name, args, kwargs, **options)


class JobSender:
    def __init__(self, task: Any, after: Any) -> None:
        """`after` is the task as the classes behind `Job` see it."""
        self._task, self._app, self._after = task, task.app, after
        self._short: _ShortWay | None = None

    def send(self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]) -> Any:
        task, app = self._task, self._app
        eager = app.conf.task_always_eager
        if task.bulk and (kwargs or len(args or ()) != 1):
            raise WrongArguments(
                f"{task.name} is a bulk Job; dispatch it with one positional payload"
            )
        if (delay := options.pop("delay", None)) is not None:
            if options.get("countdown") is not None or options.get("eta"):
                raise ConfigurationError("delay, countdown and eta all say when to run; give one")
            options["countdown"] = parsing.seconds("delay", delay)
        pile = outbox.current_pile()
        after_commit = options.pop("after_commit", None)
        if after_commit is None and task.after_commit and not (pile and pile.decided):
            after_commit = True
        on_commit = after_commit and integrations.transaction(after_commit)
        if eager and pile and pile.in_batch:
            result = send_for_real(app, task.name, args, kwargs, {**options, "task_id": task_id})
        elif eager:
            args, kwargs = task.arguments.dump(
                args, kwargs, options.get("serializer", task.serializer)
            )
            call = partial(
                self._after.apply_async,
                args,
                kwargs,
                task_id := task_id or new_id(),
                *rest,
                **options,
            )
            result = on_commit(call) or task.AsyncResult(task_id) if on_commit else call()
        elif on_commit or task.flow_rules:
            with outbox.gathered() as pile:
                pile.on_commit = pile.on_commit or on_commit
                result = self._publish(args, kwargs, task_id, rest, options)
            return result and outbox.marked(result, pile.duplicates, app)
        else:
            result = self._publish(args, kwargs, task_id, rest, options)
        if result is not None:
            result.duplicate = False
        return result

    def _publish(
        self, args: Any, kwargs: Any, task_id: Any, rest: Any, options: dict[str, Any]
    ) -> Any:
        if self._short is None or self._short.pid != os.getpid():
            self._short = _ShortWay(self._task, runtime_of(self._app))
        inherited = self._after.apply_async
        if not rest and options.keys() <= SIMPLE and self._short.is_open(inherited):
            result = self._short.send(args or (), kwargs or {}, task_id or new_id(), options)
            if result is not None:
                return result
        return inherited(args, kwargs, task_id, *rest, **options)


def _is_celerys(function: Any, original: Any) -> bool:
    """Sentry, test doubles and base classes replace these, and must then be called."""
    function = getattr(function, "__func__", None)
    return function is original and not hasattr(function, "__wrapped__")


class _ShortWay:
    """Makes the message that Celery would, from a template, when nothing can tell the difference.

    Celery's own way spends most of its time on settings, routes and a broker connection.
    """

    def __init__(self, task: Any, runtime: Runtime) -> None:
        self._task, self._runtime, self._app = task, runtime, runtime.app
        self.pid = os.getpid()
        amqp, options = runtime.app.amqp, task._get_exec_options()
        self._routes: dict[Any, Any] = {}
        self._router, self._table = amqp.router, amqp.routes
        self._queue, self._priority = options["queue"], options["priority"]
        unusual = [
            options[name] for name in ("routing_key", "exchange", "expires", "delivery_mode")
        ]
        announce = type(task.backend).on_task_call
        self._possible = (
            not any([*unusual, runtime.app.conf.task_send_sent_event])
            and type(amqp).__mro__[2] is AMQP
            and type(task).shadow_name is Task.shadow_name
            and getattr(task, "_dump_pydantic_arguments", None) is None
            and all(type(route) is MapRoute for route in self._table)
            # Redis subscribes to a result here, with no time limit, and does so again in get().
            and (announce is Backend.on_task_call or announce.__module__ == "celery.backends.redis")
            and not (task.time_limit and (task.soft_time_limit or 0) > task.time_limit)
        )
        self._compression = options["compression"] or runtime.app.conf.task_compression
        self._headers = amqp.as_task_v2(
            "",
            task.name,
            time_limit=task.time_limit,
            soft_time_limit=task.soft_time_limit,
            ignore_result=task.ignore_result,
            argsrepr=HIDDEN,
            kwargsrepr=HIDDEN,
        ).headers

    def is_open(self, inherited: Any) -> bool:
        app = self._app
        return (
            self._possible
            and _is_celerys(inherited, Task.apply_async)
            and _is_celerys(app.send_task, Celery.send_task)
            and not (_OBSERVERS[0].receivers or _OBSERVERS[1].receivers or _OBSERVERS[2].receivers)
            and _state._task_stack.top is None
            and app.amqp._rtable is self._table
        )

    def _route(self, queue: Any) -> tuple[str, Any] | None:
        if queue not in self._routes:
            if len(self._routes) > 1000:
                self._routes.clear()
            route = self._router.route({"queue": queue}, self._task.name, (), {}, self._task)
            found = route["queue"]
            simple = (
                route.keys() <= {"queue", "priority"}
                and found.exchange
                and found.exchange.type == "direct"
            )
            self._routes[queue] = (found.name, route.get("priority")) if simple else None
        return self._routes[queue]  # type: ignore[no-any-return]

    def send(self, args: Any, kwargs: Any, task_id: Any, options: dict[str, Any]) -> Any:
        task, runtime, app = self._task, self._runtime, self._app
        route, countdown = self._route(options.get("queue", self._queue)), options.get("countdown")
        usual = type(task_id) is str and type(args) in (tuple, list) and type(kwargs) is dict
        if route is None or not usual or options.get("eta") or (countdown or 0) < 0:
            return None
        if task.typing:
            task.__header__(*args, **kwargs)
        args, kwargs = task.arguments.dump(args, kwargs, task.serializer)
        headers = {**self._headers, "id": task_id, "root_id": task_id}
        if countdown:
            headers["eta"] = (datetime.now(timezone.utc) + timedelta(seconds=countdown)).isoformat()
        if not (secret := message.encrypts(runtime, task.name)):
            headers["argsrepr"] = saferepr(args, app.amqp.argsrepr_maxsize)
            headers["kwargsrepr"] = saferepr(kwargs, app.amqp.kwargsrepr_maxsize)
        elif task_id.isascii():
            headers = PlainHeaders(headers)
        priority = options.get("priority", self._priority)
        properties = {
            "correlation_id": task_id,
            "reply_to": app.thread_oid,
            "priority": route[1] if priority is None else priority,
        }
        body = args, kwargs, _NO_CANVAS
        wire = message.serialize(runtime, body, headers, task.serializer, self._compression, secret)
        message.send_job(runtime, task, body, wire, "", route[0], properties)
        result = app.AsyncResult(task_id, task.backend, app=app)
        result.ignored = task.ignore_result
        return result
