"""The pool as Celery sees it: it keeps the children running, and passes orders on to them."""

import logging
import math
import signal
import tempfile
import time
from contextlib import suppress
from itertools import count, islice
from typing import Any

from billiard.common import TERM_SIGNAL, human_status
from billiard.pool import EX_RECYCLE
from celery import signals
from celery.concurrency.base import BasePool
from celery.worker import state

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import CONTROL_TOPIC, require_full
from celery_jobs.ticker import Ticker
from celery_jobs.worker import shutdown
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Budget
from celery_jobs.worker.heartbeat import Started
from celery_jobs.worker.leases import RETRY_SECONDS
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool import slow_jobs
from celery_jobs.worker.pool.autoscale import Autoscaling
from celery_jobs.worker.pool.child import Orders
from celery_jobs.worker.pool.child_process import KILL_SECONDS, ChildProcess
from celery_jobs.worker.request import is_cold_shutdown

logger = logging.getLogger(__name__)

#: Between two looks at the children: while a job runs, soon after, and once all is quiet.
BUSY_TICK_SECONDS, ALERT_TICK_SECONDS, IDLE_TICK_SECONDS = 0.02, 0.04, 0.12
ALERT_SECONDS = 1.0


def rate_limited(app: Any) -> list[str]:
    return [task.name for task in app.tasks.values() if task.rate_limit]


class Pool(BasePool):  # type: ignore[misc]
    """The fast pool, in which each child claims for itself. It needs a `jobs+…://` broker."""

    limit: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runtime = runtime = runtime_of(self.app)
        self._claims = Claims(runtime.lasting_storage, runtime.settings)
        require_full(runtime.lasting_storage, "celery_jobs:Pool").share_connections()
        self._autoscaling = Autoscaling(self._claims)
        self.quarantine_lock = tempfile.TemporaryFile()  # noqa: SIM115
        self.next_tick = 0.0
        self._consumer: Any = None
        self._children: list[ChildProcess] = []
        self._revoked: set[str] = set()
        self._clock, self._patience = -1, math.inf
        self._alert_until = 0.0
        self._is_supervising = False
        self._renewer = Ticker("jobs-leases", self._renew, lambda: True)

    def check_rate_limits(self, app: Any, disabled: bool) -> None:
        if not disabled and (names := rate_limited(app)):
            for name in names:  # Celery's command has set it already.
                app.tasks[name].rate_limit = None
            raise ConfigurationError(
                f"celery_jobs:Pool cannot honour the rate_limit of {', '.join(names)}; use a Job's "
                "throttle, or start the worker with -P prefork"
            )

    def take_over(self, consumer: Any, poller: Poller) -> None:
        """The main process claims nothing. Its fetcher only knows the queues."""
        self._consumer, consumer.fetcher.budget = consumer, Budget()
        self._poller = poller
        self._completer = Completer(self._runtime, self._claims, consumer.hostname)
        poller.sources.insert(0, self)  # The children are woken before anything else is done.
        poller.on_command = self._catch_up
        self._renewer.start(0.0)

    def _renew(self) -> float:
        """A child renews its leases too, but cannot while a job's C code holds the GIL."""
        claims = self._claims
        if started := [claim for child in list(self._children) for claim in child.started_claims()]:
            try:
                with claims.health.contact():
                    claims.storage.renew(started, claims.leases.seconds)
            except QueueUnavailable:
                return RETRY_SECONDS
        return claims.leases.seconds / 4

    def started(self) -> Started:
        """For the heartbeat's thread."""
        return Started([job for child in list(self._children) for job in child.started_jobs()], [])

    # Supervision

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        now = time.monotonic()
        if has_jobs := not notified.isdisjoint(self._consumer.fetcher.queues):
            self._alert_until = now + ALERT_SECONDS
        has_jobs |= is_poll and not self._poller.is_watching
        if has_jobs or CONTROL_TOPIC in notified:
            for child in self._children:
                child.relay.send(has_jobs, CONTROL_TOPIC in notified)
        if notified:  # Of jobs, or of a control message.
            self.next_tick = min(self.next_tick, now + ALERT_TICK_SECONDS)
        if now >= self.next_tick:
            if is_busy := self._supervise():
                self._alert_until = now + ALERT_SECONDS
            pause = ALERT_TICK_SECONDS if now < self._alert_until else IDLE_TICK_SECONDS
            self.next_tick = time.monotonic() + (BUSY_TICK_SECONDS if is_busy else pause)
        return False

    def _supervise(self) -> bool:
        """Return whether any job is running."""
        if self._is_supervising:  # A cold shutdown, from its signal handler.
            return False
        self._is_supervising = True
        try:
            busy = self._look_after_all()
            if self.active and not shutdown.has_begun():
                self._pass_on_revokes()
                self._keep_numbers()
                orders = self._orders()
                for child in self._children:
                    child.tell(orders)
                scaler = getattr(self._consumer.controller, "autoscaler", None)
                self._autoscaling.scale_if_due(scaler, orders.queues, busy)
            return busy > 0
        finally:
            self._is_supervising = False

    def _catch_up(self) -> None:
        """A command, such as to terminate a job, has to find even one that has only just begun."""
        with suppress(QueueUnavailable):
            for child in () if self._claims.health.is_down else list(self._children):
                if child.process.is_alive():
                    child.give_back(math.inf)  # Or a claimed job could start after this look.
                    child.supervise(at_once=True)

    def _look_after_all(self) -> int:
        """Return how many children are busy."""
        children, as_of, records = list(self._children), time.monotonic(), {}
        slow = [entry for child in children for entry in child.new_slow_jobs()]
        if slow and not self._claims.health.is_down:
            with suppress(QueueUnavailable):
                records = slow_jobs.fetch(self._claims, slow)
        for child in children:
            child.slow_jobs.fetched = records
        try:
            return sum([self._look_after(child, as_of) for child in children])
        finally:
            records.clear()

    def _look_after(self, child: ChildProcess, as_of: float | None = None) -> bool:
        """Return whether the child is busy."""
        if counts := child.read_counts():
            state.total_count.update(counts)
            state.all_total_count[0] += counts.total()
            self._autoscaling.has_worked = True
        process = child.process
        with suppress(QueueUnavailable):
            if process.is_alive():
                return child.supervise(as_of=as_of)
            if not self._claims.health.is_down:
                if process.exitcode not in (0, EX_RECYCLE) and not child.was_terminated:
                    status = human_status(process.exitcode)
                    logger.error(
                        "Process %r pid:%r exited with %r", process.name, process.pid, status
                    )
                child.recover()
                # A cold shutdown's signal handler may have come in between, and done the same.
                self._children = [other for other in self._children if other is not child]
        return False

    def _keep_numbers(self) -> None:
        alive = [child for child in self._children if child.process.is_alive()]
        working = [child for child in alive if not child.is_stopping]
        for child in sorted(working, key=lambda one: -len(one.slow_jobs))[self.limit :]:
            child.is_stopping = True
        free = (n for n in count() if n not in {child.index for child in alive})
        for index in islice(free, max(0, self.limit - len(working))):
            signals.worker_before_create_process.send(sender=self)
            self._children.append(
                ChildProcess(
                    self._runtime,
                    self._consumer,
                    self._claims,
                    self._completer,
                    index,
                    self._patience,
                )
            )
        # As under prefork, only the first children may take as long as they like to start.
        self._patience = self.app.conf.worker_proc_alive_timeout or math.inf

    def _orders(self) -> Orders:
        eventer = self._consumer.event_dispatcher
        events = eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)
        return Orders(
            sorted(self._consumer.fetcher.queues), bool(events), dict(state.revoked_stamps)
        )

    def _pass_on_revokes(self) -> None:
        if self._clock != self.app.clock.value:  # Each control message moves the clock.
            self._clock, known = self.app.clock.value, set(state.revoked)
            revoked, self._revoked = known - self._revoked, known
            for child in self._children:
                child.revoked += revoked

    # What Celery asks of a pool

    def on_apply(self, *args: Any, **kwargs: Any) -> None:
        """Only a broadcast comes here, from a queue that was added after the start."""
        logger.error("celery_jobs:Pool cannot run a broadcast task; use -P prefork")

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        for child in self._children:
            if child.process.pid == pid:
                child.terminate(signal or TERM_SIGNAL)

    def grow(self, n: int = 1) -> None:
        self.limit += n

    def shrink(self, n: int = 1) -> None:
        self.limit = max(0, self.limit - n)

    def restart(self) -> None:
        for child in self._children:
            child.is_stopping = True
            child.tell(self._orders())

    def on_close(self) -> None:
        self.restart()

    def on_stop(self) -> None:
        if is_cold_shutdown():
            self.on_terminate()
            return
        self.close()
        while any(child.process.is_alive() for child in self._children):
            self._supervise()
            time.sleep(BUSY_TICK_SECONDS)
        self._finish()

    def on_terminate(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        for child in self._children:
            child.terminate(TERM_SIGNAL)
        for child in self._children:
            child.process.join(max(0.001, deadline - time.monotonic()))
            child.signal(signal.SIGKILL)
            child.process.join(5)
        self._finish()

    def _finish(self) -> None:
        self._renewer.stop()
        for child in list(self._children):
            self._look_after(child)
        with suppress(QueueUnavailable):
            self._claims.close()

    def _get_info(self) -> dict[str, Any]:
        return {
            **super()._get_info(),
            "processes": [child.process.pid for child in self._children],
            "max-tasks-per-child": self.options.get("maxtasksperchild") or "N/A",
            "put-guarded-by-semaphore": False,
            "writes": "N/A",
            "timeouts": (self.options.get("soft_timeout") or 0, self.options.get("timeout") or 0),
        }
