"""The channel of the `jobs` transport.

Tasks, and whatever else is sent to last, become rows in the storage. Control messages and events
are notices: each is posted once, and every connection matches it against its own bindings.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kombu
from amqp.protocol import queue_declare_ok_t
from kombu.transport.base import StdChannel
from kombu.utils.encoding import ensure_bytes
from kombu.utils.uuid import uuid

from celery_jobs import parsing, routing
from celery_jobs.errors import NotListable, QueueUnavailable, UnreadableMessage
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.message import Message
from celery_jobs.storage import FullStorage, Record, Storage
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.fetcher import Fetcher

TRANSIENT = 1


class Channel(StdChannel):  # type: ignore[misc]
    def __init__(self, transport: Any) -> None:
        self.connection = transport
        self.storage: Storage = transport.storage
        self.events: defaultdict[str, set[Any]] = defaultdict(set)
        self.closed = False
        self.next_turn = math.inf
        self.fetcher: Fetcher | None = None
        self._prefetch = 0
        #: By queue: its consumer's tag and callback, and whether it acknowledges nothing.
        self._consumers: dict[str, tuple[str, Callable[[Any], None], bool]] = {}
        self._notices: deque[tuple[str, Message]] = deque()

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
        if (exchange, kind, key) in transport.bindings[queue]:
            return
        if queue not in transport.transient and durable:
            routing.save_binding(self.storage, exchange, kind, key, queue)
        if isinstance(self.storage, FullStorage):
            transport.cursors[queue, exchange] = self.storage.read_published(exchange, None)[0]
        transport.bindings[queue].add((exchange, kind, key))

    def queue_delete(self, queue: str, if_empty: bool = False, **_: Any) -> None:
        self.after_reply_message_received(queue)
        if queue not in self.connection.transient and not if_empty:
            self.queue_purge(queue)

    def after_reply_message_received(self, queue: str) -> None:
        self.connection.bindings.pop(queue, None)

    def queue_purge(self, queue: str, **_: Any) -> int:
        if not isinstance(self.storage, FullStorage):
            raise NotListable(f"{type(self.storage).__name__} cannot purge: it is not FullStorage")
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
        wire = message.routed(exchange, routing_key, properties, priority)
        kind, durable = self.connection.exchanges.get(exchange, (None, True))
        lasting = is_task or (durable and properties.get("delivery_mode") != TRANSIENT)
        if queues := (lasting or not exchange) and routing.destinations(
            exchange, routing_key, storage=self.storage
        ):
            app = self.connection.app
            self.storage.push([wire.job(parsing.label("queue", q), priority, app) for q in queues])
        elif is_task and not (self._is_broadcast(exchange, kind)):
            raise routing.unroutable(exchange, routing_key)
        elif isinstance(self.storage, FullStorage):
            self.storage.publish(exchange, wire.pack())

    def _is_broadcast(self, exchange: str, kind: str | None) -> bool:
        app = self.connection.app
        declared = [queue.exchange for queue in app.amqp.queues.values()] if app else []
        kinds = {kind, *(one.type for one in declared if one and one.name == exchange)}
        return "fanout" in kinds and isinstance(self.storage, FullStorage)

    # Consuming

    def basic_qos(self, prefetch_size: int = 0, prefetch_count: int = 0, *_: Any) -> None:
        self._prefetch = prefetch_count
        if self.fetcher:
            self.fetcher.prefetch = prefetch_count
            self.fetcher.poller.wake()

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callable[[Any], None], consumer_tag: str, **_: Any
    ) -> None:
        poller = self.connection.poller
        self._consumers[queue] = consumer_tag, callback, no_ack
        if self not in poller.sources:
            poller.sources.append(self)
        if not (no_ack and queue in self.connection.transient):
            self.open_fetcher().add_queue(queue)
        self.next_turn = 0.0
        poller.wake()

    def open_fetcher(self, kind: Callable[..., Fetcher] = Fetcher) -> Fetcher:
        if self.fetcher is None:
            self.fetcher = kind(self.connection.poller, self._deliver)
            self.fetcher.prefetch = self._prefetch
        return self.fetcher

    def basic_cancel(self, consumer_tag: str) -> None:
        for queue in [q for q, (tag, *_) in self._consumers.items() if tag == consumer_tag]:
            del self._consumers[queue]
            if self.fetcher and queue in self.fetcher.queues:
                self.fetcher.queues.remove(queue)

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> StoredMessage | None:
        claims = self.connection.claims
        for job in claims.take([queue], 1, -MAX_PRIORITY, reap=True):
            message = StoredMessage(job, claims, self)
            if no_ack:
                message.ack()
            return message
        return None

    def _deliver(self, job: Record) -> None:
        message = StoredMessage(job, self.connection.claims, self)
        if job.queue not in self._consumers:
            message.requeue()
            return
        _, callback, no_ack = self._consumers[job.queue]
        if no_ack:
            message.ack()
        callback(message)

    def turn(self, news: set[str], poll: bool) -> bool:
        """Deliver one notice. Callers of `drain_events` count on one message per call."""
        if news or poll or self.next_turn <= time.monotonic():
            everywhere, self.next_turn = poll or self.next_turn == 0, math.inf
            if isinstance(self.storage, FullStorage) and not self.connection.claims.down:
                with suppress(QueueUnavailable):
                    self._read_notices(self.storage, None if everywhere else news)
        while self._notices:
            queue, wire = self._notices.popleft()
            if queue in self._consumers:
                if self._notices:
                    self.connection.poller.wake()
                if queue.endswith(".pidbox"):
                    self.connection.poller.on_command()
                self._consumers[queue][1](self._notice(wire))
                return True
        return False

    def _read_notices(self, board: FullStorage, only: set[str] | None) -> None:
        transport = self.connection
        for queue, (_, _, no_ack) in self._consumers.items():
            if not (no_ack or queue in transport.transient):
                continue
            bindings = transport.bindings[queue]
            for exchange in {name for name, *_ in bindings if only is None or name in only}:
                with transport.claims.contact():
                    cursor, notices = board.read_published(
                        exchange, transport.cursors[queue, exchange]
                    )
                transport.cursors[queue, exchange] = cursor
                if notices:
                    self.next_turn = 0.0  # There may be more than one read returns.
                for notice in notices:
                    with suppress(UnreadableMessage):
                        wire = Message.unpack(notice)
                        sent = wire.properties["delivery_info"]["routing_key"] or ""
                        if any(
                            name == exchange and routing.matches(kind, key, sent)
                            for name, kind, key in bindings
                        ):
                            self._notices.append((queue, wire))

    def _notice(self, wire: Message) -> Any:
        route = wire.properties.pop("delivery_info")
        return kombu.Message(**wire._asdict(), delivery_info=route, channel=self)

    def basic_ack(self, delivery_tag: Any, multiple: bool = False) -> None:
        """A notice needs none, and a stored message settles its own claim."""

    def basic_reject(self, delivery_tag: Any, requeue: bool = False) -> None:
        """As `basic_ack`."""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._consumers.clear()
            if self.fetcher:
                self.fetcher.close()
            self.connection.close_channel(self)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
