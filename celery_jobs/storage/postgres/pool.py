"""A few PostgreSQL connections per process, each use of them under a deadline."""

import os
import time
from collections.abc import Callable

import psycopg
from psycopg.pq import TransactionStatus

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.postgres import errors
from celery_jobs.storage.postgres.connection import Connection
from celery_jobs.storage.sql.interrupts import Slots, with_cleanup

MAX_CONNECTIONS = 8


class Pool:
    """psycopg_pool keeps threads, which do not survive the fork of a web server or a worker."""

    def __init__(self, conninfo: str, timeout: float, set_up: Callable[[Connection], None]) -> None:
        self.conninfo, self.timeout, self._set_up = conninfo, timeout, set_up
        self._reset()

    def _reset(self) -> None:
        # psycopg leaves a connection open when a process that did not make it drops it.
        self._connections: dict[int, Connection] = {}
        self._slots = Slots(MAX_CONNECTIONS)
        self._pid = os.getpid()

    def use[T](self, work: Callable[[Connection], T]) -> T:
        """Run `work` on a connection. The driver's errors pass through."""
        if self._pid != os.getpid():
            self._reset()
        deadline, owner = time.monotonic() + self.timeout, object()

        def run() -> T:
            if (slot := self._slots.acquire(owner, deadline)) is None:
                raise QueueUnavailable(f"PostgreSQL gave no answer within {self.timeout:g} s")
            connection = self._take(slot, deadline)
            try:
                result = work(connection)
            except psycopg.Error as error:
                connection.is_reusable = errors.leaves_session_intact(error)
                raise
            connection.is_reusable = True
            return result

        return with_cleanup(run, lambda: self._give_back(owner))

    def _take(self, slot: int, deadline: float) -> Connection:
        connection = self._connections.get(slot)
        if connection and connection.is_reusable and not connection.has_hung_up():
            connection.is_reusable, connection.deadline = False, deadline
            connection.request_bytes = 0
            return connection
        if connection:
            connection.is_reusable = False
            connection.close()
        self._connections[slot] = connection = self.connect(deadline)
        self._set_up(connection)
        return connection

    def _give_back(self, owner: object) -> None:
        if (slot := self._slots.held_by(owner)) is None:
            return
        if connection := self._connections.get(slot):
            connection.last_used = time.monotonic()
            status = connection.pgconn.transaction_status
            if not connection.is_reusable or status != TransactionStatus.IDLE:
                connection.is_reusable = False
                connection.close()
        self._slots.release(slot)

    def connect(self, deadline: float) -> Connection:
        """A connection that is the caller's to close."""
        try:
            connection = Connection.connect(
                self.conninfo,
                autocommit=True,
                prepare_threshold=None,  # A transaction pooler would lose prepared statements.
                connect_timeout=max(2, int(deadline - time.monotonic())),
                client_encoding="utf8",
                fallback_application_name="celery-jobs",
                keepalives_idle=30,
            )
        except psycopg.OperationalError as error:
            raise errors.translate_login(error) from None
        connection.deadline, connection.timeout = deadline, self.timeout
        return connection

    def close(self) -> None:
        """Close the connections that are not in use."""
        if self._pid != os.getpid():
            return
        owners = [object() for _ in range(MAX_CONNECTIONS)]

        def retire() -> None:
            for owner in owners:
                slot = self._slots.acquire(owner, 0)
                if slot is not None and slot in self._connections:
                    self._connections[slot].is_reusable = False

        with_cleanup(retire, lambda: list(map(self._give_back, owners)))
