"""Sends a Job from a template that Celery has made, in place of Celery's `send_task`.

`send_task` spends most of its time reading settings and routes that are the same for every call.
The template gives the builder the same `Draft`, and the publish signals the same arguments.
"""

import os
import sys
import time
from datetime import UTC, datetime
from types import MethodType
from typing import Any, NamedTuple

from celery import Celery, Task, signals
from celery.app.amqp import AMQP
from celery.app.routes import MapRoute
from celery.app.task import extract_exec_options
from celery.backends.base import Backend
from celery.result import AsyncResult
from celery.utils.saferepr import saferepr

from celery_jobs import backend, codec, interruption, parsing
from celery_jobs.definition.arguments.parameters import PACKING, Call
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.message import headers_to_seal, unusual_headers, usual_headers
from celery_jobs.publish import builder
from celery_jobs.publish.draft import Draft, Route
from celery_jobs.publish.result import LazyResult
from celery_jobs.runtime import Runtime

#: The options of `apply_async` that a template can apply. Celery applies any others.
OPTIONS = frozenset({"priority", "queue", "countdown", "eta", "headers"}).union(
    {"chain", "parent_id", "root_id", "reply_to", PACKING}  # Those of a chain's next step.
)
_ID_OPTIONS = ("parent_id", "root_id", "reply_to")
MAX_DESTINATIONS = 1000
#: A task's options that Celery takes out before it uses the rest as the message's properties.
_NOT_PROPERTIES = frozenset(
    """compression delivery_mode exchange expires queue routing_key serializer soft_time_limit
    time_limit""".split()  # noqa: SIM905
)


class _Destination(NamedTuple):
    """What Celery's router makes of one queue and priority."""

    queue: Any
    #: The properties, as the publish signals see them.
    properties: dict[str, Any]
    route: Route


#: The globals of the modules that define `Task.apply_async` and `Celery.send_task`.
_TASK_MODULE, _APP_MODULE = (vars(sys.modules[cls.__module__]) for cls in (Task, Celery))


class Template:
    """The parts of one Job's messages that never change. It is valid in one process."""

    def __init__(self, task: Any, runtime: Runtime) -> None:
        app, conf = runtime.app, runtime.app.conf
        self._task, self._runtime, self._app, self._amqp = task, runtime, app, app.amqp
        self._pid, self._routes = os.getpid(), app.amqp.routes
        self._options = extract_exec_options(task)
        self._destinations: dict[Any, _Destination | None] = {}
        self._result: Any = type("AsyncResult", (LazyResult, app.AsyncResult), {"_job": task})
        self._serializer = task.serializer or conf.task_serializer
        self._compression = self._options["compression"] or conf.task_compression
        self._inherits_priority = conf.task_inherit_parent_priority
        self._retry_policy = conf.task_publish_retry_policy
        self._repr_levels = conf.task_repr_maxlevels
        self._is_complete = self._knows_the_whole_set_up()
        if runtime.encryption.keyring:
            backend.protect(task.backend)
        message = app.amqp.as_task_v2(
            "",
            task.name,
            time_limit=task.time_limit,
            soft_time_limit=task.soft_time_limit,
            ignore_result=task.ignore_result,
            create_sent_event=conf.task_send_sent_event,
            argsrepr=HIDDEN,
            kwargsrepr=HIDDEN,
        )
        self._headers = unusual_headers(message.headers, "")
        self._is_complete &= codec.plain_json(self._headers) is not None
        #: The copy that goes inside the ciphertext, for a call that adds no header.
        self._sealed = headers_to_seal(self._headers) if self._is_complete else None
        self._empty_canvas, self._event = message.body[2], message.sent_event

    def _knows_the_whole_set_up(self) -> bool:
        """False if the app or the task adds code or options of its own to each send."""
        task, on_call = self._task, type(self._task.backend).on_task_call
        return (
            not any(map(self._options.get, ("routing_key", "exchange", "expires", "delivery_mode")))
            and parsing.is_label(task.name)
            and self._app.AsyncResult.__init__ is AsyncResult.__init__
            and type(self._amqp).__mro__[2] is AMQP
            and type(task).shadow_name is Task.shadow_name
            and getattr(task, "_dump_pydantic_arguments", None) is None
            and all(type(route) is MapRoute for route in self._routes)
            # Redis subscribes to the result here, with no time limit, and does so again in get().
            and (on_call is Backend.on_task_call or on_call.__module__ == "celery.backends.redis")
            and not (task.time_limit and (task.soft_time_limit or 0) > task.time_limit)
        )

    def is_current(self) -> bool:
        return self._pid == os.getpid() and self._amqp.routes is self._routes

    def can_replace(self, apply_async: Any) -> bool:
        """Sentry, test doubles and base classes replace Celery's methods, and must be called."""
        send_task = self._app.send_task
        return (
            self._is_complete
            and type(apply_async) is type(send_task) is MethodType
            and getattr(apply_async.__func__, "__globals__", None) is _TASK_MODULE
            and getattr(send_task.__func__, "__globals__", None) is _APP_MODULE
        )

    def send(self, args: Any, kwargs: Any, id: Any, options: dict[str, Any]) -> Any:
        """Return the result, or None, with nothing done, if this call has to be left to Celery."""
        task, app, option = self._task, self._app, options.get
        parent = app.current_worker_task
        queue, priority = option("queue", self._options["queue"]), option("priority", task.priority)
        to = self._destination(queue, priority)
        if to and parent and self._inherits_priority and "priority" not in to.properties:
            to = self._destination(queue, parent.request.delivery_info.get("priority"))
        is_usual = type(id) is str and type(args) in (tuple, list) and type(kwargs) is dict
        if options:
            is_usual &= all(type(option(name, "")) is str for name in _ID_OPTIONS)
        if not (to and is_usual and parsing.is_label(id)):
            return None
        if not 0 <= (option("countdown") or 0) <= parsing.MAX_SECONDS:
            return None
        if task.typing:
            task.__header__(*args, **kwargs)
        secret, call = (
            builder.encrypts(self._runtime, task.name),
            Call(args, kwargs, option(PACKING)),
        )
        canvas = {} if (chain := option("chain")) is None else {"chain": chain}
        if canvas:
            builder.check_canvas(self._runtime, task.name, canvas, self._runtime.tasks)
        headers = self._headers_for(id, None if secret else call, options, parent)
        event = self._event and self._event_for(usual_headers(id) | headers, to)
        properties = {"reply_to": option("reply_to") or app.thread_oid}
        draft = Draft(
            id, headers, properties, call, canvas, self._serializer, self._compression, secret, True
        )
        if own := option("headers"):
            draft.id = own.get("id", id)
            draft.headers, draft.is_plain = unusual_headers(headers | dict(own), draft.id), False
            draft.checked()
        elif headers == self._headers:
            draft.sealed_headers = self._sealed
        route = to.route
        if signals.before_task_publish.receivers:
            draft, route = self._signal_before(draft, to)
        builder.store(self._runtime, task, draft, route)
        if signals.after_task_publish.receivers or signals.task_sent.receivers:
            self._signal_after(draft, to)
        if event:
            self._send_event(event)
        result = self._result.of(id)
        if parent:
            parent.add_trail(result)
        return result

    def _headers_for(
        self, id: str, shown: Call | None, options: dict[str, Any], parent: Any
    ) -> dict[str, Any]:
        """The unusual headers. `shown` is None where the arguments are secret."""
        headers = self._headers.copy()
        if not (options or shown or parent):
            return headers
        if countdown := options.get("countdown"):
            eta = datetime.fromtimestamp(time.time() + countdown, UTC)
            headers["eta"] = eta.isoformat()
        elif given := options.get("eta"):
            headers["eta"] = given if isinstance(given, str) else given.isoformat()
        if shown:
            amqp, levels = self._amqp, self._repr_levels
            headers["argsrepr"] = saferepr(shown.args, amqp.argsrepr_maxsize, maxlevels=levels)
            headers["kwargsrepr"] = saferepr(
                shown.kwargs, amqp.kwargsrepr_maxsize, maxlevels=levels
            )
        parent_id, root_id = options.get("parent_id"), options.get("root_id")
        if parent:
            parent_id = parent_id or parent.request.id
            root_id = root_id or parent.request.root_id or parent.request.id
        if not (parent_id or root_id):
            return headers
        headers["parent_id"], headers["root_id"] = parent_id, root_id or id
        return unusual_headers(headers, id)

    def _destination(self, queue: Any, priority: Any) -> _Destination | None:
        if priority is not None and type(priority) is not int:  # True would pass for 1.
            return None
        try:
            return self._destinations[queue, priority]
        except KeyError:
            if len(self._destinations) > MAX_DESTINATIONS:
                self._destinations = {}
        found = self._destinations[queue, priority] = self._ask_router(queue, priority)
        return found

    def _ask_router(self, queue: Any, priority: int | None) -> _Destination | None:
        """None unless the route is a queue on a direct exchange, and at most a priority."""
        task, router = self._task, self._amqp.router
        asked = {"queue": queue, "priority": priority}
        if router.route(dict(asked), task.name, (), {}, task).keys() - asked.keys():
            return None
        options = router.route(self._options | asked, task.name, (), {}, task)
        found = options["queue"]
        if not (found.exchange and found.exchange.type == "direct"):
            return None
        properties = {k: v for k, v in options.items() if k not in _NOT_PROPERTIES}
        return _Destination(found, properties, self._route(found, properties))

    def _route(self, queue: Any, properties: dict[str, Any]) -> Route:
        options = {**properties, "exchange": "", "routing_key": queue.name}
        return Route.of(self._runtime, self._task, options)

    # What Celery tells its observers

    def _signal_before(self, draft: Draft, to: _Destination) -> tuple[Draft, Route]:
        """Let the receivers change the headers, the properties and the body."""
        seen = self._signal_arguments(draft, to)
        properties = {"correlation_id": draft.id, **draft.properties, **to.properties}
        policy, unchanged = dict(self._retry_policy), dict(properties)
        more = {"declare": [to.queue], "properties": properties, "retry_policy": policy}
        self._signal(signals.before_task_publish, **seen, **more)
        how = {"serializer": draft.serializer, "compression": draft.compression}
        options = {**properties, **how, "headers": seen["headers"]}
        changed = Draft.of(seen["body"], options, draft.secret, draft.call.packing)
        route = to.route if properties == unchanged else self._route(to.queue, properties)
        return changed.checked(), route

    def _signal_after(self, draft: Draft, to: _Destination) -> None:
        seen = self._signal_arguments(draft, to)
        self._signal(signals.after_task_publish, **seen)
        self._signal(
            signals.task_sent,
            task_id=draft.id,
            task=self._task.name,
            args=draft.call.args,
            kwargs=draft.call.kwargs,
            eta=draft.headers.get("eta"),
            taskset=draft.headers.get("group"),
        )

    def _signal_arguments(self, draft: Draft, to: _Destination) -> dict[str, Any]:
        headers = usual_headers(draft.id) | draft.headers
        headers["timelimit"] = list(headers["timelimit"])  # The template's must not be changed.
        body = draft.call.args, draft.call.kwargs, self._empty_canvas | draft.canvas
        return {"body": body, "headers": headers, "exchange": "", "routing_key": to.queue.name}

    def _signal(self, signal: Any, **arguments: Any) -> None:
        for _, response in signal.send(sender=self._task.name, **arguments):
            interruption.reraise(response)  # `send` returns what a receiver has raised.

    def _event_for(self, headers: dict[str, Any], to: _Destination) -> dict[str, Any]:
        return {
            **self._event,
            **{name: headers[name] for name in ("root_id", "parent_id", "eta")},
            "uuid": headers["id"],
            "args": headers["argsrepr"],
            "kwargs": headers["kwargsrepr"],
            "queue": to.queue.name,
            "exchange": "",
            "routing_key": to.queue.name,
        }

    def _send_event(self, event: dict[str, Any]) -> None:
        app = self._app
        retry, policy = app.conf.task_publish_retry, app.conf.task_publish_retry_policy
        with app.producer_or_acquire() as producer:
            dispatcher = app.events.Dispatcher(enabled=False)
            dispatcher.publish("task-sent", event, producer, retry=retry, retry_policy=policy)
