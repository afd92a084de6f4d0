"""The app's publish step. Every way to send a task comes through here: `apply_async`, `send_task`,
retries, canvas and beat."""

import sys
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property
from typing import Any
from uuid import UUID

from celery.app.amqp import AMQP
from kombu import compression, serialization
from kombu.utils.encoding import ensure_bytes

from celery_jobs import backend, parsing
from celery_jobs.encryption.envelope import Label
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.encryption.serializer import Plaintext, task_owner
from celery_jobs.errors import ConfigurationError, PayloadTooLarge
from celery_jobs.job import Job
from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.attempt import current_attempt
from celery_jobs.plugin import SERIALIZER_NAME
from celery_jobs.publish import outbox, timing
from celery_jobs.runtime import Broker, Runtime, runtime_of
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.transport import routing
from celery_jobs.transport.connection import connection_factory
from celery_jobs.transport.wire import (
    HISTORY_HEADER,
    MAX_ATTEMPTS_PROPERTY,
    PRIORITY_PROPERTY,
    Wire,
)

#: RabbitMQ fits all of a message's headers into one frame of 128 KiB.
MAX_HISTORY_HEADER_BYTES = 64 * 1024
#: Arguments of `Producer.publish` that say how to publish, and are no part of the message.
_PUBLISH_ONLY = (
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

    def _encrypts(self, name: str) -> bool:
        policy, attempt = self.runtime.encryption, current_attempt.get()
        # A worker that is still in "read" mode must not pass on in clear what came encrypted.
        return (policy.writes or bool(attempt and attempt.secret)) and policy.covers(name)

    def _is_ours(self, name: str) -> bool:
        return self.runtime.broker is Broker.STORAGE or isinstance(self.app._tasks.get(name), Job)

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
            secret = self._encrypts(name)
            if not (secret or self._is_ours(name)):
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
            secret, ours = self._encrypts(name), self._is_ours(name)
            policy = self.runtime.encryption
            if policy.writes and isinstance(message.body, tuple):
                policy.check(name, message.body[2], self.app._tasks)
            if secret and (task := self.app._tasks.get(name)):
                backend.protect(task.backend)
            if errors := self._errors_so_far(name, message.headers):
                message.headers[HISTORY_HEADER] = errors
            if secret or ours:
                options.pop("argsrepr", None), options.pop("kwargsrepr", None)
                producer = _Publisher(self.runtime, producer, name, message.body, secret, ours)
            return stock(producer, name, message, **options)

        return send

    def _errors_so_far(self, name: str, headers: dict[str, Any]) -> str:
        """A plain task's retry is a new message, which must carry the errors that led to it."""
        attempt, exc = current_attempt.get(), sys.exc_info()[1]
        if not (attempt and headers.get("retries") and headers.get("id") == attempt.id):
            return ""
        if not self.runtime.has_storage or isinstance(self.app._tasks.get(name), Job):
            return ""
        keyring = self.runtime.settings.keyring if attempt.secret else None
        line = history.entry(exc, attempt.id, keyring) if exc else ""
        return history.extend(attempt.history, line, MAX_HISTORY_HEADER_BYTES)


class _Publisher:
    """Stands in for the producer, so that it gets the message after the publish signals have."""

    def __init__(
        self, runtime: Runtime, producer: Any, name: str, body: Any, secret: bool, ours: bool
    ) -> None:
        self._runtime, self._producer = runtime, producer
        self._name, self._body = name, body
        self._secret, self._ours = secret, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if body is not self._body:  # The task-sent event.
            return self._producer.publish(body, **options)
        wire = self._serialize(body, options)
        if self._ours and self._store(wire, dict(options)):
            return None
        return self._producer.publish(wire.body, **wire.publish_options(), **options)

    def _serialize(self, body: Any, options: dict[str, Any]) -> Wire:
        settings, headers = self._runtime.settings, options.pop("headers")
        content_type, encoding, data = serialization.dumps(body, options.pop("serializer"))
        data = data.encode(encoding) if isinstance(data, str) else ensure_bytes(data)
        if self._ours and len(data) > settings.max_payload:
            raise PayloadTooLarge(
                f"The arguments of {self._name} take {len(data):,} bytes, and jobs_max_payload is "
                f"{settings.max_payload:,}; pass a reference to the data, or raise the setting"
            )
        if method := options.pop("compression"):
            data, method = compression.compress(data, method)
        if self._secret:
            label = Label(task_owner(self._name), headers["id"], content_type, encoding, method)
            content_type, encoding, data = serialization.dumps(
                Plaintext(settings.keyring, label, data), SERIALIZER_NAME
            )
        elif method:
            headers["compression"] = method
        return Wire(content_type, encoding, headers, {}, data)

    def _store(self, wire: Wire, options: dict[str, Any]) -> bool:
        runtime, task = self._runtime, self._runtime.app._tasks.get(self._name)
        storage = runtime.lasting_storage
        exchange, key = options.pop("exchange") or "", options.pop("routing_key")
        queues = routing.destinations(exchange, key, runtime.app.amqp.queues.values(), storage)
        priority = options.pop(PRIORITY_PROPERTY, options.get("priority")) or 0
        if isinstance(task, Job):
            if not queues:
                raise routing.unroutable(exchange, key)
            if runtime.broker is not Broker.STORAGE:
                raise ConfigurationError("Jobs need a broker URL such as jobs+sqlite:///jobs.db")
            priority = timing.job_priority("priority", priority)
            options[MAX_ATTEMPTS_PROPERTY] = task.max_attempts
        else:
            priority = parsing.integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
        for name in _PUBLISH_ONLY:
            options.pop(name, None)
        wire = wire.routed(getattr(exchange, "name", exchange), key, options, priority)
        for queue in queues:
            outbox.put(storage, wire.checked_job(queue, priority, runtime.app))
        return bool(queues)
