"""The app's publish step. Every way to send a task comes through here: `apply_async`, `send_task`,
retries, canvas and beat."""

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from typing import Any
from uuid import UUID

from celery.app.amqp import AMQP

from celery_jobs import attempt_errors, backend
from celery_jobs.broker.runtime_option import connection_factory
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.annotations import SCALARS
from celery_jobs.definition.arguments.conversion import to_plain
from celery_jobs.definition.arguments.parameters import PACKING, Call, can_write
from celery_jobs.definition.retries import is_job
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.message import (
    HISTORY_HEADER,
)
from celery_jobs.publish import buffer
from celery_jobs.publish.builder import check_chain, encrypts, send_job, send_plain, serialize
from celery_jobs.runtime import Broker, Runtime, runtime_of

#: RabbitMQ fits all of a message's headers into one frame of 128 KiB.
MAX_HISTORY_HEADER_BYTES = 64 * 1024
#: Arguments of `Producer.publish` that say how to publish, and are no part of the message.
_PUBLISH_ONLY = (
    "exchange",
    "routing_key",
    "retry",
    "retry_policy",
    "timeout",
    "confirm_timeout",
    "mandatory",
    "immediate",
    "declare",
    "expiration",
    "delivery_mode",
)


class Publishing(AMQP):  # type: ignore[misc]
    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self.runtime = runtime_of(app)
        self.Connection: Any = connection_factory(self.Connection, self.runtime)

    def _is_ours(self, task: Any) -> bool:
        """Whether the message goes through the outbox, not straight to the broker."""
        pile = buffer.current_buffer()
        held_back = bool(pile and (pile.on_commit or pile.storage))
        return self.runtime.broker is Broker.STORAGE or held_back or is_job(task)

    def _stock(self, name: str) -> Any:
        """The base class's attribute, read so that it does not cache itself over ours."""
        try:
            return getattr(super(), name)
        finally:
            self.__dict__.pop(name, None)

    @cached_property
    def create_task_message(self) -> Callable[..., Any]:
        stock = self._stock("create_task_message")
        if not self.app.finalized and self.app.autofinalize:
            self.app.finalize()  # Or `send_task` would take a Job for a stranger's task.

        def create(
            task_id: Any,
            name: str,
            args: Any = None,
            kwargs: Any = None,
            countdown: Any = None,
            eta: Any = None,
            *rest: Any,
            **options: Any,
        ) -> Any:
            task, secret = self.app._tasks.get(name), encrypts(self.runtime, name)
            if not (secret or self._is_ours(task)):
                return stock(task_id, name, args, kwargs, countdown, eta, *rest, **options)
            if secret:
                options["argsrepr"] = options["kwargsrepr"] = HIDDEN
            if countdown:  # Celery 5.6 adds it to the local time, an hour off across a DST change.
                options["now"], options["timezone"] = datetime.now(timezone.utc), timezone.utc
            task_id = str(task_id) if isinstance(task_id, UUID | int) else task_id
            return self.as_task_v2(task_id, name, args, kwargs, countdown, eta, *rest, **options)

        return create

    @cached_property
    def send_task_message(self) -> Callable[..., Any]:
        stock = self._stock("send_task_message")

        def send(producer: Any, name: str, message: Any, **options: Any) -> Any:
            task = self.app._tasks.get(name)
            secret, ours = encrypts(self.runtime, name), self._is_ours(task)
            policy = self.runtime.encryption
            if isinstance(message.body, tuple):
                check_chain(self.runtime, message.body[2].get("chain"))
                if policy.writes:
                    policy.check(name, message.body[2], self.app._tasks)
            if secret and task:
                backend.protect(task.backend)
            if errors := self._errors_so_far(name, message.headers):
                message.headers[HISTORY_HEADER] = errors
            packing = options.pop(PACKING, None)
            if secret or ours:
                options.pop("argsrepr", None), options.pop("kwargsrepr", None)
            args, _, canvas = _parts(message.body)
            if secret or ours or packing or _has_result(args) or steps.has_any(name, canvas):
                producer = _Publisher(self.runtime, producer, name, message.body, packing)
                producer.secret, producer.ours = secret, ours
            sent = stock(producer, name, message, **options)
            self.runtime.wake_runners()
            return sent

        return send

    def _errors_so_far(self, name: str, headers: dict[str, Any]) -> str:
        """A plain task's retry is a new message, which must carry the errors that led to it."""
        attempt, exc = current_attempt.get(), sys.exc_info()[1]
        if not (attempt and headers.get("retries") and headers.get("id") == attempt.id):
            return ""
        if not self.runtime.has_storage or is_job(self.app._tasks.get(name)):
            return ""
        keyring = self.runtime.settings.keyring if attempt.secret else None
        line = attempt_errors.entry(exc, attempt.id, keyring) if exc else ""
        return attempt_errors.extend(attempt.history, line, MAX_HISTORY_HEADER_BYTES)


class _Publisher:
    """Stands in for the producer, so that it gets the message after the publish signals have."""

    secret = ours = False

    def __init__(self, runtime: Runtime, producer: Any, name: str, body: Any, packing: Any) -> None:
        """`packing` is None unless the message is for the next step of a canvas."""
        self._runtime, self._producer = runtime, producer
        self._name, self._body, self._packing = name, body, packing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if body is not self._body:  # The task-sent event.
            return self._producer.publish(body, **options)
        runtime, task = self._runtime, self._runtime.app._tasks.get(self._name)
        args, kwargs, canvas = _parts(body)
        call = Call(args, kwargs, self._packing)
        body = self._packed(task, call, canvas, options["serializer"])
        if not (self.secret or self.ours):
            return self._producer.publish(body, **options)
        how = options.pop("headers"), options.pop("serializer"), options.pop("compression")
        wire = serialize(runtime, how[0]["id"], body, *how, self.secret, limited=self.ours)
        if self.ours:
            exchange = getattr(options["exchange"], "name", options["exchange"]) or ""
            route = exchange, options["routing_key"] or ""
            properties = {k: v for k, v in options.items() if k not in _PUBLISH_ONLY}
            if is_job(task):
                return send_job(runtime, task, call, canvas, wire, *route, properties)
            if send_plain(runtime, wire, *route, properties):
                return None
        return self._producer.publish(wire.body, **wire.publish_options(), **options)

    def _packed(self, task: Any, call: Call, canvas: dict[str, Any], serializer: str) -> Any:
        args, kwargs = call.args, call.kwargs
        if steps.has_any(self._name, canvas):
            tasks = self._runtime.app._tasks
            args, kwargs, canvas = steps.pack(tasks, self._name, (args, kwargs, canvas), serializer)
        call = Call(args, kwargs, call.packing)
        if is_job(task):
            call = task.arguments.pack(call, serializer, check=self._packing is None)
        if _has_result(args := call.args) and not can_write(args[0], serializer):
            with suppress(TypeError):  # A record that this step cannot take whole.
                args = [to_plain(args[0], serializer), *args[1:]]
        if isinstance(self._body, dict):
            return {**canvas, "args": args, "kwargs": call.kwargs}
        return args, call.kwargs, canvas | call.embedded()


def _has_result(args: Any) -> bool:
    """Whether the first argument is what the running Job has returned, and may be a record."""
    attempt = current_attempt.get()
    return bool(attempt and args and args[0] is attempt.result) and type(args[0]) not in SCALARS


def _parts(body: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Celery's protocol 1 has the arguments and the canvas in one dict."""
    return (body["args"], body["kwargs"], body) if isinstance(body, dict) else body
