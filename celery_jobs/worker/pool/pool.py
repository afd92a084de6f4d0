"""The pool as Celery sees it: it keeps the children running, and passes news on to them."""

import logging
import math
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from celery import signals
from celery.concurrency.base import BasePool
from celery.worker import state

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.storage import FullStorage
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool.child_process import ChildProcess

logger = logging.getLogger(__name__)

#: Between two looks at the children: while a job runs, soon after, and once all is quiet.
BUSY_TICK_SECONDS, ALERT_TICK_SECONDS, IDLE_TICK_SECONDS = 0.02, 0.04, 0.12
ALERT_SECONDS = 1.0
SCALE_SECONDS = 0.25
DEFAULT_STRATEGY = "celery.worker.strategy:default"


class Pool(BasePool):  # type: ignore[misc]
    """Set `worker_pool = "celery_jobs:Pool"`. It needs a `jobs+…://` broker."""

    limit: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runtime = runtime = runtime_of(self.app)
        self._refuse_what_it_cannot_honour()
        self._claims = Claims.configured(runtime.lasting_storage, runtime.settings)
        self.quarantine_lock = tempfile.TemporaryFile()  # noqa: SIM115
        self._consumer: Any = None
        self._handles: list[ChildProcess] = []
        self._queues: list[str] = []
        self._told: Any = None
        self._revoked: set[str] = set()
        self._clock = -1
        self._next_scaling = 0.0
        self._worked = self._supervising = False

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
            problem = "a storage that is not FullStorage"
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

    def feed_for(self, consumer: Any) -> Callable[..., Fetcher]:
        self._consumer = consumer
        return lambda poller, deliver: _Supervisor(poller, deliver, self)

    # Supervision

    def supervise(self, queues: list[str]) -> bool:
        """Return whether any job is running."""
        if self._supervising:  # A cold shutdown, from its signal handler.
            return False
        self._supervising, self._queues = True, queues
        try:
            busy = [self._look_after(handle) for handle in list(self._handles)]
            if (
                self._state == self.RUN
                and state.should_stop is None
                and state.should_terminate is None
            ):
                self._keep_numbers()
                self._pass_on_news()
                self._autoscale(sum(busy))
            return any(busy)
        finally:
            self._supervising = False

    def catch_up(self) -> None:
        """A command, such as to terminate a job, has to find even one that has only just begun."""
        with suppress(QueueUnavailable):
            for handle in () if self._claims.down else list(self._handles):
                if handle.process.is_alive():
                    handle.give_back(math.inf)  # Or a claimed job could start after this look.
                    handle.supervise(slow_after=0.0)

    def _look_after(self, handle: ChildProcess, blameless: bool = False) -> bool:
        with suppress(QueueUnavailable):
            if handle.process.is_alive():
                return handle.supervise()
            if not self._claims.down:
                if handle.process.exitcode not in (0, 155) and not blameless:
                    logger.error(
                        "Process %r exited with %s", handle.process.name, handle.process.exitcode
                    )
                handle.bury(blameless)
                # A cold shutdown's signal handler may have come in between, and done the same.
                self._handles = [other for other in self._handles if other is not handle]
        return False

    def _keep_numbers(self) -> None:
        working = [
            handle for handle in self._handles if not handle.stopping and handle.process.is_alive()
        ]
        for handle in sorted(working, key=lambda one: len(one.shadows), reverse=True)[self.limit :]:
            self._retire(handle)
        for _ in range(self.limit - len(working)):
            taken = {handle.index for handle in self._handles if handle.process.is_alive()}
            index = next(n for n in count() if n not in taken)
            signals.worker_before_create_process.send(sender=self)
            self._handles.append(
                ChildProcess(self._runtime, self._consumer, self._claims, self, index)
            )
            self._handles[-1].tell(**self._news())

    def _retire(self, handle: ChildProcess) -> None:
        handle.stopping = True
        handle.tell(**self._news())

    def _news(self) -> dict[str, Any]:
        eventer = self._consumer.event_dispatcher
        events = bool(
            eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)
        )
        return {
            "queues": sorted(self._queues),
            "events": events,
            "stamps": dict(state.revoked_stamps),
        }

    def _pass_on_news(self) -> None:
        news, revoked = self._news(), []
        if self._clock != self.app.clock.value:  # Each control message moves the clock.
            self._clock, known = self.app.clock.value, set(state.revoked)
            revoked, self._revoked = list(known - self._revoked), known
        if revoked or news != self._told:
            self._told = news
            # Marked in the storage and given back, a revoked job reaches any child as cancelled.
            if revoked and isinstance(storage := self._claims.storage, FullStorage):
                with suppress(QueueUnavailable), self._claims.contact():
                    storage.cancel(
                        [
                            job.key
                            for job in storage.find([id for id in revoked if isinstance(id, str)])
                        ]
                    )
            for handle in self._handles:
                handle.give_back(math.inf)
                handle.tell(**news)

    def note_work(self) -> None:
        self._worked = True

    def _autoscale(self, busy: int) -> None:
        """Celery's autoscaler counts reserved requests, so stand-ins are put among those."""
        scaler = getattr(self._consumer.controller, "autoscaler", None)
        if scaler is None or time.monotonic() < self._next_scaling or self._claims.down:
            return
        self._next_scaling, storage = time.monotonic() + SCALE_SECONDS, self._claims.storage
        assert isinstance(storage, FullStorage)
        wanted = busy - len(state.active_requests)
        with suppress(QueueUnavailable), self._claims.contact():
            for queue in self._queues:
                due = storage.next_due([queue]) == 0 if hasattr(storage, "next_due") else False
                ready = storage.pending(queue, ["ready"])
                wanted += due + sum(
                    1 for _ in zip(range(scaler.max_concurrency), ready, strict=False)
                )
        stand_ins = [_StandIn() for _ in range(min(wanted, scaler.max_concurrency))]
        state.reserved_requests.update(stand_ins)
        try:
            scaler.maybe_scale(
                *(
                    [True]
                    if (wanted or self._worked) and hasattr(scaler, "on_task_received")
                    else []
                )
            )
        finally:
            state.reserved_requests.difference_update(stand_ins)
            self._worked = False

    # What Celery asks of a pool

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        for handle in self._handles:
            if handle.process.pid == pid:
                handle.terminate(signal or 15)

    def grow(self, n: int = 1) -> None:
        self.limit += n

    def shrink(self, n: int = 1) -> None:
        self.limit = max(0, self.limit - n)

    def restart(self) -> None:
        for handle in self._handles:
            self._retire(handle)

    def on_close(self) -> None:
        if self._consumer:
            self.restart()

    def on_stop(self) -> None:
        if state.should_terminate is not None and state.should_terminate is not False:
            self.on_terminate()
            return
        self._state = self.CLOSE
        self.on_close()
        while any(handle.process.is_alive() for handle in self._handles):
            self.supervise([])
            time.sleep(BUSY_TICK_SECONDS)
        self._finish(blameless=False)

    def on_terminate(self) -> None:
        for handle in self._handles:
            handle.signal(signal.SIGKILL)
            handle.process.join(5)
        self._finish(blameless=True)

    def _finish(self, blameless: bool) -> None:
        for handle in list(self._handles):
            self._look_after(handle, blameless)
        with suppress(QueueUnavailable):
            self._claims.close()

    def _get_info(self) -> dict[str, Any]:
        return {
            **super()._get_info(),
            "processes": [handle.process.pid for handle in self._handles],
            "max-tasks-per-child": self.options.get("maxtasksperchild") or "N/A",
            "timeouts": (self.options.get("soft_timeout") or 0, self.options.get("timeout") or 0),
        }


class _StandIn:
    pass


class _Supervisor(Fetcher):
    """The main process claims nothing. Its feed only knows the queues, and gives the pool turns."""

    def __init__(self, poller: Poller, deliver: Any, pool: Pool) -> None:
        super().__init__(poller, deliver)
        self._pool, self.next_turn, self._alert_until = pool, 0.0, 0.0
        poller.on_command = pool.catch_up

    def turn(self, news: set[str], poll: bool) -> bool:
        if poll and not self.claims.down:
            with suppress(QueueUnavailable):
                self.on_poll()
        now = time.monotonic()
        if not news.isdisjoint(self.queues):
            self._alert_until = now + ALERT_SECONDS
        if news:  # Of jobs, or of a control message.
            self.next_turn = min(self.next_turn, now + ALERT_TICK_SECONDS)
        if now >= self.next_turn:
            if busy := self._pool.supervise(list(self.queues)):
                self._alert_until = now + ALERT_SECONDS
            pause = ALERT_TICK_SECONDS if now < self._alert_until else IDLE_TICK_SECONDS
            self.next_turn = time.monotonic() + (BUSY_TICK_SECONDS if busy else pause)
        return False
