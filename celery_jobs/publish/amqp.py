"""The app's publish step. Whatever Celery sends comes through here: `apply_async`, `send_task`,
retries, canvas and beat."""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
from uuid import UUID

from celery.app.amqp import AMQP
from celery.exceptions import Retry
from celery.utils.quorum_queues import detect_quorum_queues

from celery_jobs import attempt_errors, backend
from celery_jobs.definition.arguments.parameters import PACKING
from celery_jobs.definition.retries import is_job
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.execution import chronicle
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.message import ERRORS_HEADER
from celery_jobs.publish import builder
from celery_jobs.publish.connections import connection_factory
from celery_jobs.publish.producer import TaskProducer, is_stored
from celery_jobs.runtime import Broker, runtime_of

#: RabbitMQ fits all of a message's headers into one frame of 128 KiB.
MAX_ERRORS_HEADER_BYTES = 64 * 1024
#: With quorum queues, `send_task` sends whatever is delayed to an exchange of Celery's own, and
#: forgets its queue. This option carries the router's answer past that.
_ROUTED = "jobs_routed"
_ROUTE_OPTIONS = ("queue", "exchange", "routing_key")


class Publishing(AMQP):  # type: ignore[misc]
    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self.runtime = runtime_of(app)
        self.Connection: Any = connection_factory(self.Connection, self.runtime)

    def Router(self, *args: Any, **kwargs: Any) -> Any:
        router = super().Router(*args, **kwargs)
        router.route = partial(self._route, router.route)
        return router

    def _route(self, route: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = route(*args, **kwargs)
        if self.runtime.broker is Broker.OTHER and self._has_quorum_queues(options):
            return {**options, _ROUTED: {name: options.get(name) for name in _ROUTE_OPTIONS}}
        return options

    def _has_quorum_queues(self, options: dict[str, Any]) -> bool:
        """Celery leaves the route of a queue on a direct exchange as it is."""
        exchange = getattr(options.get("queue"), "exchange", None)
        is_direct = getattr(exchange, "type", None) == "direct"
        return not is_direct and bool(detect_quorum_queues(self.app, "amqp")[0])

    def _stock(self, name: str) -> Any:
        """The base class's attribute, read so that it does not cache itself over ours."""
        try:
            return getattr(super(), name)
        finally:
            self.__dict__.pop(name, None)

    def _task(self, name: str) -> Any:
        return self.app._tasks.get(name)  # `app.tasks` raises under autofinalize=False.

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
            secret = builder.encrypts(self.runtime, name)
            if not (secret or is_stored(self.runtime, self._task(name))):
                return stock(task_id, name, args, kwargs, countdown, eta, *rest, **options)
            if secret:
                options["argsrepr"] = options["kwargsrepr"] = HIDDEN
            task_id = str(task_id) if isinstance(task_id, UUID | int) else task_id
            return self.as_task_v2(task_id, name, args, kwargs, countdown, eta, *rest, **options)

        return create

    @cached_property
    def send_task_message(self) -> Callable[..., Any]:
        stock = self._stock("send_task_message")

        def send(producer: Any, name: str, message: Any, **options: Any) -> Any:
            runtime, task = self.runtime, self._task(name)
            secret, stored = builder.encrypts(runtime, name), is_stored(runtime, task)
            if isinstance(message.body, tuple):
                builder.check_canvas(runtime, name, message.body[2], self.app._tasks)
            if secret and task:
                backend.protect(task.backend)
            if errors := self._errors_so_far(task, message.headers):
                message.headers[ERRORS_HEADER] = errors
            routed, packing = options.pop(_ROUTED, None), options.pop(PACKING, None)
            if routed and stored:  # The storage does the waiting.
                options |= routed
            if secret or stored:
                options.pop("argsrepr", None), options.pop("kwargsrepr", None)
            producer = TaskProducer(runtime, producer, name, task, message.body, packing)
            sent = stock(producer.if_needed(), name, message, **options)
            runtime.wake_runners()
            return sent

        return send

    def _errors_so_far(self, task: Any, headers: dict[str, Any]) -> str:
        """A plain task's retry is a new message, which must carry the errors that led to it."""
        attempt, exc = current_attempt.get(), sys.exception() or Retry("It asked to be retried")
        if not (attempt and headers.get("retries") and headers.get("id") == attempt.id):
            return ""
        if not self.runtime.has_storage or is_job(task):
            return ""
        entry = attempt_errors.entry(
            exc, attempt.id, attempt.keyring, run=chronicle.run_of(attempt)
        )
        return attempt_errors.extend(attempt.past_errors, entry, MAX_ERRORS_HEADER_BYTES)
