"""One connection to Redis: its deadlines, and what each of its errors means.

redis-py's client would repeat a command after a timeout, and so could store a job twice. This
sends each command once.
"""

import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import redis

from celery_jobs.errors import ConfigurationError, QueueUnavailable, StorageRefused
from celery_jobs.storage.base import Watcher
from celery_jobs.storage.redis.sentinels import Sentinels

Command = Sequence[Any]

#: A larger request is sent in pieces of this size, each of which has the whole timeout.
PIECE_BYTES = 64 * 1024
#: How slowly a large request may travel, for as long as Redis answers on another connection.
SLOWEST_BYTES_PER_SECOND = 32 * 1024
#: Redis does not let its limits on a request's size be set below 1 MiB.
ALWAYS_FITS_BYTES = 1_000_000

_NO_PERMISSION = re.compile("ACL failure|user executing the script")
#: States of the server, which Redis may report as the error of a script.
_UNAVAILABLE = re.compile(
    r"\b(OOM|READONLY|LOADING|BUSY|MISCONF|NOREPLICAS|MASTERDOWN|CLUSTERDOWN)\b"
    "|maxmemory|read.only|cluster|non local key|Script killed"
)
_REFUSED = re.compile("WRONGTYPE|Protocol error|user_script|maximum allowed size")


class ScriptMissing(Exception):
    """Redis does not have the script of this digest."""


class SchemaChanged(QueueUnavailable):
    """A script found that the stored schema is not the one it was written for, and did nothing."""


class Connection:
    """For one thread at a time. An exception may interrupt it anywhere."""

    def __init__(self, pool: Any, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._driver = pool.connection_class(**pool.connection_kwargs)
        #: True only while it is connected and every reply has been read.
        self._is_idle = False
        self.sentinels: Sentinels | None = None
        if manager := getattr(pool, "sentinel_manager", None):
            self.sentinels = Sentinels(
                [Connection(one.connection_pool, timeout) for one in manager.sentinels],
                pool.service_name,
                manager.min_other_sentinels,
            )

    @cached_property
    def _probe(self) -> Connection:
        """A second connection, which tells a slow or refused request from an outage."""
        return Connection(self._pool, self._timeout)

    @property
    def address(self) -> tuple[str, int]:
        return self._driver.host, self._driver.port

    def open(self) -> None:
        """Connect, unless the connection is fit for use. Redis may have closed it meanwhile."""
        try:
            if self._is_idle and not self._driver.can_read():
                return
        except redis.RedisError, OSError:
            pass
        self.close()
        try:
            if self.sentinels:
                self._driver.connect_to(self.sentinels.master())
            else:
                self._driver.connect()
        except (redis.RedisError, OSError) as error:
            raise _translate(error) from error
        self._is_idle = True

    def close(self) -> None:
        self._is_idle = False
        self._driver.disconnect()
        if self.sentinels:
            self.sentinels.close()

    def run(self, command: Command) -> Any:
        """Send a command on the open connection, and return its reply."""
        try:
            packed = self._driver.pack_command(*command)
        except (redis.DataError, UnicodeError) as error:
            raise StorageRefused(f"Redis cannot take this request: {error}") from error
        size = sum(map(len, packed))
        try:
            return self._exchange(packed, size)
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.exceptions.NoScriptError):
                self._is_idle = True
                raise ScriptMissing from None
            self.close()
            if size > ALWAYS_FITS_BYTES and _is_hang_up(error) and self._is_too_large(command):
                raise StorageRefused(
                    f"Redis hangs up on a request of {size:,} bytes; send less, or raise its "
                    "proto-max-bulk-len and client-query-buffer-limit"
                ) from error
            raise _translate(error) from error

    def _exchange(self, packed: list[bytes], size: int) -> Any:
        self._is_idle = False
        if size <= PIECE_BYTES:
            self._driver.send_packed_command(packed)
        else:
            self._send_large(packed, size)
        reply = self._driver.read_response()  # The timeout applies to each read of the socket.
        self._is_idle = True
        return reply

    def _send_large(self, packed: list[bytes], size: int) -> None:
        deadline = time.monotonic() + self._timeout + size / SLOWEST_BYTES_PER_SECOND
        self._driver.send_packed_command(
            [
                memoryview(part)[start : start + PIECE_BYTES]
                for part in packed
                for start in range(0, len(part), PIECE_BYTES)
            ]
        )
        # Megabytes may still be in buffers on the way, so silence does not yet mean a stall.
        while not self._driver.can_read(self._timeout / 5):
            try:
                is_alive = time.monotonic() < deadline and self._probe._answers()
            finally:
                self._probe.close()
            if not is_alive and not self._driver.can_read():
                raise redis.TimeoutError("Timeout waiting for the reply to a large request")

    def _answers(self) -> bool:
        try:
            if not self._is_idle:
                self.open()
            self.run(("EVAL", "return 1", 0))
        except QueueUnavailable:
            return False
        return True

    def _is_too_large(self, command: Command) -> bool:
        """Whether Redis also hangs up on a harmless request of this size, and on no other client.

        Managed servers hide their limits, and a proxy may have its own, so this tries it out.
        """
        try:
            if not self._probe._answers():
                return False
            self.open()
            packed = self._driver.pack_command("EVAL", "return 1", 0, *command[1:])
            self._exchange(packed, sum(map(len, packed)))
        except (redis.RedisError, OSError) as error:
            return (_is_hang_up(error) or "Protocol error" in str(error)) and self._probe._answers()
        else:
            return False
        finally:
            self.close()
            self._probe.close()


class Subscription(Connection, Watcher):
    """A connection that has subscribed to a channel whose messages are the names of topics."""

    is_remote = True

    def fileno(self) -> int:
        return int(self._driver._sock.fileno())  # redis-py has no public way to the socket.

    def drain(self) -> set[str]:
        if not self._is_idle:
            raise QueueUnavailable("The subscription to Redis was interrupted")
        topics, self._is_idle = set(), False
        try:
            while self._driver.can_read():
                topics.add(self._driver.read_response()[2].decode(errors="replace"))
        except (redis.RedisError, OSError) as error:
            raise QueueUnavailable(f"Redis has hung up: {error}") from error
        self._is_idle = True
        return topics


def _is_hang_up(error: Exception) -> bool:
    """redis-py's subclasses of ConnectionError stand for replies, such as LOADING."""
    return type(error) is redis.ConnectionError or isinstance(error, ConnectionError)


def _translate(error: Exception) -> Exception:
    text = str(error)
    denied = (redis.AuthenticationError, redis.exceptions.NoPermissionError)
    if isinstance(error, denied) or _NO_PERMISSION.search(text):
        return ConfigurationError(f"Redis refuses the storage URL's user: {text}")
    if "DB index is out of range" in text:
        return ConfigurationError(
            "This Redis has no database of the number in the storage URL; use /0"
        )
    if text.startswith("NOSCHEMA"):
        return SchemaChanged("Redis was flushed, restored or migrated during the request")
    if _REFUSED.search(text) and not _UNAVAILABLE.search(text):
        return StorageRefused(f"Redis refuses this request: {text}")
    # An unknown error, such as a provider's quota, must not fail jobs.
    return QueueUnavailable(f"Redis is unavailable: {text}")
