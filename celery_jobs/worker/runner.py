"""Runs jobs one at a time on a background thread, for programs that have no worker."""

import logging
import math
import threading
import time
from collections.abc import Iterable

from celery_jobs import parsing
from celery_jobs.errors import Contention, QueueUnavailable
from celery_jobs.execution import django_connections
from celery_jobs.runtime import Runtime
from celery_jobs.worker.inline import Inline
from celery_jobs.worker.poller import Poller

logger = logging.getLogger(__name__)

#: The break after `batch_size` jobs in a row, in which the program has the interpreter to itself.
BREAK_SECONDS = 0.01


class Runner:
    """Get it from `JobQueue.runner`. As a context manager, it starts and stops."""

    def __init__(
        self,
        runtime: Runtime,
        queues: Iterable[str] | None,
        min_delay: float,
        batch_size: int,
        poll_interval: float,
    ) -> None:
        self._runtime, self._queues = runtime, queues
        self._min_delay = parsing.seconds("min_delay", min_delay)
        self._batch_size = parsing.integer("batch_size", batch_size, 1)
        self._poll_interval = parsing.seconds("poll_interval", poll_interval, 0.01)
        self._thread: threading.Thread | None = None
        self._poller: Poller | None = None
        self._changed = threading.Condition()
        self._paused = self._stopping = self._busy = False

    @property
    def running(self) -> bool:
        """Whether it has been started, and is neither paused nor stopped."""
        return bool(self._thread and self._thread.is_alive()) and not (
            self._paused or self._stopping
        )

    def start(self) -> Runner:
        if self._stopping:
            self.stop()
        if not (self._thread and self._thread.is_alive()):
            inline = Inline(self._runtime, self._queues)  # A bad setting raises here.
            self._paused = self._stopping = False
            self._thread = threading.Thread(
                target=self._work, args=[inline], name="jobs-runner", daemon=True
            )
            self._thread.start()
        return self

    def pause(self, wait: bool = True) -> None:
        """Start no more jobs. With `wait`, return once the current one has ended and is stored."""
        with self._changed:
            self._paused = True
            if wait and threading.current_thread() is not self._thread:
                self._changed.wait_for(lambda: not self._busy)

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify_all()
        self._wake()

    def stop(self, timeout: float | None = None) -> bool:
        """Let the current job end, and end the thread. Returns False if `timeout` ran out first."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._wake()
        if self._thread and threading.current_thread() is not self._thread:
            self._thread.join(timeout)
        return not (self._thread and self._thread.is_alive())

    def __enter__(self) -> Runner:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _wake(self) -> None:
        if poller := self._poller:
            self._alarm.is_woken = True
            poller.wake()

    def _work(self, inline: Inline) -> None:
        self._runtime.app.set_current()
        self._alarm, poller = (
            _Alarm(),
            Poller(inline.claims.storage, inline.claims.health, self._poll_interval),
        )
        poller.sources.append(self._alarm)
        self._poller, inline.claims.health.on_recovery = poller, self._wake
        inline.maintenance.start()
        self._runtime.on_dispatch.append(self._wake)
        try:
            with inline:
                poller.wait(0)  # Begin to watch before the first look.
                self._loop(inline, poller)
        except QueueUnavailable as error:
            logger.error("The runner stopped while the storage was unavailable: %s", error)
        finally:
            self._runtime.on_dispatch.remove(self._wake)
            inline.maintenance.stop()
            self._poller = None
            poller.close()

    def _loop(self, inline: Inline, poller: Poller) -> None:
        in_a_row = 0
        while self._may_go_on():
            if self._step(inline) is None:
                in_a_row = 0
                poller.wait(None)
                continue
            in_a_row += 1
            if pause := max(self._min_delay, BREAK_SECONDS * (in_a_row % self._batch_size == 0)):
                with self._changed:
                    self._changed.wait_for(lambda: self._stopping, pause)

    def _may_go_on(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or not self._paused)
            self._busy = not self._stopping
            return self._busy

    def _step(self, inline: Inline) -> int | None:
        claims = inline.claims
        try:
            ran = None if claims.health.is_down else inline.step()
            claims.try_flush()
            if ran is None and not claims.health.is_down:
                self._alarm.next_tick = time.monotonic() + inline.fetcher.seconds_until_due()
            return ran
        except Contention:
            return 0
        except SystemExit, KeyboardInterrupt:  # A job's own, and on record as its crash.
            return 1
        except Exception as error:
            logger.error(
                "The runner will try again: %s",
                error,
                exc_info=not isinstance(error, QueueUnavailable),
            )
            return None
        finally:
            django_connections.close(unusable_only=False)
            with self._changed:
                self._busy = False
                self._changed.notify_all()


class _Alarm:
    """Ends the poller's wait whenever there may be a job."""

    is_woken = False
    next_tick = math.inf

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        is_due = time.monotonic() >= self.next_tick
        is_woken, self.is_woken = self.is_woken, False
        if is_due:
            self.next_tick = math.inf
        return bool(is_woken or notified or is_poll or is_due)
