"""A daemon thread that repeats some work for as long as it is needed."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Ticker:
    def __init__(self, name: str, tick: Callable[[], float], is_needed: Callable[[], bool]) -> None:
        """`tick` returns the seconds until its next call. The thread ends once it is not needed."""
        self._name, self._tick, self._is_needed = name, tick, is_needed
        self._lock = threading.Lock()
        #: Set to end the running thread. None while there is no thread.
        self._stop: threading.Event | None = None

    def start(self, delay: float) -> None:
        """Make sure that the thread runs. A new one first waits for `delay` seconds."""
        with self._lock:
            if self._stop is None:
                self._stop = stop = threading.Event()
                threading.Thread(
                    target=self._run, args=(stop, delay), name=self._name, daemon=True
                ).start()

    def stop(self) -> None:
        with self._lock:
            if self._stop:
                self._stop.set()
            self._stop = None

    def _run(self, stop: threading.Event, delay: float) -> None:
        while not stop.wait(delay):
            try:
                delay = self._tick()
            except Exception:
                logger.exception("The thread %s will try again", self._name)
                delay = 1.0
            with self._lock:
                if self._stop is stop and not self._is_needed():
                    self._stop = None
                    return
