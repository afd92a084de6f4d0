"""One SQLite connection per process: shared by its threads, and never carried across a fork."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sqlite import permissions

T = TypeVar("T")

SCHEMA = queries.load(__package__, "schema.sql")
#: What SQLite reports while another connection holds, or is recovering, the file.
BUSY_MESSAGES = ("database is locked", "locking protocol")
MAX_PAUSE_SECONDS = 0.005

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking = threading.local()


class Database:
    """`path` None keeps the data in this process's memory."""

    def __init__(self, path: Path | None, timeout: float) -> None:
        self.path = path
        self.timeout = timeout
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._durable: bool | None = None
        self._pid = os.getpid()
        _databases.add(self)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work`, and again for as long as another process holds the lock that it needs.

        SQLite's own busy handler would sleep for up to 100 ms at a time, stop every greenlet
        meanwhile, and not cover the switch to WAL.
        """
        if self._pid != os.getpid():
            _after_unannounced_fork()
        deadline = time.monotonic() + self.timeout
        pause = 0.0001
        while self._lock.acquire(timeout=max(0, deadline - time.monotonic())):
            try:
                return work(self._connection or self._connect())
            except sqlite3.DatabaseError as error:
                if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
                    raise
                if str(error) == "file is not a database":
                    raise ConfigurationError(
                        f"{self.path} is not a SQLite database; name another file"
                    ) from None
                if not str(error).startswith(BUSY_MESSAGES):
                    raise QueueUnavailable(f"SQLite cannot use {self.path}: {error}") from error
            finally:
                self._lock.release()
            if time.monotonic() >= deadline:
                break
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, MAX_PAUSE_SECONDS)
        raise QueueUnavailable(
            f"Another writer has held {self.path} for over {self.timeout:g} s; end its "
            "transaction, or raise jobs_dispatch_timeout"
        )

    def write(self, work: Callable[[sqlite3.Connection], T], *, durable: bool) -> T:
        """Run `work` in a transaction.

        One that is not `durable` survives any process's death. A power cut can undo it, but only
        together with everything after it, which makes a job run again and loses none.
        """

        def transaction(connection: sqlite3.Connection) -> T:
            if durable is not self._durable:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        return self.read(transaction)

    def _connect(self) -> sqlite3.Connection:
        if self.path and (self.path.is_dir() or not self.path.parent.is_dir()):
            problem = "is a folder" if self.path.is_dir() else "is in a folder that does not exist"
            raise ConfigurationError(
                f"The SQLite path {self.path} {problem}; name a file in an existing folder"
            )
        if self.path:
            permissions.create(self.path)
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            for pragma in (
                "journal_mode = WAL",
                "foreign_keys = ON",
                "fullfsync = ON",  # Without it, macOS syncs no further than the drive's cache.
                "secure_delete = ON",  # FAST would leave a large job readable in the free pages.
                "journal_size_limit = 67108864",
            ):
                connection.execute(f"PRAGMA {pragma}")
            if self._migrations(connection):
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    # Asked again: another process may have won the race for the lock.
                    for script in self._migrations(connection):
                        for statement in script.split(";"):
                            connection.execute(statement)
            if self.path:  # Only now is it known to be a database, and has its log.
                permissions.restrict(self.path)
        except BaseException:
            connection.close()
            raise
        self._connection, self._durable = connection, None
        return connection

    def _migrations(self, connection: sqlite3.Connection) -> list[str]:
        exists = connection.execute(SCHEMA["has_schema"]).fetchall()
        version = connection.execute(SCHEMA["version"]).fetchall()[0][0] if exists else 0
        return queries.migrations(SCHEMA, version, str(self.path))

    def close(self) -> None:
        with self._lock:
            if self._connection and self.path:
                self._connection.close()
                self._connection = None


def _before_fork() -> None:
    """SQLite notes per process which file locks it holds, and a child inherits the notes but not
    the locks. Even a new connection in the child would trust them, so none may stay open."""
    _forking.held = sorted(_databases, key=id)
    for database in _forking.held:
        database._lock.acquire()
        database.close()


def _after_fork() -> None:
    for database in _forking.held:
        database._pid = os.getpid()
        database._lock.release()
    _forking.held = []


def _after_unannounced_fork() -> None:
    """uWSGI forks from C without Python's hooks. Closing what came along clears SQLite's notes."""
    for database in list(_databases):
        if database._pid != os.getpid():
            database._lock = threading.RLock()
            database.close()
            database._pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
