"""Feeds a worker from the storage and from a stock broker, within one prefetch budget.

Jobs above priority 0 go ahead of the broker's messages, those at 0 take turns with them, and those
below 0 wait until the broker has nothing.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from celery_jobs.broker.importer import BrokerImporter
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.job import Job
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.fetcher import GATHER_SECONDS, Fetcher
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.window import Window

#: The silence after which the broker counts as empty, and how long it gets for its first message.
QUIET_SECONDS, STARTUP_SECONDS = 0.05, 0.5
#: RabbitMQ closes the channel of a consumer that leaves a message unacknowledged for too long.
MAX_INBOX_SECONDS, MAX_GATE_SECONDS = 1.0, 60.0
#: Where there is no event loop, the broker and the storage are looked at in turns of this length.
BLOCKING_TURN_SECONDS = 0.05
QUICK_SECONDS = 0.25


class BesideFeed(Fetcher):
    def __init__(self, runtime: Runtime, consumer: Any, handle: Callable[[Any], None]) -> None:
        claims = Claims.configured(runtime.lasting_storage, runtime.settings)
        super().__init__(Poller(claims), self._deliver_stored)
        self._runtime, self._consumer, self._handle = runtime, consumer, handle
        self._tasks = runtime.tasks
        self._is_amqp = consumer.connection.transport.driver_type == "amqp"
        self.inbox = _WakingInbox(runtime, claims, self)
        self._window = Window(consumer)
        #: Plain messages: those that wait for room, and those that Celery has.
        self._gated: deque[tuple[float, Any]] = deque()
        self._passed: list[Any] = []
        #: How many of them may go ahead of the storage's next claim.
        self._credit = 0
        self._quiet_at = time.monotonic() + STARTUP_SECONDS
        self._low_may_wait = False
        #: How many Jobs have been moved from the broker to the storage for the next claim.
        self._stored_ahead = 0

    def _deliver_stored(self, job: Any) -> None:
        self._handle(StoredMessage(job, self.claims))

    def receive(self, message: Any) -> None:
        """A message from the broker."""
        now = time.monotonic()
        self._quiet_at = now + QUIET_SECONDS
        if self._is_amqp:
            self.inbox.acks.note(message)
        headers = message.headers if isinstance(message.headers, dict) else {}
        name = headers.get("task")
        is_job = isinstance(name, str) and isinstance(self._tasks.get(name), Job)
        self._window.note(is_job)
        if is_job:
            wire = Message.of(message, message.body)
            self.inbox.adopt(message, self.inbox.job_for(wire, message, headers.get("id"), name))
        elif headers.get("eta"):  # Celery widens the prefetch for these.
            self._handle(message)
        elif self._gated or not self._may_pass():
            self._gated.append((now, message))
            self.poller.wake()
        else:
            self._pass(message)

    @property
    def is_contended(self) -> bool:
        return bool(self._gated) or (self.may_have_jobs and not self.claims.down)

    @property
    def wants_inbox(self) -> bool:
        """Whether the broker can send no more, and the next claim will have use for these."""
        waiting = len(self.inbox)
        return (
            self.budget + self._window.extra <= waiting <= self.batch_size.size - self._stored_ahead
        )

    @property
    def _is_quick(self) -> bool:
        recent = time.monotonic() - self._last_claim < QUICK_SECONDS
        return recent and self.may_read_ahead and self.batch_size.size > self.budget

    def _room(self) -> int:
        self._passed = [message for message in self._passed if not message.acknowledged]
        return super()._room() - len(self._passed)

    def _may_pass(self) -> bool:
        if self.may_have_jobs and self._credit <= 0 and not self.claims.down:
            return False
        return not self.claims.open or self._room() > 0

    def _pass(self, message: Any) -> None:
        if len(self._passed) > 2 * self.budget:
            self._room()
        self._passed.append(message)
        self._credit = max(0, self._credit - 1)
        self._handle(message)

    def turn(self, news: set[str], poll: bool) -> bool:
        consumer = self._consumer
        self.prefetch = consumer.initial_prefetch_count
        self.inbox.queues = consumer.task_consumer.queues if consumer.task_consumer else ()
        if (names := {queue.name for queue in self.inbox.queues}) != set(self.queues):
            self.queues, self.may_have_jobs = deque(names), True
        delivered, gated = super().turn(news, poll), self._gated
        if self._is_amqp and self._window.fit(self.budget, self._is_quick):
            while gated and len(gated) > self._room():
                gated.pop()[1].requeue()
        while gated and (self._may_pass() or time.monotonic() - gated[0][0] > MAX_GATE_SECONDS):
            self._pass(gated.popleft()[1])
            delivered = True
        if self.is_contended or self._low_may_wait or len(self.inbox):
            self.next_turn = min(self.next_turn, time.monotonic() + GATHER_SECONDS)
        return delivered

    def _refill(self, now: float) -> None:
        self.claims.prune()  # A worker that plain tasks keep busy makes no claim.
        room, inbox = self._room(), self.inbox
        ripe = (
            self._gated
            or self._passed
            or self._running_low()
            or now - self._last_claim > GATHER_SECONDS
        )
        ours = room > 0 and ripe and not (self.claimed or (self._gated and self._credit > 0))
        alone = not (self._gated or self._passed)
        limit = self._with_read_ahead(room) if ours and alone else room
        # What is not needed yet stays in the broker, where other workers and autoscalers see it.
        if len(inbox) and (ours or inbox.age > MAX_INBOX_SECONDS):
            self.may_have_jobs |= inbox.store(limit if ours and self.may_have_jobs else None) > 0
        elif self.wants_inbox:
            self._stored_ahead += inbox.store()
            self.may_have_jobs = True
        idle = now >= self._quiet_at and not (self._gated or self._passed or len(inbox))
        self.may_have_jobs |= idle and self._low_may_wait
        if ours and self.may_have_jobs and self.queues:
            jobs, self._stored_ahead = self._claim(limit, -MAX_PRIORITY if idle else 0), 0
            self._low_may_wait = not idle
            self._credit = min(self.budget, self._credit + sum(job.priority <= 0 for job in jobs))
        elif not self.claims.open:
            self.claims.flush()

    def close(self) -> None:
        super().close()
        self.poller.close()

    def blocking(self, connection: Any) -> Any:
        return _BothSources(connection, self.poller)


class _WakingInbox(BrokerImporter):
    def __init__(self, runtime: Runtime, claims: Claims, fetcher: BesideFeed) -> None:
        super().__init__(runtime, claims)
        self._fetcher = fetcher

    def adopt(self, message: Any, job: NewJob) -> None:
        super().adopt(message, job)
        if len(self) == 1 or self._fetcher.wants_inbox:
            self._fetcher.poller.wake()

    def on_broker_end(self) -> None:
        if self._fetcher.is_contended:
            self._fetcher.poller.wake()


class _BothSources:
    """Stands in for the broker's connection in Celery's blocking loop."""

    def __init__(self, connection: Any, poller: Poller) -> None:
        self._connection, self._poller = connection, poller

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def drain_events(self, timeout: float | None = None) -> None:
        busy = self._poller.wait(0) or bool(self._poller.claims.open)
        self._connection.drain_events(timeout=0.001 if busy else BLOCKING_TURN_SECONDS)
