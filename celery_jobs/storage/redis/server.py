"""Reaches a Redis by any of the URL forms that Celery knows, and runs commands on it once.

redis-py's client would repeat a command after a timeout, and so could store a job twice.
"""

import os
import re
import ssl
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.storage.base import Watcher
from celery_jobs.storage.redis.replicas import Replicas

MAX_CONNECTIONS = 16
_NO_RETRY = Retry(NoBackoff(), 0)
_SCHEMES = {"valkey": "redis", "valkeys": "rediss", "redis+socket": "unix", "sentinel": "redis"}
_FROM_OPTIONS = (
    "global_keyprefix",
    "master_name",
    "sentinel_kwargs",
    "min_other_sentinels",
    "client_name",
    "username",
    "password",
    "credential_provider",
)
_BAD_URL = (
    "The Redis URL cannot be read; write redis://user:password@host:6379/0, and %-escape any "
    "@ / ? # or % in the password"
)


class Server:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        self.arguments = url, timeout, dict(options)
        self.timeout = timeout
        self._replicas: Replicas | None = None
        scheme, _, rest = url.partition("://")
        first, *others = rest.split(f";{scheme}://")
        if others and scheme != "sentinel":
            raise ConfigurationError(
                "The URL lists several Redis servers, and jobs can live on only one; name it in "
                "jobs_database_url"
            )
        try:
            parts = [_parse(_SCHEMES.get(scheme, scheme), one) for one in (first, *others)]
        except ValueError:
            raise ConfigurationError(_BAD_URL) from None
        settings = {name: options[name] for name in _FROM_OPTIONS if options.get(name)}
        for part in reversed(parts):
            settings |= part
        if tls := options.get("ssl"):
            settings = {"connection_class": redis.SSLConnection, **_as_dict(tls), **settings}
        if "ssl_cert_reqs" in settings:
            _name_verification(settings)
        self.prefix = f"{settings.pop('global_keyprefix', '')}{{celery-jobs}}:"
        settings |= {"socket_timeout": timeout, "socket_connect_timeout": timeout, "protocol": 2}
        settings["decode_responses"] = False
        if "path" not in settings:
            settings["socket_keepalive"] = True
        try:
            if scheme == "sentinel":
                addresses = [(part.get("host"), part.get("port", 26379)) for part in parts]
                self._pool: Any = _sentinel_pool(addresses, settings, timeout)
                self._replicas = Replicas(self._pool, timeout)
            else:
                self._pool = redis.ConnectionPool(**settings)
            self._connection()
        except TypeError as error:
            raise ConfigurationError(f"The Redis URL has an unknown option: {error}") from None
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments

    def _reset(self) -> None:
        # redis-py leaves a connection open when a process that did not make it drops it.
        self._idle: list[Any] = []
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._pid = os.getpid()

    def _connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def run(self, *command: Any, replicated: bool = False) -> Any:
        """Under Sentinel, a `replicated` write returns only once a failover cannot undo it."""
        if self._pid != os.getpid():
            self._reset()
        slots = self._slots
        if not slots.acquire(timeout=self.timeout):
            raise QueueUnavailable(f"Redis gave no answer within {self.timeout:g} s")
        try:
            connection = self._take()
            try:
                if replicated and self._replicas:
                    return self._replicas.write(connection, partial(_exchange, connection), command)
                return _exchange(connection, command)
            finally:
                self._idle.append(connection)
        finally:
            slots.release()

    def _take(self) -> Any:
        """Finding a closed connection before a write is safe. Repeating the write would not be."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._connection()
        try:
            if connection._sock and connection.can_read():
                connection.disconnect()
        except (redis.ConnectionError, redis.TimeoutError, OSError):
            connection.disconnect()
        return connection

    def subscribe(self, channel: str) -> Watcher | None:
        connection = self._connection()
        try:
            _exchange(connection, ("SUBSCRIBE", channel))
        except ConfigurationError:  # Its ACL has no channels.
            connection.disconnect()
            return None
        return _Subscription(connection)

    def close(self) -> None:
        while self._idle and self._pid == os.getpid():
            self._idle.pop().disconnect()


def _exchange(connection: Any, command: tuple[Any, ...]) -> Any:
    try:
        if not connection._sock:
            connection.connect()  # Only this asks the Sentinels; sending would try localhost.
        connection.send_command(*command)
        return connection.read_response()
    except redis.exceptions.NoScriptError:
        raise
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        raise ConfigurationError(f"Redis refuses the storage URL's user: {error}") from None
    except (redis.RedisError, OSError) as error:  # Also: full, read-only, loading, or moved.
        connection.disconnect()
        if "DB index is out of range" in str(error):
            raise ConfigurationError(
                "This Redis has no database of the number in the storage URL; use /0"
            ) from None
        if re.search("ACL failure|user executing the script", str(error)):
            raise ConfigurationError(f"Redis refuses the storage URL's user: {error}") from None
        raise QueueUnavailable(f"Redis is unavailable: {error}") from error
    except BaseException:  # A time limit's signal, say. The reply would go to the next caller.
        connection.disconnect()
        raise


def _parse(scheme: str, rest: str) -> dict[str, Any]:
    settings = dict(parse_url(f"{scheme}://{rest}"))  # type: ignore[no-untyped-call]
    path = rest.partition("?")[0].rpartition("@")[2].partition("/")[2].strip("/")
    if scheme != "unix" and ((path and not path.isdigit()) or "#" in rest):
        raise ValueError
    if "virtual_host" in settings:
        settings["db"] = int(settings.pop("virtual_host"))
    return settings


def _as_dict(tls: Any) -> dict[str, Any]:
    return dict(tls) if isinstance(tls, Mapping) else {}


def _name_verification(settings: dict[str, Any]) -> None:
    """Celery's docs spell it CERT_REQUIRED, and redis-py's "required"."""
    wanted = settings["ssl_cert_reqs"]
    if isinstance(wanted, str):
        settings["ssl_cert_reqs"] = wanted = wanted.lower().removeprefix("cert_")
    if wanted in ("none", ssl.CERT_NONE):
        settings["ssl_check_hostname"] = False


def _sentinel_pool(addresses: list[Any], settings: dict[str, Any], timeout: float) -> Any:
    if "master_name" not in settings:
        raise ConfigurationError(
            "A sentinel:// URL needs master_name, after ? or in broker_transport_options"
        )
    # Each Sentinel gets a share of the time, so that one that hangs cannot use it all.
    share = timeout / (len(addresses) + 1)
    asking = {"socket_timeout": share, "socket_connect_timeout": share, "retry": _NO_RETRY}
    asking |= settings.pop("sentinel_kwargs", None) or {}
    if password := settings.pop("sentinel_password", None):
        asking["password"] = password
    quorum = int(settings.pop("min_other_sentinels", 0))
    sentinel = Sentinel(addresses, quorum, asking)
    settings.pop("host", None), settings.pop("port", None)
    tls = settings.pop("connection_class", None) is not None
    return SentinelConnectionPool(settings.pop("master_name"), sentinel, ssl=tls, **settings)  # type: ignore[no-untyped-call]


class _Subscription(Watcher):
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def drain(self) -> set[str]:
        topics = set()
        try:
            while self._connection.can_read():
                topics.add(self._connection.read_response()[2].decode(errors="replace"))
        except (redis.RedisError, OSError) as error:
            raise QueueUnavailable(f"Redis has hung up: {error}") from error
        return topics

    def close(self) -> None:
        self._connection.disconnect()
