"""Sends events to the signals' receivers here, and to listeners in other processes."""

import json
import logging
import time
from collections.abc import Callable
from typing import Any

from celery_jobs import attempt_errors, events
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import FullStorage, Storage
from celery_jobs.storage.full import LISTENERS

logger = logging.getLogger(__name__)

TOPIC = "celery-jobs.events"
#: How long an answer to "does anyone listen?" is reused. A new listener waits this long.
RECHECK_SECONDS = 0.1
#: Counting a longer queue takes long enough to be worth reusing for a second.
EXACT_PENDING = 1000


class EventPublisher:
    def __init__(self, storage: Callable[[], Storage], keyring: Keyring) -> None:
        self._storage, self._keyring = storage, keyring
        self._listening, self._recheck_at = False, 0.0
        self._pending: dict[str, tuple[int, float]] = {}

    def is_listening(self) -> bool:
        if time.monotonic() >= self._recheck_at:
            try:
                self._listening, as_of = self._look()
                self._recheck_at = as_of + RECHECK_SECONDS
            except QueueUnavailable:  # Each further try could hold a job up for a whole timeout.
                self._listening, self._recheck_at = False, time.monotonic() + 30
        return self._listening

    def _look(self) -> tuple[bool, float]:
        if not isinstance(storage := self._storage(), FullStorage):
            return False, time.monotonic()
        if time.monotonic() >= storage.has_listeners[1] + RECHECK_SECONDS:
            storage.has_listeners = storage.get_values([LISTENERS]) != [None], time.monotonic()
        return storage.has_listeners

    def wants(self, signal: Any) -> bool:
        return bool(signal.receivers) or self.is_listening()

    def pending(self, queue: str) -> int:
        count, until = self._pending.get(queue, (0, 0.0))
        if count <= EXACT_PENDING or time.monotonic() > until:
            count = self._storage().count(queue)
            self._pending[queue] = count, time.monotonic() + 1
        return count

    def send(self, signal: Any, task: Any, make: Callable[[], dict[str, Any]]) -> None:
        """An event is news, not state: if the storage is down, it is not sent."""
        try:
            fields, storage = make(), self._storage()
            if signal.receivers:
                signal.send(sender=task, **readable(fields, self._keyring))
            if self.is_listening() and isinstance(storage, FullStorage):
                storage.publish(TOPIC, json.dumps({"type": signal.name, **fields}).encode())
        except QueueUnavailable as error:
            logger.warning("The event %s was not sent: %s", signal.name, error)

    def queue_empty(self, queue: str, processed: int) -> None:
        if self.wants(events.queue_empty):
            fields = {"queue": queue, "processed_count": processed}
            self.send(events.queue_empty, None, lambda: fields)


def readable(fields: dict[str, Any], keyring: Keyring) -> dict[str, Any]:
    """An error travels as its line of the job's errors, which is encrypted if the job is."""
    if "error" not in fields:
        return fields
    return {
        **fields,
        "error": str(next(attempt_errors.read(fields["error"], fields["id"], keyring), "")),
    }
