"""A few PostgreSQL connections per process, each use of them under a deadline."""

import math
import os
import selectors
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import psycopg
from psycopg import errors

from celery_jobs.errors import ConfigurationError, QueueUnavailable

T = TypeVar("T")
MAX_CONNECTIONS = 8
#: A connection that was used more recently than this is taken to be alive.
FRESH_SECONDS = 0.05
#: libpq gives these no error code while connecting.
_REFUSALS = (
    "authentication failed",
    "does not exist",
    "no password supplied",
    "no pg_hba.conf",
    "not permitted to log in",
    "permission denied for database",
    "invalid sslmode",
    "server does not support SSL",
)


class Connection(psycopg.Connection[Any]):
    """`statement_timeout` is the server's to enforce, and does nothing when the server hangs."""

    deadline = math.inf
    last_used = 0.0
    #: False behind a pooler, which may give each transaction another of the server's sessions.
    is_direct = False

    def find_out_if_direct(self) -> None:
        # A pooler makes up the process id.
        if self.execute("SELECT pg_backend_pid()").fetchall()[0][0] == self.info.backend_pid:
            self.is_direct, self.prepare_threshold = True, sys.maxsize

    def call(self, statement: str, values: dict[str, Any]) -> list[Any]:
        """For a busy statement. A cursor that has run it before has less to work out."""
        cursors = vars(self).setdefault("cursors", {})
        cursor = cursors.get(statement) or cursors.setdefault(statement, self.cursor(binary=True))
        return cursor.execute(statement, values, prepare=self.is_direct).fetchall()  # type: ignore[no-any-return]

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def _until_deadline(self, steps: Any) -> Generator[Any, Any, Any]:
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted  # psycopg resumes this ten times a second, ready or not.
                if not ready and time.monotonic() > self.deadline:
                    raise psycopg.OperationalError("no answer in time")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def has_hung_up(self) -> bool:
        """Finding out before a write is safe. Repeating the write afterwards would not be."""
        if time.monotonic() - self.last_used < FRESH_SECONDS:
            return False
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))


class Pool:
    """psycopg_pool keeps threads, which do not survive the fork of a web server or a worker."""

    def __init__(self, conninfo: str, timeout: float, set_up: Callable[[Connection], None]) -> None:
        self.conninfo, self.timeout, self._set_up = conninfo, timeout, set_up
        self._reset()

    def _reset(self) -> None:
        # psycopg leaves a connection open when a process that did not make it drops it.
        self._idle: list[Connection] = []
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._pid = os.getpid()

    def use(self, work: Callable[[Connection], T]) -> T:
        if self._pid != os.getpid():
            self._reset()
        deadline, slots = time.monotonic() + self.timeout, self._slots
        if not slots.acquire(timeout=self.timeout):
            raise QueueUnavailable(f"PostgreSQL gave no answer within {self.timeout:g} s")
        connection = None
        try:
            connection = self._take() or self.connect(deadline)
            connection.deadline = deadline
            return work(connection)
        except (psycopg.OperationalError, errors.ReadOnlySqlTransaction) as error:
            if connection:
                connection.close()
            raise QueueUnavailable(f"PostgreSQL is unavailable: {error}") from error
        except (errors.InsufficientPrivilege, errors.InvalidSchemaName) as error:
            raise ConfigurationError(
                f"PostgreSQL: {error.diag.message_primary}; the storage URL's role must be able to "
                "read and write all of the schema"
            ) from None
        finally:
            if (
                connection
                and connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
            ):
                connection.last_used = time.monotonic()
                self._idle.append(connection)
            elif connection:
                connection.close()
            slots.release()

    def _take(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if not connection.has_hung_up():
                return connection
            connection.close()

    def connect(self, deadline: float) -> Connection:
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
            if any(refusal in str(error) for refusal in _REFUSALS):
                raise ConfigurationError(f"PostgreSQL refuses the storage URL: {error}") from None
            raise QueueUnavailable(f"PostgreSQL is unavailable: {error}") from error
        connection.deadline = deadline
        try:
            connection.find_out_if_direct()
            self._set_up(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        if self._pid == os.getpid():
            while connection := self._take():
                connection.close()
