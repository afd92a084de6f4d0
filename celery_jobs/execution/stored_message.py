"""A claimed job as a kombu message, which is what Celery's consumer and request take."""

from collections.abc import Callable
from typing import Any

import kombu

from celery_jobs import codec
from celery_jobs.compression import decompress
from celery_jobs.errors import UnreadableMessage
from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.execution.outcome import decide
from celery_jobs.message import REDELIVERED_PROPERTY, Message
from celery_jobs.storage import Outcome, Record


class StoredMessage(kombu.Message):  # type: ignore[misc]
    #: Why its headers cannot be read.
    damage: UnreadableMessage | None = None
    _is_answered = False
    _payload: Any = None

    def __init__(
        self,
        record: Record,
        channel: Any = None,
        finish: Callable[[Record, Outcome], None] | None = None,
    ) -> None:
        """`finish` gets the outcome if a kombu consumer acknowledges or rejects the message."""
        self.record, self._finish = record, finish
        try:
            message = Message.unpack(record.message)
            if method := message.headers.pop("compression", None):  # kombu would set no limit.
                message = message._replace(body=decompress(message.body, method))
        except UnreadableMessage as error:
            message, self.damage = Message(None, None, {}, {}, record.message), error
        properties = message.properties
        stored = properties.pop("delivery_info", None)
        if not isinstance(stored, dict):
            stored = {"exchange": "", "routing_key": record.queue}
        # Only these: a retry takes each item of the route for an option, such as `link`.
        route = {
            "exchange": stored.get("exchange"),
            "routing_key": stored.get("routing_key"),
            "redelivered": record.lost > 0 or REDELIVERED_PROPERTY in properties,
        }
        content = message.content_type, message.content_encoding
        super().__init__(
            message.body, record.key, *content, route, properties, message.headers, channel=channel
        )

    def decode(self) -> Any:
        if self.accept is None:
            return super().decode()
        if self._payload is None:
            content = self.content_type, self.content_encoding
            self._payload = codec.loads(self.body, *content, self.accept)
        return self._payload

    payload = property(decode)

    # For kombu consumers other than a Celery worker, which reports a full outcome instead.

    @property
    def acknowledged(self) -> bool:
        return self._is_answered

    def ack(self, multiple: bool = False) -> None:
        self._end(Cause.RAN)

    def requeue(self) -> None:
        self._end(Cause.SKIPPED)

    def reject(self, requeue: bool = False) -> None:
        if requeue:
            self._end(Cause.SKIPPED)
        else:
            self._end(Cause.UNREADABLE, UnreadableMessage("Its consumer rejected it"))

    def _end(self, cause: Cause, error: Exception | None = None) -> None:
        self._is_answered = True
        if self._finish:
            self._finish(self.record, decide(Attempt.of(self.record), cause, error))
