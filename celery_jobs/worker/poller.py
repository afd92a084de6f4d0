"""Decides when to look in the storage: on a notification, at a set time, and at each poll."""

import math
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import Storage, Watcher
from celery_jobs.worker.health import StorageHealth

POLL_SECONDS = 1.0
#: For a storage that sends no notifications.
UNWATCHED_POLL_SECONDS = 0.1


class Source(Protocol):
    #: When it next wants a tick, by the monotonic clock.
    next_tick: float

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        """Deliver what there is, and return whether there was anything.

        `notified` has the queues and topics that the storage has named since the last tick.
        """


class Poller:
    def __init__(
        self, storage: Storage, health: StorageHealth, poll_seconds: float | None = None
    ) -> None:
        self.sources: list[Source] = []
        #: Called just before a remote control command is delivered.
        self.on_command: Callable[[], None] = lambda: None
        #: Opens the source of notifications.
        self.watch: Callable[[], Watcher | None] = storage.watch
        self._health, self._poll_seconds = health, poll_seconds
        #: How many outages there had been when it was opened.
        self._outages = 0
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._is_woken = self._is_closed = False
        self._watcher: Watcher | None = None
        self._watcher_fd = -1
        self._notified: set[str] = set()
        self._next_poll = 0.0
        #: It runs either on Celery's event loop, or on a selector of its own.
        self._hub: Any = None
        self._selector: selectors.BaseSelector | None = None
        self._timer: Any = None
        self._timer_at = math.inf

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None

    def wake(self) -> None:
        """Ask for a tick. Any thread may call it."""
        if not self._is_woken:
            self._is_woken = True
            with suppress(OSError):
                self._wake_writer.send(b"!")

    def attach(self, hub: Any) -> None:
        """Run on Celery's event loop.

        Jobs are always delivered from a file callback. One delivered from a timer could wait for a
        whole poll, because the prefork pool prepares its writes earlier in the loop.
        """
        self._hub = hub
        self._listen(self._wake_reader.fileno(), self._on_wake)
        self.wake()

    def wait(self, timeout: float | None) -> bool:
        """Run on the caller's thread until something is delivered, or the time is up."""
        self._open_selector()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        pause = 0.0
        while not self._is_closed:
            if self._selector:
                for key, _ in self._selector.select(pause):
                    key.data()
            else:
                time.sleep(min(pause, UNWATCHED_POLL_SECONDS))
            if self._tick():
                return True
            if (now := time.monotonic()) >= deadline:
                break
            pause = max(0.0, min(deadline, self._next_tick()) - now)
        return False

    def listen(self, fd: int, callback: Callable[[], None]) -> None:
        """Have `wait` also call back, before its next tick, when this is readable."""
        self._open_selector()
        self._listen(fd, callback)

    def _open_selector(self) -> None:
        if self._selector is None and self._hub is None:
            self._selector = selectors.DefaultSelector()
            self._listen(self._wake_reader.fileno(), self._on_wake)

    def _listen(self, fd: int, callback: Callable[[], None]) -> None:
        if self._selector:
            self._selector.register(fd, selectors.EVENT_READ, callback)
        else:
            self._hub.add_reader(fd, self._on_loop, callback)

    def _unlisten(self, fd: int) -> None:
        if self._selector:
            self._selector.unregister(fd)
        elif self._hub and fd in self._hub.readers:
            self._hub.remove(fd)

    def _on_loop(self, callback: Callable[[], None]) -> None:
        callback()
        self._tick()
        when, now = self._next_tick(), time.monotonic()
        if not self._is_closed and (when < self._timer_at or self._timer_at <= now):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._hub.call_later(when - now, self.wake), when

    def _on_wake(self) -> None:
        with suppress(OSError):
            self._wake_reader.recv(4096)
        self._is_woken = False

    def _on_notification(self) -> None:
        try:
            self._notified |= self._watcher.drain() if self._watcher else set()
        except QueueUnavailable:
            self._drop_watcher()
            self._next_poll = min(self._next_poll, time.monotonic() + UNWATCHED_POLL_SECONDS)

    def _next_tick(self) -> float:
        return min([self._next_poll, *(source.next_tick for source in self.sources)])

    def _tick(self) -> bool:
        if is_poll := time.monotonic() >= self._next_poll:
            self._watch()
            interval = POLL_SECONDS if self._watcher else UNWATCHED_POLL_SECONDS
            self._next_poll = time.monotonic() + (self._poll_seconds or interval)
        notified, self._notified = self._notified, set()
        delivered = False
        for source in list(self.sources):
            delivered |= source.tick(notified, is_poll)
        return delivered

    def _watch(self) -> None:
        if self._outages != self._health.outages and self._watcher and self._watcher.is_remote:
            self._drop_watcher()  # Its connection may have gone silent too.
        self._outages = self._health.outages
        if self._watcher is None and not self._health.is_down:
            with suppress(QueueUnavailable), self._health.contact():
                self._watcher = self.watch()
            if self._watcher:
                self._watcher_fd = self._watcher.fileno()
                self._listen(self._watcher_fd, self._on_notification)

    def _drop_watcher(self) -> None:
        if self._watcher:
            self._unlisten(self._watcher_fd)
            self._watcher.close()
            self._watcher = None

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._timer:
                self._timer.cancel()
            self._drop_watcher()
            self._unlisten(self._wake_reader.fileno())
            for resource in (self._selector, self._wake_reader, self._wake_writer):
                if resource:
                    resource.close()
