"""Keeps a connection's lasting bindings in the storage, where senders find them."""

import time

from kombu.utils.uuid import uuid

from celery_jobs import routing
from celery_jobs.storage import FullStorage

CHECK_SECONDS = 2.0
MARK_SECONDS = 3600


class SavedBindings:
    def __init__(self, storage: FullStorage) -> None:
        self._storage = storage
        self._saved: set[tuple[str, str, str, str]] = set()
        self._unsaved: set[tuple[str, str, str, str]] = set()
        #: A value that shows the storage to be the one in which they were saved.
        self._mark = f"bindings-saved:{uuid()}"
        self._next_check = 0.0

    def add(self, exchange: str, kind: str, key: str, queue: str) -> None:
        """It is saved at the next `save`, so that a worker's many queues take one write."""
        if (binding := (exchange, kind, key, queue)) not in self._saved:
            self._unsaved.add(binding)

    def save(self) -> None:
        if bindings := self._unsaved.copy():
            routing.save_bindings(self._storage, bindings)
            self._saved |= bindings
            self._unsaved -= bindings

    def restore_if_lost(self) -> None:
        """Save them again if the storage has been emptied or replaced."""
        if self._saved and time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + CHECK_SECONDS
            if self._storage.get_values([self._mark]) == [None]:
                routing.save_bindings(self._storage, self._saved)
                self._storage.set_value(self._mark, b"1", MARK_SECONDS)
