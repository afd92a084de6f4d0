"""Decides when to look in the storage: on a wake-up, when a job falls due, and now and then."""

import math
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import FullStorage, Watcher
from celery_jobs.worker.claims import Claims

POLL_SECONDS = 1.0
UNWATCHED_POLL_SECONDS = 0.1


class Source(Protocol):
    #: When it next wants a turn, by the monotonic clock.
    next_turn: float

    def turn(self, news: set[str], poll: bool) -> bool:
        """Deliver what there is, and return whether there was anything."""


class Poller:
    def __init__(self, claims: Claims, poll_seconds: float | None = None) -> None:
        self._poll_seconds = poll_seconds
        self.claims = claims
        self.sources: list[Source] = []
        #: Called just before a remote control command is delivered.
        self.on_command: Callable[[], None] = lambda: None
        self._bell, self._rope = socket.socketpair()
        self._bell.setblocking(False)
        self._rope.setblocking(False)
        self._rung = False
        self._watcher: Watcher | None = None
        self._news: set[str] = set()
        self._next_poll = 0.0
        self._hub: Any = None
        self._selector: selectors.BaseSelector | None = None
        self._timer: Any = None
        self._timer_at = math.inf
        self._closed = False

    def wake(self) -> None:
        """Ask for a turn. Any thread may call it."""
        if not self._rung:
            self._rung = True
            with suppress(OSError):
                self._rope.send(b"!")

    def attach(self, hub: Any) -> None:
        """Run on Celery's event loop.

        Jobs are always delivered from a file callback. One delivered from a timer or a tick could
        wait for a whole poll, because the prefork pool arms its writes in a tick of its own.
        """
        self._hub = hub
        self._listen(self._bell.fileno(), self._on_bell)
        self.wake()

    def wait(self, timeout: float | None) -> bool:
        """Run on the caller's thread until something is delivered, or the time is up."""
        self._open_selector()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        pause = 0.0
        while not self._closed:
            if self._selector:
                for key, _ in self._selector.select(pause):
                    key.data()
            else:
                time.sleep(min(pause, UNWATCHED_POLL_SECONDS))
            if self._turn():
                return True
            if (now := time.monotonic()) >= deadline:
                break
            pause = max(0.0, min(deadline, self._next_turn()) - now)
        return False

    def listen(self, fd: int, callback: Callable[[], None]) -> None:
        """Have `wait` also call back, before its next turn, when this is readable."""
        self._open_selector()
        self._listen(fd, callback)

    def _open_selector(self) -> None:
        if self._selector is None and self._hub is None:
            self._selector = selectors.DefaultSelector()
            self._listen(self._bell.fileno(), self._on_bell)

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
        self._turn()
        when, now = self._next_turn(), time.monotonic()
        if not self._closed and (when < self._timer_at or self._timer_at <= now):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._hub.call_later(when - now, self.wake), when

    def _on_bell(self) -> None:
        with suppress(OSError):
            self._bell.recv(4096)
        self._rung = False

    def _on_news(self) -> None:
        try:
            self._news |= self._watcher.drain() if self._watcher else set()
        except QueueUnavailable:
            self._drop_watcher()
            self._next_poll = min(self._next_poll, time.monotonic() + UNWATCHED_POLL_SECONDS)

    def _next_turn(self) -> float:
        return min([self._next_poll, *(source.next_turn for source in self.sources)])

    def _turn(self) -> bool:
        poll = time.monotonic() >= self._next_poll
        if poll:
            self._watch()
            interval = POLL_SECONDS if self._watcher else UNWATCHED_POLL_SECONDS
            self._next_poll = time.monotonic() + min(
                self._poll_seconds or interval, self.claims.lease / 4
            )
        news, self._news = self._news, set()
        delivered = False
        for source in list(self.sources):
            delivered |= source.turn(news, poll)
        return delivered

    def _watch(self) -> None:
        storage = self.claims.storage
        if self._watcher is None and isinstance(storage, FullStorage) and not self.claims.down:
            with suppress(QueueUnavailable), self.claims.contact():
                self._watcher = storage.watch()
            if self._watcher:
                self._watched = self._watcher.fileno()
                self._listen(self._watched, self._on_news)

    def _drop_watcher(self) -> None:
        if self._watcher:
            self._unlisten(self._watched)
            self._watcher.close()
            self._watcher = None

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._timer:
                self._timer.cancel()
            self._drop_watcher()
            self._unlisten(self._bell.fileno())
            for resource in (self._selector, self._bell, self._rope):
                if resource:
                    resource.close()
