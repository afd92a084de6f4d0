"""Notices that the storage is out of reach, and waits for it on a thread of its own.

While `is_down` is set, the worker's event loop leaves the storage alone, and so keeps answering
its broker and its pool.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from celery_jobs.errors import ConfigurationError, Contention, QueueUnavailable
from celery_jobs.storage import Storage
from celery_jobs.ticker import Ticker

logger = logging.getLogger(__name__)

PROBE_SECONDS = 0.25
#: Contention that lasts longer than this is waited out off the event loop, as an outage is.
BRIEF_SECONDS = 1.0
#: Errors that say nothing against the request itself. Any other is a refusal of it.
UNREACHABLE = (QueueUnavailable, ConfigurationError, OSError)


class StorageHealth:
    def __init__(self, storage: Storage) -> None:
        self.is_down = False
        self.outages = 0
        #: Called, from another thread, when the storage answers again.
        self.on_recovery: Callable[[], None] = lambda: None
        self._storage = storage
        self._is_reported = False
        self._prober = Ticker("jobs-probe", self._probe, lambda: self.is_down)

    @contextmanager
    def contact(self, *, may_refuse: bool = False) -> Iterator[None]:
        """Wrap a use of the storage, so that its errors come out as `QueueUnavailable`.

        With `may_refuse`, a refusal of the request comes out as it is, and is no outage.
        """
        began = time.monotonic()
        try:
            yield
        except Contention as error:
            if time.monotonic() - began > BRIEF_SECONDS:
                logger.warning("The storage is busy: %s", error)
                self._go_down(0.0)
            raise
        except Exception as error:
            if may_refuse and not isinstance(error, UNREACHABLE):
                raise
            if not self._is_reported:
                self._is_reported = True
                is_expected = isinstance(error, QueueUnavailable | ConfigurationError)
                logger.error("The storage is unavailable: %s", error, exc_info=not is_expected)
            self._go_down(PROBE_SECONDS)
            if isinstance(error, QueueUnavailable):
                raise
            raise QueueUnavailable(str(error)) from error
        if self._is_reported and not self.is_down:
            self._is_reported = False
            logger.warning("The storage is available again")

    def _go_down(self, wait: float) -> None:
        self.outages += not self.is_down
        self.is_down = True
        self._prober.start(wait)

    def _probe(self) -> float:
        try:
            self.probe()
        except QueueUnavailable:
            return PROBE_SECONDS
        self.is_down = False
        self.on_recovery()
        return 0.0

    def probe(self) -> None:
        """Make a request that shows whether the storage works. Its owner may replace this."""
        with self.contact():
            self._storage.count("celery-jobs.probe")

    def close(self) -> None:
        self._prober.stop()
