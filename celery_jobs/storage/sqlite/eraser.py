"""Removes what deleted jobs leave in the database's files.

`secure_delete` overwrites a deleted job in the pages that hold it. That leaves the older versions
of those pages in the write-ahead log, and the pages that were freed without `secure_delete`.
"""

import os
import time
from contextlib import suppress
from sqlite3 import Connection

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.interrupts import ignore_os_errors
from celery_jobs.storage.sqlite.database import Database

SQL = queries.load(__package__, "eraser.sql")
#: A log that has been emptied is slower to write, so that waits for a lull, but not for ever.
QUIET_SECONDS, MAX_WAIT_SECONDS = 0.5, 10.0
#: Free pages are cleaned for this long at a time, in writes of this size.
CLEANING_SECONDS, STEP_BYTES = 0.25, 4 * 1024 * 1024


class Eraser:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._overdue_at = time.monotonic() + MAX_WAIT_SECONDS
        self._free_pages_are_clean = False

    def note_work(self) -> None:
        self._overdue_at = time.monotonic() + MAX_WAIT_SECONDS

    def erase_if_idle(self) -> None:
        """For a worker that has found no job."""
        with ignore_os_errors:
            log = os.stat(f"{self._database.path}-wal")
            is_quiet = abs(time.time() - log.st_mtime) > QUIET_SECONDS
            if is_quiet or time.monotonic() > self._overdue_at:
                self.erase()

    def erase(self) -> None:
        deadline = time.monotonic() + CLEANING_SECONDS
        with ignore_os_errors, suppress(QueueUnavailable):
            while not self._free_pages_are_clean and time.monotonic() < deadline:
                self._clean_free_pages()
            self._empty_log()

    def _empty_log(self) -> None:
        """While another connection reads or writes, this gives up, and the next call succeeds."""
        if os.stat(f"{self._database.path}-wal").st_size:
            self._database.read(lambda db: db.execute(SQL["empty_log"]).fetchall())
        self.note_work()

    def _clean_free_pages(self) -> None:
        """One step of a pass that each file needs once: use up the free pages, then free them."""

        def step(db: Connection) -> None:
            if db.execute(SQL["is_clean"]).fetchall():
                return
            is_filled = db.execute(SQL["is_filled"]).fetchall()
            [(free_bytes,)] = db.execute(SQL["free_bytes"]).fetchall()
            if free_bytes and not is_filled:
                db.execute(SQL["fill"], (min(free_bytes, STEP_BYTES),))
            else:
                freed = db.execute(SQL["free_filler"]).rowcount
                db.execute(SQL["mark_filled" if freed else "mark_clean"])

        self._free_pages_are_clean = bool(
            self._database.read(lambda db: db.execute(SQL["is_clean"]).fetchall())
        )
        if not self._free_pages_are_clean:
            self._database.write(step, durable=False, overwrite=False)
