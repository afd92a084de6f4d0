"""Wakes workers for the jobs that an application stores in its own transaction, once that commits.

A process that ends first leaves them to the workers' next poll.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from celery_jobs.errors import ConfigurationError, QueueUnavailable, StorageRefused
from celery_jobs.ticker import Ticker

#: It looks after a tenth of the time that the youngest transaction has taken, within these limits.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.005, 0.1
GIVE_UP_SECONDS = 60.0

#: The id of a transaction, and a topic.
type Wanted = tuple[str, str]


class LateNotifier:
    def __init__(self, notify_if_ended: Callable[[list[Wanted]], Iterable[Wanted]]) -> None:
        """`notify_if_ended` returns those whose transaction has ended."""
        self._notify_if_ended = notify_if_ended
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._since: dict[Wanted, float] = {}
        self._ticker = Ticker("jobs-notify", self._tick, lambda: bool(self._since))

    def add(self, transaction: str, topics: Iterable[str]) -> None:
        if self._pid != os.getpid():
            self._reset()
        self._since |= {(transaction, topic): time.monotonic() for topic in topics}
        with suppress(RuntimeError):  # No thread can be started.
            self._ticker.start(MIN_PAUSE_SECONDS)

    def _tick(self) -> float:
        since, now = self._since.copy(), time.monotonic()
        done = [wanted for wanted in since if now - since[wanted] > GIVE_UP_SECONDS]
        try:
            done += self._notify_if_ended(list(since))
        except QueueUnavailable, ConfigurationError, StorageRefused:
            done = list(since)
        for wanted in done:
            self._since.pop(wanted, None)
        pause = (now - max(since.values(), default=now)) / 10
        return min(max(MIN_PAUSE_SECONDS, pause), MAX_PAUSE_SECONDS)
