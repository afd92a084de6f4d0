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
#: A connection beyond the first is closed once it has not been needed for this long.
IDLE_SECONDS = 30.0
#: After the server has refused a connection for lack of room, none is asked for in this time.
FULL_SECONDS = 3.0


class Pool:
    """psycopg_pool keeps threads, which do not survive the fork of a web server or a worker."""

    def __init__(self, conninfo: str, timeout: float, set_up: Callable[[Connection], None]) -> None:
        self.conninfo, self.timeout, self._set_up = conninfo, timeout, set_up
        #: How long to wait for a connection that is in use, before opening another.
        self.patience = 0.0
        self._refused_at, self._refusal = -FULL_SECONDS, ""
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
            connection = self._acquire(owner, deadline)
            try:
                result = work(connection)
            except psycopg.Error as error:
                connection.is_reusable = errors.leaves_session_intact(error)
                if not error.sqlstate:  # What has cut or silenced this one has hit the others too.
                    self.close()
                raise
            connection.is_reusable = True
            return result

        result = with_cleanup(run, lambda: self._give_back(owner))
        if len(self._connections) > 1:
            self._close_idle()
        return result

    def _acquire(self, owner: object, deadline: float) -> Connection:
        """Take an open connection if there is one in time, and otherwise open another."""
        opened = max(self._connections.copy(), default=0) + 1
        slot = self._slots.acquire(owner, min(deadline, time.monotonic() + self.patience), opened)
        try:
            return self._take(self._slot(owner, deadline) if slot is None else slot, deadline)
        except errors.NoRoom:
            if not self._slots.held_by(owner):  # Not even for the first.
                raise
        self._give_back(owner)
        return self._take(self._slot(owner, deadline, 1), deadline)

    def _slot(self, owner: object, deadline: float, among: int = MAX_CONNECTIONS) -> int:
        if (slot := self._slots.acquire(owner, deadline, among)) is None:
            raise QueueUnavailable(f"PostgreSQL gave no answer within {self.timeout:g} s")
        return slot

    def _close_idle(self) -> None:
        """The lowest slot is used first, so the highest is the first to fall idle."""
        slot, owner = max(connections := self._connections.copy(), default=0), object()

        def retire() -> None:
            if self._slots.take(slot, owner) and (idle := self._connections.pop(slot, None)):
                idle.close()

        if slot and time.monotonic() - connections[slot].last_used > IDLE_SECONDS:
            with_cleanup(retire, lambda: self._give_back(owner))

    def _take(self, slot: int, deadline: float) -> Connection:
        connection = self._connections.get(slot)
        if connection and connection.is_reusable and not connection.has_hung_up():
            connection.is_reusable, connection.deadline = False, deadline
            connection.request_bytes = 0
            return connection
        if connection:
            connection.is_reusable = False
            connection.close()
            del self._connections[slot]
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
        can_wait = self.patience or self._connections  # A sender with none would fail a dispatch.
        if can_wait and time.monotonic() - self._refused_at < FULL_SECONDS:
            raise errors.NoRoom(self._refusal)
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
            if isinstance(refusal := errors.translate_login(error), errors.NoRoom):
                self._refused_at, self._refusal = time.monotonic(), str(refusal)
            raise refusal from None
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
