"""Passes the storage's notifications on to a child, which then needs no connection to listen on."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from celery_jobs.storage import CONTROL_TOPIC, Watcher

_JOBS, _CONTROL = b"j", b"c"


class Relay(Watcher):
    """It is made before the fork. The main process sends, and the child watches."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        #: Gives the child's queues.
        self.queues: Callable[[], Iterable[str]] = tuple

    def send(self, has_jobs: bool, has_control: bool) -> None:
        with suppress(OSError):  # The child has many to read already, or is gone.
            os.write(self._writer, _JOBS * has_jobs + _CONTROL * has_control)

    def fileno(self) -> int:
        return self._reader

    def drain(self) -> set[str]:
        try:
            data = os.read(self._reader, 65536)
        except BlockingIOError:
            return set()
        topics = set(self.queues() if _JOBS in data else ())
        return topics | {CONTROL_TOPIC} if _CONTROL in data else topics

    def close(self) -> None:
        if self._reader >= 0:
            os.close(self._reader)
            os.close(self._writer)
            self._reader = self._writer = -1
