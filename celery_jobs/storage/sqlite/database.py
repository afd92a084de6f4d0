"""One SQLite connection per process: shared by its threads, and never carried across a fork."""

import logging
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from celery_jobs.errors import ConfigurationError, Contention, QueueUnavailable, StorageRefused
from celery_jobs.storage.sql.interrupts import Slots, with_cleanup
from celery_jobs.storage.sqlite import schema
from celery_jobs.storage.sqlite.files import Files

logger = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 0.005
# How SQLite's messages begin. Its error codes do not tell a missing table from a bad statement.
_BUSY = ("database is locked", "locking protocol")
_SCHEMA_IS_MISSING = ("no such ", "table celery_jobs has no column")
_BAD_STATEMENT = (*_SCHEMA_IS_MISSING, "near ", "too many ", "malformed JSON", "integer overflow")

_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.local()


class Database:
    """`path` None keeps the data in this process's memory."""

    def __init__(self, path: Path | None, timeout: float, on_replaced: Callable[[], None]) -> None:
        self.path, self.timeout = path, timeout
        self._on_replaced = weakref.WeakMethod(on_replaced)
        self._files = Files(path) if path else None
        self._lock = Slots(1)
        self._connection: sqlite3.Connection | None = None
        self._is_set_up = self._was_ever_open = False
        self._pragmas: dict[str, str] = {}
        self._pid = os.getpid()
        _databases.add(self)

    def read[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work`, and again for as long as another process holds the lock that it needs.

        SQLite's own busy handler would sleep for up to 100 ms at a time, stop every greenlet
        meanwhile, and not cover the switch to WAL.
        """
        if self._pid != os.getpid():
            _after_unannounced_fork()
        deadline, pause = time.monotonic() + self.timeout, 0.0001
        while True:
            try:
                return self._locked(lambda: self._run(work), deadline)
            except (sqlite3.Error, OverflowError, UnicodeEncodeError) as error:
                if not str(error).startswith(_BUSY):
                    raise self._translate(error) from error
            except OSError as error:
                if error.errno is None:  # From a signal handler.
                    raise
                raise QueueUnavailable(f"SQLite cannot use {self.path}: {error}") from error
            if time.monotonic() >= deadline:
                raise self._contention()
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, MAX_PAUSE_SECONDS)

    def write[T](
        self, work: Callable[[sqlite3.Connection], T], *, durable: bool, overwrite: bool = True
    ) -> T:
        """Run `work` in a transaction.

        One that is not `durable` survives any process's death. A power cut can undo it, but only
        together with everything after it, which makes a job run again and loses none.

        Without `overwrite`, the pages that it frees keep their content. That is for pages that hold
        nothing readable: overwriting one costs as much as storing it did.
        """

        def transaction(connection: sqlite3.Connection) -> T:
            self._set(connection, "secure_delete", "ON" if overwrite else "FAST")
            self._set(connection, "synchronous", "FULL" if durable else "NORMAL")
            connection.execute("BEGIN IMMEDIATE")
            result = work(connection)
            connection.execute("COMMIT")  # Unlike `commit()`, this statement is cached.
            return result

        return self.read(transaction)

    def close(self) -> None:
        self._locked(self._close_if_on_disk, float("inf"))

    def _set(self, connection: sqlite3.Connection, pragma: str, value: str) -> None:
        if self._pragmas.get(pragma) != value:
            self._pragmas[pragma] = ""  # Unknown, if this is interrupted.
            connection.execute(f"PRAGMA {pragma} = {value}")
            self._pragmas[pragma] = value

    def _locked[T](self, work: Callable[[], T], deadline: float) -> T:
        """Run `work` while no other thread uses the connection, and leave no transaction open."""
        lock = self._lock

        def run() -> T:
            if lock.acquire(work, deadline) is None:
                raise self._contention()
            return work()

        def release() -> None:
            if (slot := lock.held_by(work)) is not None:
                if not self._is_set_up:
                    self._disconnect()
                elif self._connection and self._connection.in_transaction:
                    try:
                        self._connection.rollback()
                    except sqlite3.Error:
                        self._disconnect()
                lock.release(slot)

        return with_cleanup(run, release)

    def _run[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._files and self._files.were_replaced():
            self._leave_old_file()
        try:
            return work(self._connect())
        except sqlite3.OperationalError as error:
            if not (self._files and str(error).startswith(_SCHEMA_IS_MISSING)):
                raise
        self._leave_old_file()  # A backup with an older schema was restored into it.
        return work(self._connect())

    def _leave_old_file(self) -> None:
        if self._files:
            self._files.delete_stale_log()
            self._disconnect()
            self._files.forget()
        logger.warning(
            "The SQLite file %s was deleted, replaced or restored; going on with the new one",
            self.path,
        )
        if on_replaced := self._on_replaced():
            on_replaced()

    def _connect(self) -> sqlite3.Connection:
        if not self._is_set_up:
            if self.path and (self.path.is_dir() or not self.path.parent.is_dir()):
                what = "a folder" if self.path.is_dir() else "in a folder that does not exist"
                raise (QueueUnavailable if self._was_ever_open else ConfigurationError)(
                    f"The SQLite path {self.path} is {what}; name a file in an existing folder"
                )
            if self._files:
                self._files.open(self._open)
            else:
                self._open()
            self._is_set_up = self._was_ever_open = True
        assert self._connection
        return self._connection

    def _open(self) -> None:
        self._pragmas = {}
        self._connection = sqlite3.connect(
            self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
        )
        schema.set_up(self._connection, str(self.path))

    def _disconnect(self) -> None:
        """SQLite leaves the log's name alone when it closes a database that has been replaced."""
        self._is_set_up = False
        if self._connection:
            self._connection.close()
            self._connection = None
        if self._files:
            self._files.close()

    def _close_if_on_disk(self) -> None:
        if self._files:
            with suppress(sqlite3.OperationalError):  # Another process is already at it.
                self._files.delete_stale_log()
            self._disconnect()

    def _contention(self) -> Contention:
        return Contention(
            f"Another writer has held {self.path} for over {self.timeout:g} s; end its "
            "transaction, or raise jobs_dispatch_timeout"
        )

    def _translate(self, error: Exception) -> Exception:
        if str(error) == "file is not a database" and not self._was_ever_open:
            return ConfigurationError(f"{self.path} is not a SQLite database; name another file")
        is_about_the_file = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)
        if is_about_the_file and not str(error).startswith(_BAD_STATEMENT):
            return QueueUnavailable(f"SQLite cannot use {self.path}: {error}")
        return StorageRefused(f"SQLite refuses the request: {error}")


def _before_fork() -> None:
    """SQLite notes per process which file locks it holds, and a child inherits the notes but not
    the locks. Even a new connection in the child would trust them, so none may stay open."""
    _forking.held, _forking.owner = sorted(_databases, key=id), object()
    for database in _forking.held:
        if database._pid != os.getpid():
            _after_unannounced_fork()
        if database._lock.acquire(_forking.owner, time.monotonic() + database.timeout) is not None:
            database._close_if_on_disk()


def _after_fork() -> None:
    for database in _forking.held:
        if (slot := database._lock.held_by(_forking.owner)) is not None:
            database._pid = os.getpid()
            database._lock.release(slot)
    _forking.held = []


def _after_unannounced_fork() -> None:
    """uWSGI forks from C without Python's hooks. Closing what came along clears SQLite's notes."""
    for database in list(_databases):
        if database._pid != os.getpid():
            database._lock = Slots(1)
            database.close()
            database._pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
