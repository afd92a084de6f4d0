"""Tells Celery's autoscaler how much work there is, though the main process reserves no jobs."""

import time
from contextlib import suppress
from itertools import islice
from typing import Any

from celery.worker import state

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import require_full
from celery_jobs.worker.claims import Claims

SCALE_SECONDS = 0.25


class _StandIn:
    """The autoscaler counts reserved requests, so one of these goes among them for each job."""


class Autoscaling:
    def __init__(self, claims: Claims) -> None:
        #: Whether a child has started a job since the autoscaler was last asked.
        self.has_worked = False
        self._health, self._storage = claims.health, require_full(claims.storage, "Autoscaling")
        self._next_scaling = 0.0

    def scale_if_due(self, scaler: Any, queues: list[str], busy_children: int) -> None:
        if scaler is None or time.monotonic() < self._next_scaling or self._health.is_down:
            return
        self._next_scaling, most = time.monotonic() + SCALE_SECONDS, scaler.max_concurrency
        wanted = busy_children - len(state.active_requests)
        with suppress(QueueUnavailable), self._health.contact():
            for queue in queues:
                wanted += self._storage.next_due([queue]) == 0
                wanted += len(list(islice(self._storage.pending(queue, ["ready"]), most)))
        stand_ins = [_StandIn() for _ in range(min(wanted, most))]
        state.reserved_requests.update(stand_ins)
        try:
            # Celery 5.7 keeps its processes for longer if it is told of a request.
            is_active = (wanted or self.has_worked) and hasattr(scaler, "on_task_received")
            scaler.maybe_scale(*([True] if is_active else []))
        finally:
            state.reserved_requests.difference_update(stand_ins)
            self.has_worked = False
