"""Takes a task's message from Celery once the publish signals have seen it, and sends it on: to
the storage, or to the broker, now or after a commit."""

from copy import deepcopy
from functools import partial
from typing import Any

from kombu.transport.native_delayed_delivery import calculate_routing_key

from celery_jobs import codec, routing, timing
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.parameters import Call, Packing
from celery_jobs.definition.retries import is_job
from celery_jobs.publish import buffer, builder
from celery_jobs.publish.draft import Draft, Route
from celery_jobs.runtime import Broker, Runtime


def is_stored(runtime: Runtime, task: Any) -> bool:
    """Whether a task that is being sent now goes to the storage, and not to a stock broker."""
    held = buffer.current_buffer()
    return runtime.broker is Broker.STORAGE or is_job(task) or bool(held and held.storage)


class TaskProducer:
    """Stands in for kombu's producer while Celery sends one task."""

    def __init__(
        self,
        runtime: Runtime,
        producer: Any,
        name: str,
        task: Any,
        body: Any,
        packing: Packing | None,
    ) -> None:
        """`packing` is None unless the message is for the next step of a canvas."""
        self._runtime, self._producer, self._name, self._task = runtime, producer, name, task
        self._body, self._packing = body, packing
        self._is_stored, self._is_secret = is_stored(runtime, task), builder.encrypts(runtime, name)
        held = buffer.current_buffer()
        self._awaiting_commit = held if held and held.on_commit else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def if_needed(self) -> Any:
        """This object, or kombu's own producer where this one would change nothing."""
        if self._is_stored or self._is_secret or self._awaiting_commit or self._packing:
            return self
        args, _, canvas = _parts(self._body)
        needs_packing = builder.starts_with_result(args) or steps.has_any(self._name, canvas)
        return self if needs_packing else self._producer

    def publish(self, body: Any, **options: Any) -> Any:
        if body is not self._body:  # The task-sent event.
            return self._producer.publish(body, **options)
        if self._is_stored:
            runtime, task = self._runtime, self._task
            if (route := Route.of(runtime, task, options)).queues:
                return builder.store(runtime, task, self._draft(body, options).checked(), route)
            held = buffer.current_buffer()
            if is_job(task) or (held and held.storage):
                raise routing.unroutable(options["exchange"], options["routing_key"] or "")
            # The transport broadcasts this plain task, or refuses it.
        return self._publish_to_broker(body, options)

    def _draft(self, body: Any, options: dict[str, Any]) -> Draft:
        return Draft.of(body, options, self._is_secret, self._packing)

    def _publish_to_broker(self, body: Any, options: dict[str, Any]) -> Any:
        runtime, (args, kwargs, canvas) = self._runtime, _parts(body)
        if self._is_secret:
            draft = self._draft(body, options)
        else:  # It may be of Celery's protocol 1, which has no headers.
            call, format = Call(args, kwargs, self._packing), options["serializer"]
            draft = Draft("", {"task": self._name}, {}, call, canvas, format, None, False)
        data: Any = builder.pack_body(runtime, self._task, draft)
        args, kwargs, canvas = data
        if self._is_secret:
            message = builder.serialize(runtime, draft, data, None)
            data = message.body
            options |= {"serializer": None, "compression": None}
            options |= message._replace(headers=options["headers"]).publish_options()
        elif isinstance(body, dict):
            data = {**canvas, "args": args, "kwargs": kwargs}
        if not self._awaiting_commit:
            return self._producer.publish(data, **options)
        # Serialize now: the dispatch must raise any error, and its caller may change the values.
        if not self._is_secret:
            kind, encoding, data = codec.dumps(data, options.pop("serializer"))
            options |= {"content_type": kind, "content_encoding": encoding}
        options["headers"] = deepcopy(options["headers"])
        send = partial(_publish, runtime.app, data, options)
        id = options["headers"].get("id") or canvas.get("id", "")
        self._awaiting_commit.plain_tasks.append(buffer.PlainTask(self._name, id, send))
        return None


def _publish(app: Any, data: Any, options: dict[str, Any]) -> None:
    eta = options["headers"].get("eta")
    if eta and getattr(options["exchange"], "name", None) == routing.DELAY_EXCHANGE:
        # The broker counts the delay from now, and part of it has passed.
        seconds = max(1, int(timing.seconds_until(eta, app)))
        key = calculate_routing_key(seconds, routing.without_delay(options["routing_key"]))
        options = {**options, "routing_key": key}
    with app.producer_or_acquire() as producer:
        producer.publish(data, **options)


def _parts(body: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Celery's protocol 1 has the arguments and the canvas in one dict."""
    return (body["args"], body["kwargs"], body) if isinstance(body, dict) else body
