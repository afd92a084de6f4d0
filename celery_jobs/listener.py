"""`jobs.listen()`: the events of every worker, in another process."""

import json
import math
import time
from collections import deque
from dataclasses import dataclass

from celery_jobs import event_publisher
from celery_jobs.errors import QueueUnavailable
from celery_jobs.runtime import Runtime
from celery_jobs.storage import require_full
from celery_jobs.storage.full import LISTENERS
from celery_jobs.worker.health import StorageHealth
from celery_jobs.worker.poller import Poller

#: Workers go on sending events for this long after the last listener has stopped reading.
LINGER_SECONDS = 30.0


@dataclass(frozen=True)
class Event:
    """The fields that its signal lacks are None."""

    #: "job_processing", "job_completed", "job_failed" or "queue_empty"
    type: str
    queue: str
    id: str | None = None
    name: str | None = None
    attempt: int | None = None
    duration_ms: float | None = None
    pending: int | None = None
    error: str | None = None
    will_retry: bool | None = None
    attempts: int | None = None
    processed_count: int | None = None


class Listener:
    """An iterator of the events from its creation on. Close it, or use it in a `with`."""

    def __init__(self, runtime: Runtime, timeout: float | None) -> None:
        self._storage = storage = require_full(runtime.storage, "listen()")
        self._keyring = runtime.settings.keyring
        self._timeout, self.next_tick = timeout, math.inf
        self._events: deque[Event] = deque()
        self._cursor = storage.read_published(event_publisher.TOPIC, None)[0]
        self._renew_at = 0.0
        self._announce()
        time.sleep(event_publisher.RECHECK_SECONDS)  # By then, every worker will ask again.
        self._health = StorageHealth(storage)
        self._poller: Poller | None = Poller(storage, self._health)
        self._poller.sources.append(self)

    def _announce(self) -> None:
        if time.monotonic() >= self._renew_at:
            self._storage.set_value(LISTENERS, b"1", LINGER_SECONDS)
            self._renew_at = time.monotonic() + LINGER_SECONDS / 6

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        try:
            self._announce()
            if is_poll or event_publisher.TOPIC in notified or self.next_tick == 0:
                self._cursor, messages = self._storage.read_published(
                    event_publisher.TOPIC, self._cursor
                )
                self.next_tick = 0 if messages else math.inf
                for message in messages:
                    fields = event_publisher.readable(json.loads(message), self._keyring)
                    known = fields.keys() & Event.__dataclass_fields__.keys()
                    self._events.append(Event(**{name: fields[name] for name in known}))
        except QueueUnavailable:
            self.next_tick = math.inf  # The next poll tries again.
        return bool(self._events)

    def get(self, timeout: float | None = None) -> Event | None:
        """The next event, or None after `timeout` seconds without one."""
        if self._poller and (self._events or self._poller.wait(timeout)):
            self._announce()
            return self._events.popleft()
        return None

    def __iter__(self) -> Listener:
        return self

    def __next__(self) -> Event:
        if event := self.get(self._timeout):
            return event
        self.close()
        raise StopIteration

    def close(self) -> None:
        if poller := vars(self).get("_poller"):
            self._poller = None
            poller.sources.clear()
            poller.close()
            self._health.close()

    __del__ = close

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
