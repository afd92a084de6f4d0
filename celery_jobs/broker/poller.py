"""Takes messages from a stock broker one by one, for `process()` and the runner."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from celery_jobs import timing
from celery_jobs.broker.connection import as_unavailable, timed_connection
from celery_jobs.broker.importer import BrokerImporter
from celery_jobs.broker.plain_task import plain_attempt
from celery_jobs.definition.retries import is_job
from celery_jobs.execution.attempt import Attempt
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.strays import LOOK_AHEAD

#: A quorum queue counts a message's deliveries here, and deletes it after too many.
DELIVERY_COUNT = "x-delivery-count"


class BrokerPoller:
    def __init__(
        self, runtime: Runtime, claims: Claims, is_stray: Callable[[str, str], bool]
    ) -> None:
        """`is_stray` takes a queue and a task's name, and says if that is another app's task."""
        self._runtime, self._is_stray = runtime, is_stray
        self._importer = BrokerImporter(runtime, claims, lambda: self._source)
        #: The kombu queue that the last message came from.
        self._source: list[Any] = []
        self._resources = ExitStack()
        self._connection: Any = None
        self._declared: dict[str, Any] = {}
        #: With their queues: strays, and plain tasks whose eta is to come. They go back when the
        #: broker has no others.
        self._passed: list[tuple[str, Any]] = []

    def get(self, queues: Iterable[str]) -> Attempt | bool:
        """A plain task; True after moving a Job into the storage; False if there is neither."""
        if self._connection is None:
            self._connection = self._resources.enter_context(timed_connection(self._runtime))
        try:
            with as_unavailable(self._connection):
                self._importer.store()  # Messages that the last step refused.
                found = next(filter(None, map(self._get_from, queues)), False)
                if not found:
                    self._put_back()
                return found
        except BaseException:
            with suppress(Exception):
                self._reset()
            raise

    def _get_from(self, queue: str) -> Attempt | bool:
        runtime, app = self._runtime, self._runtime.app
        if queue not in self._declared:
            self._declared[queue] = app.amqp.queues[queue](self._connection.default_channel)
            self._declared[queue].declare()
        self._source = [self._declared[queue]]
        accept = runtime.encryption.in_clear(runtime.accept)
        while message := self._declared[queue].get(accept=accept):
            attempt = plain_attempt(message, runtime, self._importer)
            name = _name_of(attempt)
            if self._is_stray(queue, name):
                self._passed.append((queue, message))
                if len(self._passed) >= LOOK_AHEAD:
                    return False
            elif is_job(app.tasks.get(name)):
                self._importer.add_attempt(attempt)
                self._importer.store()
                return True
            elif _is_early(message, app):
                self._passed.append((queue, message))
            else:
                return attempt
        return False

    def _put_back(self) -> None:
        while self._passed:
            queue, message = self._passed.pop()
            if isinstance(message.headers, dict) and message.headers.get(DELIVERY_COUNT):
                _replace_with_copy(message, queue)
            else:
                message.requeue()

    def close(self) -> None:
        try:
            if self._connection:
                with as_unavailable(self._connection):
                    self._importer.store()
                    self._put_back()
        finally:
            self._reset()

    def _reset(self) -> None:
        self._connection, self._declared, self._passed = None, {}, []
        self._importer.waiting.clear()
        self._resources.close()


def _name_of(attempt: Attempt) -> str:
    if attempt.name is None:  # Protocol 1 has it in the body.
        with suppress(Exception):
            attempt.name, attempt.id = (
                attempt.message.payload["task"],
                attempt.message.payload["id"],
            )
    return attempt.name if isinstance(attempt.name, str) else ""


def _is_early(message: Any, app: Any) -> bool:
    try:
        return timing.seconds_until(message.headers["eta"], app) > 0
    except ValueError, KeyError, TypeError:
        return False


def _replace_with_copy(message: Any, queue: str) -> None:
    """Put a message back in a quorum queue with its count of deliveries at zero."""
    copy, channel = Message.of(message, message.body), message.channel
    del copy.headers[DELIVERY_COUNT], copy.properties["delivery_info"]
    priority = copy.properties.pop("priority", None)
    prepared = channel.prepare_message(
        copy.body, priority, copy.content_type, copy.content_encoding, copy.headers, copy.properties
    )
    channel.basic_publish_confirm(prepared, exchange="", routing_key=queue)
    message.ack()
