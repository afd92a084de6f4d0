"""Publishes Jobs to a stock broker, and waits, for a limited time, until it has them."""

import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kombu.exceptions import EncodeError, OperationalError

from celery_jobs import routing
from celery_jobs.errors import ConfigurationError, PayloadTooLarge, QueueUnavailable
from celery_jobs.message import HISTORY_HEADER, Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob

MAX_IDLE_CONNECTIONS = 10
PERSISTENT = 2
#: Asking again cannot help: access refused, precondition failed, frame error, not allowed.
_REFUSALS = (403, 406, 501, 530)


@contextmanager
def as_unavailable(connection: Any) -> Iterator[None]:
    errors = (OSError, OperationalError, *connection.connection_errors, *connection.channel_errors)
    try:
        yield
    except QueueUnavailable:
        raise
    except struct.error as error:
        raise EncodeError(
            f"AMQP cannot carry an id or name of over 255 bytes, or a number this large: {error}"
        ) from None
    except errors as error:
        code = getattr(error, "reply_code", None) or getattr(error.__cause__, "reply_code", None)
        if code in _REFUSALS and re.search("larger than|frame_too_large", str(error)):
            raise PayloadTooLarge(f"RabbitMQ refuses a message of this size: {error}") from None
        if code in _REFUSALS:
            raise ConfigurationError(
                f"RabbitMQ refuses the broker URL or the queue's settings: {error}"
            ) from None
        raise QueueUnavailable(f"The broker is unavailable: {error!r}") from error


class Outlet:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle: list[_Line] = []
        self._pid = os.getpid()

    @classmethod
    def of(cls, runtime: Runtime) -> "Outlet":
        outlet: Outlet = vars(runtime).get("outlet") or vars(runtime).setdefault(
            "outlet", cls(runtime)
        )
        return outlet

    def push(self, jobs: Sequence[NewJob]) -> None:
        if self._pid != os.getpid():
            self._inherited, self._idle, self._pid = self._idle, [], os.getpid()
        line = self._take()
        try:
            with as_unavailable(line.connection):
                line.publish(jobs)
        except BaseException:
            line.drop()
            raise
        if len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(line)
        else:
            line.drop()

    def _take(self) -> "_Line":
        with suppress(IndexError):
            while (line := self._idle.pop()).has_hung_up():
                line.drop()
            return line
        return _Line(self._runtime)


class _Line:
    def __init__(self, runtime: Runtime) -> None:
        self._app, self._timeout = runtime.app, runtime.settings.dispatch_timeout
        names = ("read_timeout", "write_timeout", "socket_timeout", "socket_connect_timeout")
        # Confirmations are counted here instead, so that many can be awaited at once.
        options = {**dict.fromkeys(names, self._timeout), "confirm_publish": False}
        configured = self._app.connection_for_write()
        if configured.get_transport_cls().driver_type == "sql":
            options = {}  # kombu would pass them to SQLAlchemy, which refuses them.
        self._hosts = len(configured.alt) or 1
        self.connection = self._app.connection_for_write(
            connect_timeout=self._timeout / self._hosts, transport_options=options
        )
        self._is_amqp = self.connection.transport.driver_type == "amqp"
        self._producer: Any = None
        self._sent = 0
        self._unconfirmed: set[int] = set()
        self._last_used = 0.0

    def has_hung_up(self) -> bool:
        if not self._is_amqp or time.monotonic() - self._last_used < 0.05:
            return False
        try:
            self.connection.drain_events(timeout=0)
        except (TimeoutError, BlockingIOError):
            return False
        except Exception:
            return True
        return False

    def publish(self, jobs: Sequence[NewJob]) -> None:
        if self._producer is None:
            self._open()
        for job in jobs:
            wire = Message.unpack(job.message)
            properties = {
                **wire.properties,
                **wire.properties["delivery_info"],
                "delivery_mode": PERSISTENT,
            }
            del properties["delivery_info"]
            if job.errors:
                wire.headers[HISTORY_HEADER] = job.errors
            queue = self._app.amqp.queues.get(job.queue)
            self._producer.publish(
                wire.body,
                declare=[queue] if queue else [],
                mandatory=self._is_amqp,
                timeout=self._timeout,
                **wire.publish_options(),
                **properties,
            )
            self._sent += 1
            if self._is_amqp:
                self._unconfirmed.add(self._sent)
        while self._unconfirmed:
            self.connection.drain_events(timeout=self._timeout)
        self._last_used = time.monotonic()

    def connect(self) -> None:
        """It tries each of the broker's failover URLs once."""
        self.connection.ensure_connection(
            max_retries=self._hosts - 1, interval_start=0, interval_step=0
        )

    def _open(self) -> None:
        self.connect()
        channel = self.connection.default_channel
        self._producer = self._app.amqp.Producer(channel, auto_declare=False)
        if self._is_amqp:
            channel.confirm_select()
            channel.events["basic_ack"].add(self._on_confirm)
            channel.events["basic_nack"].add(self._on_refusal)
            channel.events["basic_return"].add(self._on_return)

    def _on_confirm(self, tag: int, multiple: bool) -> None:
        self._unconfirmed -= {n for n in self._unconfirmed if n <= tag} if multiple else {tag}

    def _on_refusal(self, *_: Any) -> None:
        raise QueueUnavailable("RabbitMQ did not take the job: its queue is full or has no leader")

    def _on_return(self, error: Any, exchange: str, routing_key: str, message: Any) -> None:
        raise routing.unroutable(exchange, routing_key)

    def drop(self) -> None:
        """Without the closing handshake, which a frozen broker would not answer."""
        with suppress(Exception):
            self.connection.collect(socket_timeout=0.01)
