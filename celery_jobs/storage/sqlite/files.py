"""Notices when the database file is deleted or replaced, and keeps its log from the next file.

SQLite finds a database's write-ahead log by name. If only the database is replaced, it would apply
the old log to the new file, and corrupt it. So the file `<database>-lock` records which database
the log belongs to, and each connection holds a shared lock on the log. That lock shows that the
record is current: the numbers of files that are open cannot have been given to other files.
"""

import os
import sqlite3
from collections.abc import Callable
from importlib.util import find_spec
from io import FileIO
from pathlib import Path
lazy import fcntl

from celery_jobs.storage.sql.interrupts import ignore_os_errors, with_cleanup
from celery_jobs.storage.sqlite import permissions

HAS_FILE_LOCKS = find_spec("fcntl") is not None


class Files:
    def __init__(self, database: Path) -> None:
        self._database, self._log_path = str(database), f"{database}-wal"
        self._lock_path = Path(f"{database}-lock")
        self._log: FileIO | None = None
        #: The inode numbers of the database and the log that were opened last.
        self._opened: tuple[int | None, int | None] = None, None

    def were_replaced(self) -> bool:
        if self._log:
            return self._inodes() != self._opened
        database, _ = self._opened  # The log comes and goes while this process has it closed.
        return database is not None and database != _inode(self._database)

    def forget(self) -> None:
        self._opened = None, None

    def _inodes(self) -> tuple[int | None, int | None]:
        return _inode(self._database), _inode(self._log_path)

    def open(self, connect: Callable[[], object]) -> None:
        """Call `connect` once no log of an earlier database is in its way."""

        def work(record: FileIO | None) -> None:
            self._delete_stale_log(record)
            permissions.create(Path(self._database))
            database = _inode(self._database)
            connect()
            permissions.restrict(Path(self._database))  # Only a database that is open has a log.
            self._opened = database, _inode(self._log_path)
            if record:
                with ignore_os_errors:
                    os.pwrite(record.fileno(), _describe(self._opened), 0)
                    self._log = FileIO(self._log_path)
                    fcntl.flock(self._log, fcntl.LOCK_SH | fcntl.LOCK_NB)

        self._exclusively(work)

    def delete_stale_log(self) -> None:
        """Call this before `close`, after which nothing may show that the log is stale."""
        if self._log and self.were_replaced():
            self._exclusively(self._delete_stale_log)

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    def _delete_stale_log(self, record: FileIO | None) -> None:
        database, log = self._inodes()
        is_stale = database is None
        if record and database and log:
            recorded = os.pread(record.fileno(), 100, 0).split()
            if len(recorded) == 2 and recorded != _describe((database, log)).split():
                _, recorded_log = recorded
                is_stale = recorded_log == b"%d" % log and self._log_is_open()
        for suffix in ("-shm", "-wal") if is_stale else ():
            with ignore_os_errors:
                os.unlink(self._database + suffix)

    def _log_is_open(self) -> bool:
        # SQLite locks the other two files, and closing either would drop this process's locks.
        logs: list[FileIO] = []

        def is_locked() -> bool:
            with ignore_os_errors:
                logs.append(FileIO(self._log_path))
                return not _try_lock(*logs)
            return False

        return with_cleanup(is_locked, lambda: list(map(FileIO.close, logs)))

    def _exclusively(self, work: Callable[[FileIO | None], None]) -> None:
        """`work` gets the record, or None where it cannot be had. Windows replaces no open file."""
        records: list[FileIO] = []

        def run() -> None:
            record = None
            if HAS_FILE_LOCKS:
                with ignore_os_errors:
                    permissions.create(self._lock_path)
                    records.append(
                        FileIO(os.open(self._lock_path, os.O_RDWR | os.O_NOFOLLOW), "r+")
                    )
                    if not _try_lock(*records):
                        raise sqlite3.OperationalError("database is locked")
                    [record] = records
            work(record)

        with_cleanup(run, lambda: list(map(FileIO.close, records)))


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _describe(inodes: tuple[int | None, int | None]) -> bytes:
    database, log = inodes
    return f"{database!s:24} {log!s:24}\n".encode()


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError, NotADirectoryError:
        return None
