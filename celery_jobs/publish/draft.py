"""What the builder takes: a task that is being sent, and its route."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from kombu import Queue

from celery_jobs import parsing, routing, timing
from celery_jobs.definition.arguments.parameters import Call, Packing
from celery_jobs.definition.retries import is_job
from celery_jobs.execution.attempt import wait_if_running
from celery_jobs.message import (
    MAX_ATTEMPTS_PROPERTY,
    PRIORITY_PROPERTY,
    RULES_PROPERTY,
    unusual_headers,
)
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage.records import MAX_PRIORITY

#: Arguments of `Producer.publish` that are no part of a `Route`'s properties.
_NOT_SHARED = frozenset(
    """compression confirm_timeout correlation_id declare delivery_mode exchange expiration headers
    immediate mandatory reply_to retry retry_policy routing_key serializer
    timeout""".split()  # noqa: SIM905
)


class Draft(msgspec.Struct):
    """A task that is being sent, as the receivers of `before_task_publish` have left it."""

    id: str
    #: Only those that differ from `usual_headers`.
    headers: dict[str, Any]
    #: `reply_to`, and `correlation_id` unless it is the id. The `Route` has the others.
    properties: dict[str, Any]
    #: Its `packing` is None unless Celery is sending the next step of a canvas.
    call: Call
    #: Those that it has of a chain, a chord, callbacks and errbacks.
    canvas: dict[str, Any]
    serializer: str
    compression: str | None
    #: Whether it is to be encrypted.
    secret: bool
    #: Whether its headers and properties are known to hold only JSON's own types.
    is_plain: bool = False
    #: `headers_to_seal` of its headers, if that is known already.
    sealed_headers: str | None = None

    @classmethod
    def of(
        cls, body: Any, options: Mapping[str, Any], secret: bool, packing: Packing | None = None
    ) -> Draft:
        """From the arguments that Celery gives `Producer.publish`."""
        args, kwargs, canvas = body
        id = options["headers"]["id"]
        properties = {n: options.get(n) for n in ("reply_to", "correlation_id")}
        return cls(
            id,
            unusual_headers(options["headers"], id),
            {name: value for name, value in properties.items() if value not in (None, id)},
            Call(args, kwargs, packing),
            {name: part for name, part in canvas.items() if part is not None},
            options["serializer"],
            options["compression"],
            secret,
        )

    def checked(self) -> Draft:
        """Raise unless every storage can index its id and name."""
        for what, value in (("task_id", self.id), ("name", self.headers["task"])):
            if not parsing.is_label(value):
                raise parsing.bad_label(what, value)
        return self


class Route(msgspec.Struct, frozen=True):
    """Where a task is stored, and how urgent it is. Many tasks may share one."""

    #: Empty if its exchange and routing key lead to no queue that is known here.
    queues: Sequence[str]
    priority: int
    properties: dict[str, Any]

    @classmethod
    def of(cls, runtime: Runtime, task: Any, options: Mapping[str, Any]) -> Route:
        """The route that these arguments of `Producer.publish` describe."""
        exchange = getattr(options["exchange"], "name", options["exchange"]) or ""
        key = options["routing_key"] or ""
        properties = {k: v for k, v in options.items() if v is not None and k not in _NOT_SHARED}
        priority = properties.pop(PRIORITY_PROPERTY, properties.get("priority")) or 0
        if is_job(task):
            priority = stored_priority = timing.job_priority("priority", priority)
            if task.max_attempts is not None:
                properties[MAX_ATTEMPTS_PROPERTY] = task.max_attempts
            if task.flow_rules:
                properties[RULES_PROPERTY] = True
        else:
            priority = parsing.integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
            # A stock broker's priorities are on a scale of its own.
            stored_priority = priority if runtime.broker is Broker.STORAGE else 0
        properties["priority"] = priority
        properties["delivery_info"] = {"exchange": exchange, "routing_key": key}
        queues = [key]
        if exchange:
            bindings = runtime.lasting_storage if runtime.broker is Broker.STORAGE else None
            declared = [one for one in options.get("declare") or () if isinstance(one, Queue)]
            known = [*runtime.app.amqp.queues.values(), *declared]
            queues = wait_if_running(lambda: routing.destinations(exchange, key, known, bindings))
        for queue in queues:
            if not parsing.is_label(queue):
                raise parsing.bad_label("queue", queue)
        return cls(queues, stored_priority, properties)
