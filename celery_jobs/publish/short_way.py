"""Makes the message that Celery would, from a template, when nothing can tell the difference.

Celery's own way spends most of its time on settings, routes and a broker connection.
"""

import os
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any, NamedTuple

from celery import Celery, Task, _state, signals
from celery.app.amqp import AMQP
from celery.app.routes import MapRoute
from celery.backends.base import Backend
from celery.result import AsyncResult
from celery.utils.saferepr import saferepr
from vine import promise

from celery_jobs import parsing, timing
from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.message import Message, usual_headers
from celery_jobs.publish import builder
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob

#: The options that it knows.
SIMPLE = frozenset({"priority", "queue", "countdown", "eta"})
MAX_ROUTES = 1000
_OBSERVERS = signals.before_task_publish, signals.after_task_publish, signals.task_sent


#: Empty while no thread runs a task, which is much quicker to find out than the top of the stack.
_RUNNING = getattr(getattr(_state._task_stack, "_local", None), "__storage__", True)


class Route(NamedTuple):
    queue: str
    priority: int
    properties: dict[str, Any]


class _LightResult(AsyncResult):  # type: ignore[misc]
    """Few results are ever waited on, and making the promise takes a tenth of a dispatch."""

    _cache = parent = None

    @cached_property
    def on_ready(self) -> Any:
        return promise(self._on_fulfilled, weak=True)


def _is_celerys(method: Any, original: Any) -> bool:
    """Sentry, test doubles and base classes replace these, and must then be called."""
    return getattr(method, "__func__", None) is original and "__wrapped__" not in vars(original)


class ShortWay:
    def __init__(self, task: Any, runtime: Runtime) -> None:
        app = runtime.app
        self._task, self._runtime, self._app, self._amqp = task, runtime, app, app.amqp
        self.pid = os.getpid()
        amqp, options = app.amqp, task._get_exec_options()
        self._routes: dict[Any, Route | None] = {}
        self._router, self._table = amqp.router, amqp.routes
        self._result: Any = type("AsyncResult", (_LightResult, app.AsyncResult), {})
        self._queue, self._priority = options["queue"], options["priority"]
        unusual = [
            options[name] for name in ("routing_key", "exchange", "expires", "delivery_mode")
        ]
        announce = type(task.backend).on_task_call
        self._possible = (
            not any([*unusual, app.conf.task_send_sent_event])
            and parsing.is_label(task.name)
            and app.AsyncResult.__init__ is AsyncResult.__init__
            and type(amqp).__mro__[2] is AMQP
            and type(task).shadow_name is Task.shadow_name
            and getattr(task, "_dump_pydantic_arguments", None) is None
            and all(type(route) is MapRoute for route in self._table)
            # Redis subscribes to a result here, with no time limit, and does so again in get().
            and (announce is Backend.on_task_call or announce.__module__ == "celery.backends.redis")
            and not (task.time_limit and (task.soft_time_limit or 0) > task.time_limit)
        )
        self._compression = options["compression"] or app.conf.task_compression
        headers = amqp.as_task_v2(
            "",
            task.name,
            time_limit=task.time_limit,
            soft_time_limit=task.soft_time_limit,
            ignore_result=task.ignore_result,
            argsrepr=HIDDEN,
            kwargsrepr=HIDDEN,
        ).headers
        usual = usual_headers("")
        self._headers = {k: v for k, v in headers.items() if usual.get(k, usual) != v}

    @cached_property
    def _sealed(self) -> str | None:
        return builder.seal_headers("", self._headers, {})

    def is_open(self, inherited: Any) -> bool:
        return (
            self._possible
            and _is_celerys(inherited, Task.apply_async)
            and _is_celerys(self._app.send_task, Celery.send_task)
            and not (_OBSERVERS[0].receivers or _OBSERVERS[1].receivers or _OBSERVERS[2].receivers)
            and self._amqp._rtable is self._table
            and not (_RUNNING and _state._task_stack.top)
        )

    def _find_route(self, queue: Any, priority: int | None) -> Route | None:
        route = self._router.route({"queue": queue}, self._task.name, (), {}, self._task)
        found = route["queue"]
        direct = found.exchange and found.exchange.type == "direct"
        if not (direct and route.keys() <= {"queue", "priority"} and parsing.is_label(found.name)):
            return None
        priority = route.get("priority") if priority is None else priority
        priority = timing.job_priority("priority", priority or 0)
        properties = builder.job_properties(self._task)
        blank = Message(None, None, {}, {}, b"").routed("", found.name, properties, priority)
        return Route(found.name, priority, blank.properties)

    def _route(self, queue: Any, priority: Any) -> Route | None:
        if priority is not None and type(priority) is not int:
            return None
        if (wanted := (queue, priority)) not in (routes := self._routes):
            if len(routes) > MAX_ROUTES:
                routes = self._routes = {}
            routes[wanted] = self._find_route(queue, priority)
        return routes[wanted]

    def send(self, args: Any, kwargs: Any, id: Any, options: dict[str, Any]) -> Any:
        """Returns None where the call is not a usual one after all."""
        task, runtime, app, get = self._task, self._runtime, self._app, options.get
        route = self._route(get("queue", self._queue), get("priority", self._priority))
        delay = get("countdown") or 0
        usual = parsing.is_label(id) and type(args) in (tuple, list) and type(kwargs) is dict
        if route is None or not usual or get("eta") or delay < 0:
            return None
        if task.typing:
            task.__header__(*args, **kwargs)
        call = Call(args, kwargs)
        flat = task.arguments.pack(call, task.serializer)
        headers = dict(self._headers)
        if delay:
            headers["eta"] = (datetime.now(timezone.utc) + timedelta(seconds=delay)).isoformat()
        if not (secret := builder.encrypts(runtime, task.name)):
            headers["argsrepr"] = saferepr(args, self._amqp.argsrepr_maxsize)
            headers["kwargsrepr"] = saferepr(kwargs, self._amqp.kwargsrepr_maxsize)
        # Lists are quicker to write as JSON. Other formats can tell them from tuples.
        body: Any = flat.args, flat.kwargs, flat.embedded()
        if task.serializer == "json":
            body = [list(flat.args), flat.kwargs, body[2]]
        how = task.serializer, self._compression, secret
        wire = builder.serialize(
            runtime, id, body, headers, *how, sealed=None if delay else self._sealed
        )
        wire.properties.update(route.properties, reply_to=app.thread_oid)
        try:
            packed = wire.pack_short(id)
        except (UnicodeError, TypeError):  # Half a surrogate pair in an argument's repr, say.
            return None
        state: Any = "scheduled" if delay else "ready"
        job = NewJob(id, task.name, route.queue, route.priority, packed, state, float(delay))
        builder.place(runtime, task, job, call, {}, headers)
        result = object.__new__(self._result)
        result.id, result.backend, result._ignored = id, task.backend, task.ignore_result
        return result
