"""The channel of the `jobs` transport.

Tasks, and whatever else is sent to last, become jobs in the storage. Control messages and events
are broadcasts.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import kombu
from amqp.protocol import queue_declare_ok_t
from kombu.transport.base import StdChannel
from kombu.utils.encoding import ensure_bytes
from kombu.utils.uuid import uuid

from celery_jobs import parsing, routing
from celery_jobs.errors import NotListable, QueueUnavailable
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.message import Message
from celery_jobs.storage import FullStorage, Record, Storage
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.prefetch import PrefetchBudget

TRANSIENT = 1


class _Consumer(NamedTuple):
    tag: str
    callback: Callable[[Any], None]
    no_ack: bool


class Channel(StdChannel):  # type: ignore[misc]
    budget: PrefetchBudget

    def __init__(self, transport: Any) -> None:
        self.connection = transport
        self.storage: Storage = transport.storage
        self.events: defaultdict[str, set[Any]] = defaultdict(set)
        self.closed = False
        self.next_tick = math.inf
        self._fetcher: Fetcher | None = None
        self._is_lent = False
        self._prefetch = 0
        #: By queue.
        self._consumers: dict[str, _Consumer] = {}
        self._broadcasts: deque[tuple[str, Message]] = deque()

    # Declarations

    def exchange_declare(
        self, exchange: str, type: str = "direct", durable: bool = False, **_: Any
    ) -> None:
        self.connection.exchanges.setdefault(exchange, (type or "direct", durable))

    def queue_declare(self, queue: str = "", passive: bool = False, **options: Any) -> Any:
        queue = queue or f"amq.gen-{uuid()}"
        if options.get("auto_delete") or options.get("exclusive"):
            self.connection.transient.add(queue)
        # Counting takes a while on a long queue, and only a passive declaration is made for it.
        return queue_declare_ok_t(queue, self.storage.count(queue) if passive else 0, 0)

    def queue_bind(self, queue: str, exchange: str, routing_key: str = "", **_: Any) -> None:
        transport, key = self.connection, routing_key or ""
        kind, durable = transport.exchanges.get(exchange, ("direct", True))
        if transport.subscriptions:
            is_lasting = queue not in transport.transient and durable
            can_wait = is_lasting and transport.is_starting_worker
            transport.subscriptions.add(queue, exchange, kind, key, from_now=not can_wait)
            if is_lasting:
                transport.saved_bindings.add(exchange, kind, key, queue)
                if not can_wait:
                    transport.saved_bindings.save()

    def queue_delete(self, queue: str, if_empty: bool = False, **_: Any) -> None:
        self.after_reply_message_received(queue)
        if queue not in self.connection.transient and not if_empty:
            self.queue_purge(queue)

    def after_reply_message_received(self, queue: str) -> None:
        if self.connection.subscriptions:
            self.connection.subscriptions.remove(queue)

    def queue_purge(self, queue: str, **_: Any) -> int:
        if not isinstance(self.storage, FullStorage):
            raise NotListable(f"{type(self.storage).__name__} cannot list its jobs to purge them")
        return self.storage.purge(queue)

    # Publishing

    def prepare_message(
        self,
        body: Any,
        priority: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        headers: dict[str, Any] | None = None,
        properties: dict[str, Any] | None = None,
    ) -> Message:
        properties = {**(properties or {}), "priority": priority or 0}
        return Message(
            content_type, content_encoding, headers or {}, properties, ensure_bytes(body)
        )

    def basic_publish(self, message: Message, exchange: str, routing_key: str, **_: Any) -> None:
        properties, is_task = message.properties, "task" in message.headers
        priority = parsing.integer("priority", properties["priority"], -MAX_PRIORITY, MAX_PRIORITY)
        routed = message.routed(exchange, routing_key, properties, priority)
        kind, durable = self.connection.exchanges.get(exchange, (None, True))
        is_lasting = is_task or (durable and properties.get("delivery_mode") != TRANSIENT)
        if queues := (is_lasting or not exchange) and routing.destinations(
            exchange, routing_key, storage=self.storage
        ):
            app = self.connection.app
            self.storage.push(
                [routed.job(parsing.label("queue", q), priority, app) for q in queues]
            )
        elif is_task and not (self.connection.subscriptions and self._is_fanout(exchange, kind)):
            raise routing.unroutable(exchange, routing_key)
        elif isinstance(self.storage, FullStorage):
            self.storage.publish(exchange, routed.pack())

    def _is_fanout(self, exchange: str, kind: str | None) -> bool:
        app = self.connection.app
        declared = [queue.exchange for queue in app.amqp.queues.values()] if app else []
        return "fanout" in {kind, *(one.type for one in declared if one and one.name == exchange)}

    # Consuming

    def basic_qos(self, prefetch_size: int = 0, prefetch_count: int = 0, *_: Any) -> None:
        self._prefetch = prefetch_count
        if self._fetcher:
            self.budget.prefetch = prefetch_count
            self._fetcher.wake()

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callable[[Any], None], consumer_tag: str, **_: Any
    ) -> None:
        poller = self.connection.poller
        self._consumers[queue] = _Consumer(consumer_tag, callback, no_ack)
        if self not in poller.sources:
            poller.sources.append(self)
        if not (no_ack and queue in self.connection.transient):
            fetcher = self._open_fetcher()
            fetcher.set_queues([*fetcher.queues, queue])
        self.next_tick = 0.0
        poller.wake()

    def _open_fetcher(self) -> Fetcher:
        if self._fetcher is None:
            poller = self.connection.poller
            self._fetcher = Fetcher(self.connection.claims, self._deliver, poller.wake)
            self._fetcher.budget = self.budget = PrefetchBudget(self._fetcher)
            self.budget.prefetch = self._prefetch
            poller.sources.append(self._fetcher)
        return self._fetcher

    def lend_to_worker(self) -> Fetcher:
        """A Celery worker takes the claimed jobs itself, and has a maintenance loop of its own."""
        self._is_lent, self.connection.is_starting_worker = True, False
        if self.connection.subscriptions:
            self.connection.saved_bindings.save()
        return self._open_fetcher()

    def basic_cancel(self, consumer_tag: str) -> None:
        self._consumers = {q: one for q, one in self._consumers.items() if one.tag != consumer_tag}
        if fetcher := self._fetcher:
            fetcher.set_queues(queue for queue in fetcher.queues if queue in self._consumers)
            for job in fetcher.claimed:
                if job.queue not in self._consumers:
                    fetcher.claims.give_back(job)

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> StoredMessage | None:
        self.connection.reap()
        jobs = self.connection.claims.take([queue], 1, -MAX_PRIORITY)
        return self._message_of(jobs[0], no_ack) if jobs else None

    def _deliver(self, job: Record) -> None:
        consumer = self._consumers[job.queue]
        consumer.callback(self._message_of(job, consumer.no_ack))

    def _message_of(self, job: Record, no_ack: bool) -> StoredMessage:
        message = StoredMessage(job, self, self.connection.claims.finish)
        if no_ack:
            message.ack()
        return message

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        """Deliver one broadcast. Callers of `drain_events` count on one message per call."""
        transport = self.connection
        is_due = notified or is_poll or self.next_tick <= time.monotonic()
        if is_due:
            everywhere, self.next_tick = is_poll or self.next_tick == 0, math.inf
            if not transport.claims.health.is_down:
                with suppress(QueueUnavailable):
                    self._read_broadcasts(None if everywhere else notified)
                    if is_poll and self._fetcher:
                        self._maintain()
        while self._broadcasts:
            queue, message = self._broadcasts.popleft()
            if consumer := self._consumers.get(queue):
                if self._broadcasts:
                    transport.poller.wake()
                if queue.endswith(".pidbox"):
                    transport.poller.on_command()
                route = message.properties.pop("delivery_info")
                consumer.callback(
                    kombu.Message(**message._asdict(), delivery_info=route, channel=self)
                )
                return True
        return False

    def _maintain(self) -> None:
        transport = self.connection
        if transport.subscriptions:
            with transport.claims.health.contact():
                transport.saved_bindings.restore_if_lost()
        if not self._is_lent:
            transport.reap()

    def _read_broadcasts(self, exchanges: set[str] | None) -> None:
        transport = self.connection
        for queue, consumer in self._consumers.items():
            if transport.subscriptions and (consumer.no_ack or queue in transport.transient):
                with transport.claims.health.contact():
                    for message in transport.subscriptions.read(queue, exchanges):
                        self.next_tick = 0.0  # There may be more than one read returns.
                        if message:
                            self._broadcasts.append((queue, message))

    def basic_ack(self, delivery_tag: Any, multiple: bool = False) -> None:
        """A broadcast needs none, and a stored message ends its own claim."""

    def basic_reject(self, delivery_tag: Any, requeue: bool = False) -> None:
        """As `basic_ack`."""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._consumers.clear()
            if self._fetcher:
                self._fetcher.close()
            self.connection.forget(self, self._fetcher)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
