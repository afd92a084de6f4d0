"""A claimed job as a kombu message."""

from typing import Any

import kombu

from celery_jobs.errors import UnreadableMessage
from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.finish import COMPLETED, SKIPPED, Ending, outcome_of
from celery_jobs.storage import Record
from celery_jobs.transport.claims import Claims
from celery_jobs.transport.wire import Wire


class StoredMessage(kombu.Message):  # type: ignore[misc]
    def __init__(self, job: Record, claims: Claims, channel: Any = None) -> None:
        self.job, self.claims = job, claims
        self.damage: UnreadableMessage | None = None
        try:
            wire = Wire.unpack(job.message)
        except UnreadableMessage as error:
            wire, self.damage = Wire(None, None, {}, {}, job.message), error
        route = wire.properties.pop("delivery_info", None)
        if not isinstance(route, dict):
            route = {"exchange": "", "routing_key": job.queue}
        route["redelivered"] = job.lost > 0
        super().__init__(
            body=wire.body,
            delivery_tag=job.key,
            content_type=wire.content_type,
            content_encoding=wire.content_encoding,
            delivery_info=route,
            properties=wire.properties,
            headers=wire.headers,
            channel=channel,
        )

    # For consumers other than Celery's own strategy, which reports a full ending instead.

    def ack(self, multiple: bool = False) -> None:
        self._end("ACK", COMPLETED)

    def requeue(self) -> None:
        self._end("REQUEUED", SKIPPED)

    def reject(self, requeue: bool = False) -> None:
        error = history.entry(UnreadableMessage("Its consumer rejected it"), self.job.id, None)
        self._end("REJECTED", SKIPPED if requeue else Ending("refused", error))

    def _end(self, state: str, ending: Ending) -> None:
        self._state = state
        self.claims.settle(outcome_of(self.job, ending))
