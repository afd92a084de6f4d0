"""A claimed job as a kombu message."""

from typing import Any

import kombu

from celery_jobs import attempt_errors, codec
from celery_jobs.compression import decompress
from celery_jobs.errors import UnreadableMessage
from celery_jobs.execution.outcome import COMPLETED, SKIPPED, Ending, outcome_of
from celery_jobs.flow.engine import Finished
from celery_jobs.message import REDELIVERED_PROPERTY, Message
from celery_jobs.storage import Record
from celery_jobs.worker.claims import Claims


class StoredMessage(kombu.Message):  # type: ignore[misc]
    _decoded_cache: Any
    damage: UnreadableMessage | None = None

    def __init__(self, job: Record, claims: Claims, channel: Any = None) -> None:
        self.job, self.claims = job, claims
        try:
            wire = Message.unpack(job.message)
            if method := wire.headers.pop("compression", None):  # kombu would set no limit.
                wire = wire._replace(body=decompress(wire.body, method))
        except UnreadableMessage as error:
            wire, self.damage = Message(None, None, {}, {}, job.message), error
        stored, route = wire.properties.pop("delivery_info", None), dict[str, Any]()
        if not isinstance(stored, dict):
            stored = {"exchange": "", "routing_key": job.queue}
        # Only these: a retry takes each item of the route for an option, such as `link`.
        route["exchange"], route["routing_key"] = stored.get("exchange"), stored.get("routing_key")
        route["redelivered"] = job.lost > 0 or REDELIVERED_PROPERTY in wire.properties
        fields = wire.body, job.key, wire.content_type, wire.content_encoding, route
        super().__init__(*fields, wire.properties, wire.headers, channel=channel)

    def decode(self) -> Any:
        if self.accept is None or self._decoded_cache:
            return super().decode()
        body = codec.loads(self.body, self.content_type, self.content_encoding, self.accept)
        self._decoded_cache = body
        return body

    # For consumers other than Celery's own strategy, which reports a full ending instead.

    def ack(self, multiple: bool = False) -> None:
        self._end("ACK", COMPLETED)

    def requeue(self) -> None:
        self._end("REQUEUED", SKIPPED)

    def reject(self, requeue: bool = False) -> None:
        error = attempt_errors.entry(
            UnreadableMessage("Its consumer rejected it"), self.job.id, None
        )
        self._end("REJECTED", SKIPPED if requeue else Ending("refused", error))

    def _end(self, state: str, ending: Ending) -> None:
        self._state = state
        job, outcome = self.job, outcome_of(self.job, ending)
        tied = Finished(job, outcome, ending.fate, False) if job.ties or job.line else None
        self.claims.settle(outcome, tied)
