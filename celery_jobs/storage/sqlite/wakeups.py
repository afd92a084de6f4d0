"""Wakes other processes through named pipes, in a folder beside the database file.

A wake-up that goes missing costs only time, because workers also poll.
"""

import errno
import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from celery_jobs.storage.base import Watcher
from celery_jobs.storage.sqlite.permissions import adopt


class Wakeups:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._folder = f"{database}-wake"

    def send(self, topics: Iterable[str]) -> None:
        news = "".join(f"{topic}\n" for topic in topics).encode()
        try:
            entries = os.listdir(self._folder) if news else []
        except OSError:
            return
        for entry in entries:
            if entry.endswith(".pipe"):
                _write(f"{self._folder}/{entry}", news)

    def watch(self) -> Watcher | None:
        try:
            database = self._database.stat()
            return _Pipe(self._folder, database.st_mode & 0o660, database.st_gid)
        except (OSError, AttributeError):  # This file system, or Windows, has no named pipes.
            return None


def _write(path: str, news: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            if stat.S_ISFIFO(os.fstat(pipe).st_mode):
                os.write(pipe, news)
        finally:
            os.close(pipe)
    except OSError as error:
        if error.errno == errno.ENXIO:  # Its reader was killed.
            with suppress(OSError):
                os.unlink(path)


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

    def fileno(self) -> int:
        return self._pipe

    def drain(self) -> set[str]:
        try:
            return set(os.read(self._pipe, 65536).decode(errors="replace").splitlines())
        except BlockingIOError:
            return set()

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)
        os.close(self._pipe)
