"""The pool as Celery sees it: it keeps the children running, and passes orders on to them."""

import logging
import math
import signal
import tempfile
import time
from contextlib import suppress
from itertools import count, islice
from typing import Any

from billiard.pool import EX_RECYCLE
from celery import signals
from celery.concurrency.base import BasePool
from celery.worker import state

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.storage import FullStorage
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Budget
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool.autoscale import Autoscaling
from celery_jobs.worker.pool.child import Orders
from celery_jobs.worker.pool.child_process import ChildProcess
from celery_jobs.worker.request import is_cold_shutdown

logger = logging.getLogger(__name__)

#: Between two looks at the children: while a job runs, soon after, and once all is quiet.
BUSY_TICK_SECONDS, ALERT_TICK_SECONDS, IDLE_TICK_SECONDS = 0.02, 0.04, 0.12
ALERT_SECONDS = 1.0
DEFAULT_STRATEGY = "celery.worker.strategy:default"


class Pool(BasePool):  # type: ignore[misc]
    """Set `worker_pool = "celery_jobs:Pool"`. It needs a `jobs+…://` broker."""

    limit: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runtime = runtime = runtime_of(self.app)
        self._refuse_what_it_cannot_honour()
        self._claims = Claims(runtime.lasting_storage, runtime.settings)
        self._completer = Completer(runtime, self._claims)
        self._autoscaling = Autoscaling(self._claims)
        self.quarantine_lock = tempfile.TemporaryFile()  # noqa: SIM115
        self.next_tick = 0.0
        self._consumer: Any = None
        self._children: list[ChildProcess] = []
        self._revoked: set[str] = set()
        self._clock = -1
        self._alert_until = 0.0
        self._is_supervising = False

    def _refuse_what_it_cannot_honour(self) -> None:
        app, runtime = self.app, self._runtime
        own_strategy = [
            task.name for task in app.tasks.values() if task.Strategy != DEFAULT_STRATEGY
        ]
        fanout = [
            q.alias or q.name
            for q in app.amqp.queues.consume_from.values()
            if q.exchange and q.exchange.type == "fanout" and q.auto_delete
        ]
        if runtime.broker is not Broker.STORAGE:
            problem = "a stock broker, as its children claim straight from the storage"
        elif not isinstance(runtime.lasting_storage, FullStorage):
            problem = "a storage that has only the core interface"
        elif not self.forking_enable or self.options.get("threads"):
            problem = "a system or a setting (spawn, gevent) that rules out fork and the event loop"
        elif own_strategy:
            problem = f"the Strategy of {', '.join(own_strategy)}"
        elif fanout:
            problem = f"the broadcast queue {', '.join(fanout)}"
        else:
            return
        raise ConfigurationError(
            f"celery_jobs:Pool cannot work with {problem}; use the prefork pool"
        )

    def check_rate_limits(self, app: Any, disabled: bool) -> None:
        if not disabled and (
            names := [task.name for task in app.tasks.values() if task.rate_limit]
        ):
            raise ConfigurationError(
                f"celery_jobs:Pool cannot honour the rate_limit of {', '.join(names)}; use a Job's "
                "throttle, or the prefork pool"
            )

    def take_over(self, consumer: Any, poller: Poller) -> None:
        """The main process claims nothing. Its fetcher only knows the queues."""
        self._consumer, consumer.fetcher.budget = consumer, Budget()
        poller.sources.append(self)
        poller.on_command = self._catch_up

    # Supervision

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        now = time.monotonic()
        if not notified.isdisjoint(self._consumer.fetcher.queues):
            self._alert_until = now + ALERT_SECONDS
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
            busy = sum([self._look_after(child) for child in list(self._children)])
            if self.active and state.should_stop is None and state.should_terminate is None:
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
                    child.supervise(slow_after=0.0)

    def _look_after(self, child: ChildProcess, is_blameless: bool = False) -> bool:
        """Return whether the child is busy."""
        if counts := child.read_counts():
            state.total_count.update(counts)
            state.all_total_count[0] += counts.total()
            self._autoscaling.has_worked = True
        process = child.process
        with suppress(QueueUnavailable):
            if process.is_alive():
                return child.supervise()
            if not self._claims.health.is_down:
                if process.exitcode not in (0, EX_RECYCLE) and not is_blameless:
                    logger.error("Process %r exited with %s", process.name, process.exitcode)
                child.recover(is_blameless)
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
                ChildProcess(self._runtime, self._consumer, self._claims, self._completer, index)
            )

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

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        for child in self._children:
            if child.process.pid == pid:
                child.terminate(signal or 15)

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
        self._finish(is_blameless=False)

    def on_terminate(self) -> None:
        for child in self._children:
            child.signal(signal.SIGKILL)
            child.process.join(5)
        self._finish(is_blameless=True)

    def _finish(self, is_blameless: bool) -> None:
        for child in list(self._children):
            self._look_after(child, is_blameless)
        with suppress(QueueUnavailable):
            self._claims.close()

    def _get_info(self) -> dict[str, Any]:
        return {
            **super()._get_info(),
            "processes": [child.process.pid for child in self._children],
            "max-tasks-per-child": self.options.get("maxtasksperchild") or "N/A",
            "timeouts": (self.options.get("soft_timeout") or 0, self.options.get("timeout") or 0),
        }
