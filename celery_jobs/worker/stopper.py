"""Stops the running jobs that someone has asked to stop, as `revoke(terminate=True)` would."""

import math
import time
from contextlib import suppress
from itertools import compress
from typing import Any

from celery.concurrency import solo, thread
from celery.worker import state

from celery_jobs import fleet
from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import CONTROL_TOPIC, FullStorage
from celery_jobs.worker.claims import Claims

#: Without a notification, it looks this often, and less often for each thousand running jobs.
LOOK_SECONDS = 1.0


def can_stop(pool: Any) -> bool:
    return not isinstance(pool, solo.TaskPool | thread.TaskPool)


class Stopper:
    """A source for the `Poller` of a worker's main thread."""

    next_tick = math.inf

    def __init__(self, claims: Claims, pool: Any, worker_id: str) -> None:
        self._claims, self._pool, self._worker_id = claims, pool, worker_id
        self._next_look = 0.0

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        if CONTROL_TOPIC in notified or (is_poll and time.monotonic() >= self._next_look):
            requests = {self._stop_name(one): one for one in state.active_requests.copy()}
            self._next_look = time.monotonic() + LOOK_SECONDS * (0.9 + len(requests) / 1000)
            if requests and not self._claims.health.is_down:
                with suppress(QueueUnavailable):
                    self._stop_those_asked_for(requests)
        return False

    def _stop_name(self, request: Any) -> str:
        attempt = request.attempt
        return fleet.stop_name(attempt.claim if attempt.record else (self._worker_id, request.id))

    def _stop_those_asked_for(self, requests: dict[str, Any]) -> None:
        if isinstance(storage := self._claims.storage, FullStorage):
            with self._claims.health.contact():
                asked = list(compress(requests, storage.get_values(list(requests))))
            for name in asked:
                requests[name].terminate(self._pool)
                with self._claims.health.contact():
                    storage.delete_value(name)  # A later task may have the same id.
