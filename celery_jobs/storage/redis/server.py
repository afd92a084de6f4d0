"""A process's connections to one Redis, shared by its threads.

A signal handler may raise an exception between any two lines. So a call takes a connection in one
atomic step, under a ticket of its own, and giving it back can safely be repeated.
"""

import os
import queue
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import redis

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.storage.base import Watcher
from celery_jobs.storage.redis.connection import Connection, Subscription
from celery_jobs.storage.redis.replicas import Replicas
from celery_jobs.storage.redis.url import read_url

MAX_CONNECTIONS = 16
#: Further connections for urgent calls, so that slow transfers cannot make leases run out.
URGENT_CONNECTIONS = 1
#: How often a call that waits for a connection looks again without having been woken.
RECHECK_SECONDS = 0.1


class Server:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        self.arguments = url, timeout, dict(options)
        self.timeout = timeout
        self.prefix, self._pool = read_url(url, timeout, options)
        self._replicas = Replicas(timeout)
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments

    def _reset(self) -> None:
        # redis-py leaves a connection open when a process that did not make it drops it.
        self._connections: dict[int, Connection] = {}
        #: By slot: the ticket of the call that is using its connection.
        self._users: dict[int, object] = {}
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._pid = os.getpid()

    def run(self, *command: Any, replicated: bool = False, urgent: bool = False) -> Any:
        """Under Sentinel, a `replicated` write returns only once a failover cannot undo it."""
        if self._pid != os.getpid():
            self._reset()
        ticket = object()
        try:
            try:
                connection = self._take(ticket, MAX_CONNECTIONS + urgent * URGENT_CONNECTIONS)
                connection.open()
                if replicated and connection.sentinels:
                    reply = self._replicas.write(connection, connection.sentinels, command)
                else:
                    reply = connection.run(command)
            finally:
                self._give_back(ticket)
        except BaseException as error:  # It may have been raised in the `finally` block.
            self._give_back(ticket)
            if isinstance(error.__cause__, redis.TimeoutError):
                self.close()  # What has silenced this connection has hit the others too.
            raise
        return reply

    def _take(self, ticket: object, slots: int) -> Connection:
        deadline = time.monotonic() + self.timeout
        while True:
            for slot in range(slots):
                if self._users.setdefault(slot, ticket) is ticket:
                    if slot not in self._connections:
                        self._connections[slot] = Connection(self._pool, self.timeout)
                    return self._connections[slot]
            if time.monotonic() >= deadline:
                raise QueueUnavailable(f"Redis gave no answer within {self.timeout:g} s")
            with suppress(queue.Empty):
                self._wakeups.get(timeout=RECHECK_SECONDS)

    def _give_back(self, ticket: object) -> None:
        for slot, user in self._users.copy().items():
            if user is ticket:
                del self._users[slot]
                if self._wakeups.qsize() < MAX_CONNECTIONS:
                    self._wakeups.put(None)

    def subscribe(self, channel: str) -> Watcher | None:
        subscription = Subscription(self._pool, self.timeout)
        try:
            subscription.open()
            subscription.run(("SUBSCRIBE", channel))
        except ConfigurationError:  # Its ACL has no channels.
            return None
        return subscription

    def close(self) -> None:
        """Close the connections that no call is using."""
        if self._pid != os.getpid():
            return
        ticket = object()
        try:
            for slot, connection in self._connections.copy().items():
                if self._users.setdefault(slot, ticket) is ticket:
                    connection.close()
            self._give_back(ticket)
        except BaseException:
            self._give_back(ticket)
            raise
