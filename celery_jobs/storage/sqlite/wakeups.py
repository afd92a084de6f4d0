"""Wakes other processes through named pipes, in a folder beside the database file.

A wake-up that goes missing costs only time, because workers also poll.
"""

import errno
import os
import secrets
import stat
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.base import Watcher
from celery_jobs.storage.sql.interrupts import ignore_os_errors
from celery_jobs.storage.sqlite.permissions import adopt


class Wakeups:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._folder = f"{database}-wake"
        self._pipes: list[weakref.ref[_Pipe]] = []

    def send(self, topics: Iterable[str]) -> None:
        data = "".join(f"{topic}\n" for topic in topics).encode()
        with ignore_os_errors:
            for entry in os.listdir(self._folder):
                if entry.endswith(".pipe"):
                    _write(f"{self._folder}/{entry}", data)

    def watch(self) -> Watcher | None:
        if hasattr(os, "mkfifo"):
            with ignore_os_errors:  # Some file systems have no named pipes.
                database = self._database.stat()
                pipe = _Pipe(self._folder, database.st_mode & 0o660, database.st_gid)
                self._pipes = [*(known for known in self._pipes if known()), weakref.ref(pipe)]
                return pipe
        return None

    def report_deleted_pipes(self) -> None:
        """Make each watcher whose pipe was deleted fail, so that its owner opens another."""
        for known in self._pipes:
            if pipe := known():
                pipe.fail_if_deleted()


def _write(path: str, data: bytes) -> None:
    with ignore_os_errors:
        try:
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Its reader was killed.
                os.unlink(path)
            raise
        try:
            if stat.S_ISFIFO(os.fstat(pipe).st_mode):
                os.write(pipe, data)
        finally:
            os.close(pipe)


class _Pipe(Watcher):
    def __init__(self, folder: str, mode: int, group: int) -> None:
        # Whoever may write to the database may wake its workers.
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
            adopt(folder, group)
            os.chmod(folder, mode | (mode & 0o444) >> 2)
        unlisted = f"{folder}/{secrets.token_hex(8)}"
        os.mkfifo(unlisted, 0o600)
        adopt(unlisted, group)
        os.chmod(unlisted, mode)
        # Open for writing too, or the pipe would read as ended after each sender.
        self._pipe = os.open(unlisted, os.O_RDWR | os.O_NONBLOCK)
        # Senders delete a pipe that has no reader, so it gets its name only now.
        self._path = f"{unlisted}.pipe"
        os.rename(unlisted, self._path)
        self._is_deleted = self._is_closed = False

    def fail_if_deleted(self) -> None:
        if not (os.access(self._path, os.F_OK) or self._is_closed):
            self._is_deleted = True
            with ignore_os_errors:
                os.write(self._pipe, b"\n")

    def fileno(self) -> int:
        return self._pipe

    def drain(self) -> set[str]:
        if self._is_deleted:
            raise QueueUnavailable(f"The wake-up pipe {self._path} was deleted")
        try:
            return set(os.read(self._pipe, 65536).decode(errors="replace").splitlines())
        except BlockingIOError:
            return set()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with ignore_os_errors:
            os.unlink(self._path)
        os.close(self._pipe)
