"""Writes that a Sentinel failover cannot undo.

A master that has been replaced takes writes for some seconds more, and then drops them. What gives
it away is that a replica, which is the new master, no longer answers.
"""

import time
from contextlib import suppress
from typing import Any

import redis

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.redis.connection import Command, Connection

#: How often a master with no replica is checked against the Sentinels.
SENTINEL_SECONDS = 0.5


class Replicas:
    def __init__(self, pool: Any, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        #: By the master's address: how many replicas keep up, and when a Sentinel last named it.
        self._seen: dict[tuple[str, int], tuple[int, float]] = {}

    def write(self, connection: Connection, command: Command) -> Any:
        address, now = connection.address, time.monotonic()
        expected, asked = self._seen.get(address) or (self._known_replicas(), 0.0)
        expected = expected or connection.run(("WAIT", 0, 0))
        reply = connection.run(command)
        found = expected and connection.run(("WAIT", expected, int(self._timeout * 500)))
        if found < expected or (not found and now - asked > SENTINEL_SECONDS):
            if self._named_master() != address:
                connection.close()
                raise QueueUnavailable("Redis is failing over to another master")
            asked = now
        self._seen = {address: (found, asked)}
        return reply

    def _known_replicas(self) -> int:
        return len(self._pool.sentinel_manager.discover_slaves(self._pool.service_name))

    def _named_master(self) -> tuple[str, int] | None:
        """redis-py's own look-up names the old master until every replica follows the new one."""
        for sentinel in self._pool.sentinel_manager.sentinels:
            with suppress(redis.RedisError, TypeError):
                name = self._pool.service_name
                host, port = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
                return host.decode(), int(port)
        return None
