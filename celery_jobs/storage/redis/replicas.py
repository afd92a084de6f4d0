"""Writes that a Sentinel failover cannot undo.

A master that has been replaced takes writes for some seconds more, and then drops them. What gives
it away is that a replica, which is the new master, no longer answers.
"""

import time
from typing import Any

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.redis.connection import Command, Connection
from celery_jobs.storage.redis.sentinels import Sentinels

#: How often a master with no replica is checked against the Sentinels.
SENTINEL_SECONDS = 0.5


class Replicas:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        #: By the master's address: how many replicas keep up, and when a Sentinel last named it.
        self._seen: dict[tuple[str, int], tuple[int, float]] = {}

    def write(self, connection: Connection, sentinels: Sentinels, command: Command) -> Any:
        address, now = connection.address, time.monotonic()
        expected, asked = self._seen.get(address) or (sentinels.count_replicas(), 0.0)
        expected = expected or connection.run(("WAIT", 0, 0))
        reply = connection.run(command)
        found = expected and connection.run(("WAIT", expected, int(self._timeout * 500)))
        if found < expected or (not found and now - asked > SENTINEL_SECONDS):
            if sentinels.elected_master() != address:
                connection.close()
                raise QueueUnavailable("Redis is failing over to another master")
            asked = now
        self._seen = {address: (found, asked)}
        return reply
