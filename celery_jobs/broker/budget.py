"""Shares a worker's prefetch between the storage and a stock broker.

Jobs above priority 0 go ahead of the broker's messages, those at 0 take turns with them, and those
below 0 wait until the broker has nothing.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from celery_jobs.broker.importer import BrokerImporter
from celery_jobs.definition.retries import is_job
from celery_jobs.errors import QueueUnavailable
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.prefetch import GATHER_SECONDS, PrefetchBudget

#: The silence after which the broker counts as empty, and how long it gets for its first message.
QUIET_SECONDS, STARTUP_SECONDS = 0.05, 0.5
#: RabbitMQ closes the channel of a consumer that leaves a message unacknowledged for too long.
MAX_HELD_SECONDS = 60.0
#: The pause after a failed import. A full Redis refuses imports until workers have drained it.
IMPORT_PAUSE_SECONDS = 1.0
#: Where there is no event loop, the broker and the storage are looked at in turns of this length.
BLOCKING_TURN_SECONDS = 0.05


class SharedBudget(PrefetchBudget):
    def __init__(self, runtime: Runtime, consumer: Any, deliver: Callable[[Any], None]) -> None:
        """`deliver` hands a plain task's message to Celery's `consumer`."""
        claims = Claims(runtime.lasting_storage, runtime.settings)
        self.poller = Poller(claims.storage, claims.health)
        self.fetcher = Fetcher(claims, wake=self.poller.wake)
        super().__init__(self.fetcher)
        self.fetcher.budget = self
        self.poller.sources.append(self)
        self.importer = BrokerImporter(runtime, claims, self._queues, self._on_broker_change)
        self.next_tick = self._import_from = 0.0
        self._tasks, self._consumer, self._deliver = runtime.tasks, consumer, deliver
        #: Plain messages: those that wait here for room, with their arrival, and those in Celery.
        self._held: deque[tuple[float, Any]] = deque()
        self._passed: list[Any] = []
        #: How many of them may go ahead of the storage's next claim.
        self._credit = 0
        self._quiet_at = time.monotonic() + STARTUP_SECONDS
        #: Whether the last claim left out the jobs below priority 0.
        self._has_skipped_low = False

    def run_beside(self, connection: Any, hub: Any) -> Any:
        """Join Celery's loop. Return the connection that the loop is to use."""
        if hub is None:
            return _BothSources(connection, self.poller, self._claims)
        self.poller.attach(hub)
        return connection

    def close(self) -> None:
        self.fetcher.close()
        self.poller.close()

    # The broker's side

    def _queues(self) -> list[Any]:
        consumer = self._consumer.task_consumer
        return list(consumer.queues) if consumer else []

    def receive(self, message: Any) -> None:
        now = time.monotonic()
        self._quiet_at = now + QUIET_SECONDS
        headers = message.headers if isinstance(message.headers, dict) else {}
        if isinstance(name := headers.get("task"), str) and is_job(self._tasks.get(name)):
            self.importer.add(message)
        elif headers.get("eta"):  # Celery widens the prefetch for these.
            self._deliver(message)
        elif self._held or not self._may_pass():
            self._held.append((now, message))
            self.poller.wake()
        else:
            self._pass(message)

    @property
    def _storage_may_have_jobs(self) -> bool:
        return self.fetcher.may_have_jobs and not self._claims.health.is_down

    def _on_broker_change(self) -> None:
        if self._held or self.importer.waiting or self._storage_may_have_jobs:
            self.poller.wake()

    def _may_pass(self) -> bool:
        if self._storage_may_have_jobs and self._credit <= 0:
            return False
        return not self._claims.open or self.room() > 0

    def _pass(self, message: Any) -> None:
        if len(self._passed) > 2 * self.size:
            self._forget_acknowledged()
        self._passed.append(message)
        self._credit = max(0, self._credit - 1)
        self._deliver(message)

    def _forget_acknowledged(self) -> None:
        self._passed = [message for message in self._passed if not message.acknowledged]

    # The storage's side

    def room(self) -> int:
        self._forget_acknowledged()
        return super().room() - len(self._passed)

    def _is_broker_idle(self) -> bool:
        self._forget_acknowledged()
        is_busy = self._held or self._passed or self.importer.waiting
        return not is_busy and time.monotonic() >= self._quiet_at

    def wanted(self) -> int:
        self.min_priority = -MAX_PRIORITY if self._is_broker_idle() else 0
        if self._held and self._credit > 0:
            return 0
        return self.room() if self._held or self._passed else super().wanted()

    def note_claim(self, jobs: list[Record]) -> None:
        self._has_skipped_low = self.min_priority == 0
        self._credit = min(self.size, self._credit + sum(job.priority <= 0 for job in jobs))

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        consumer, fetcher, held = self._consumer, self.fetcher, self._held
        self.prefetch = consumer.initial_prefetch_count
        fetcher.set_queues(queue.name for queue in self._queues())
        if not self._claims.health.is_down and time.monotonic() >= self._import_from:
            try:
                fetcher.may_have_jobs |= self.importer.store() > 0
            except QueueUnavailable:
                self._import_from = time.monotonic() + IMPORT_PAUSE_SECONDS
        fetcher.may_have_jobs |= self._has_skipped_low and self._is_broker_idle()
        delivered = fetcher.tick(notified, is_poll)
        while held and (self._may_pass() or time.monotonic() - held[0][0] > MAX_HELD_SECONDS):
            self._pass(held.popleft()[1])
            delivered = True
        self.next_tick = fetcher.next_tick
        if held or self._storage_may_have_jobs or self._has_skipped_low or self.importer.waiting:
            self.next_tick = min(self.next_tick, time.monotonic() + GATHER_SECONDS)
        return delivered


class _BothSources:
    """Stands in for the broker's connection in Celery's blocking loop."""

    def __init__(self, connection: Any, poller: Poller, claims: Claims) -> None:
        self._connection, self._poller, self._claims = connection, poller, claims

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def drain_events(self, timeout: float | None = None) -> None:
        is_busy = self._poller.wait(0) or bool(self._claims.open)
        self._connection.drain_events(timeout=0.001 if is_busy else BLOCKING_TURN_SECONDS)
