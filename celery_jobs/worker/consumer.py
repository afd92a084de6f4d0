"""Celery's consumer, with decoding in front of it, so that no message is thrown away."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from celery.app import trace
from celery.concurrency import solo
from celery.worker import state
from celery.worker.consumer import Consumer as CeleryConsumer

from celery_jobs.broker import full_redis, outages
from celery_jobs.broker.budget import SharedBudget
from celery_jobs.broker.importer import BrokerImporter
from celery_jobs.broker.plain_task import plain_attempt
from celery_jobs.errors import ConfigurationError, DecryptionError, QueueUnavailable
from celery_jobs.execution import authentication
from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.execution.decode import decode, refuse
from celery_jobs.execution.executor import stopped
from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.storage import Claim, Record
from celery_jobs.worker import announce, prefork, request, shutdown, startup
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.heartbeat import Heartbeat, Started
from celery_jobs.worker.lease_process import LeaseProcess
from celery_jobs.worker.maintenance import Maintenance
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.prefetch import PrefetchBudget
from celery_jobs.worker.quarantine import Quarantine
from celery_jobs.worker.stopper import Stopper, can_stop

logger = logging.getLogger(__name__)


class Consumer(CeleryConsumer):  # type: ignore[misc]
    class Blueprint(CeleryConsumer.Blueprint):  # type: ignore[misc]
        def start(self, parent: Any) -> None:
            with outages.reconnecting():
                super().start(parent)

    #: None where the app has no storage, which is fine as long as it has no Job.
    fetcher: Fetcher | None = None
    #: Set beside a stock broker.
    _shared: SharedBudget | None = None
    _maintenance: Maintenance | None = None
    _heartbeat: Heartbeat | None = None
    _lease_process: LeaseProcess | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.runtime = runtime_of(self.app)
        self._has_storage = startup.check_storage(self.runtime)
        authentication.guard_gossip(self, self.runtime)
        self._quarantine = Quarantine()
        #: Those of each connection, until its last job has ended.
        self._claims: list[Claims] = []

    def start(self) -> None:
        startup.warn_of_limits(self.app, self.pool)
        if self._has_storage:
            self._lease_process = startup.lease_process(self.runtime, self.pool)
        super().start()

    def ensure_connected(self, connection: Any) -> Any:
        full_redis.tolerate(connection)
        return super().ensure_connected(connection)

    def connect(self) -> Any:
        connection = super().connect()
        if self.runtime.broker is Broker.STORAGE:
            connection.transport.is_starting_worker = True
        return connection

    def update_strategies(self) -> None:
        for task in self.app.tasks.values():
            request.prepare(task, self.runtime)
        super().update_strategies()
        # `install` has imported Celery's consumer, maybe before Sentry replaced this function.
        for name, task in self.app.tasks.items():
            task.__trace__ = trace.build_tracer(
                name, task, self.app.loader, self.hostname, app=self.app
            )

    def reset_rate_limits(self) -> None:
        getattr(self.pool, "check_rate_limits", lambda *_: None)(self.app, self.disable_rate_limits)
        super().reset_rate_limits()

    def loop_args(self) -> tuple[Any, ...]:
        """Called once for each connection, just before Celery's loop begins."""
        consumer, connection, *rest = super().loop_args()
        if self.runtime.broker is Broker.STORAGE:
            channel = self.task_consumer.channel
            self._use(channel.lend_to_worker(), channel.budget, channel.connection.poller)
            getattr(self.pool, "take_over", lambda *_: None)(self, channel.connection.poller)
        elif self._has_storage:
            self._shared = shared = SharedBudget(self.runtime, self, self._receive_plain)
            self._use(shared.fetcher, shared, shared.poller)
            connection = shared.run_beside(connection, self.hub)
        return consumer, connection, *rest

    def _use(self, fetcher: Fetcher, budget: PrefetchBudget, poller: Poller) -> None:
        self.fetcher, claims = fetcher, fetcher.claims
        self._completer = Completer(self.runtime, claims, self.hostname, self._quarantine)
        fetcher.deliver, fetcher.on_empty = self._receive, self.runtime.event_publisher.queue_empty
        budget.concurrency = self.controller.max_concurrency or self.pool.num_processes
        # The solo pool could give nothing back while it runs a job.
        budget.reads_ahead = not isinstance(self.pool, solo.TaskPool)
        claims.leases.process = self._lease_process
        claims.leases.unstarted = lambda: claims.unpinned() | _waiting_in_pool()
        self._claims = [*(one for one in self._claims if one.open or one.outcomes), claims]
        if self._heartbeat is None:
            id, started = f"{self.hostname}#{uuid4()}", getattr(self.pool, "started", _started)
            self._heartbeat = Heartbeat(lambda: self._claims[-1], id, started, self._describe)
            self._heartbeat.start()
            self._maintenance = Maintenance(lambda: self._claims[-1], self.runtime.tasks)
            self._maintenance.on_run = self._excuse_running_jobs
            self._maintenance.start()
        if can_stop(self.pool):
            poller.sources.append(Stopper(claims, self.pool, self._heartbeat.id))

    def _excuse_running_jobs(self) -> None:
        if self._claims:
            shutdown.excuse_running_jobs(self._claims[-1])

    def _describe(self) -> dict[str, Any]:
        consumer = self.task_consumer
        return {
            "name": self.hostname,
            "can_stop": can_stop(self.pool) and not shutdown.has_begun(),
            "queues": sorted(queue.name for queue in list(consumer.queues)) if consumer else [],
            "pool": type(self.pool).__module__.rpartition(".")[2],
            "concurrency": self.pool.num_processes,
            "running": len(state.active_requests),
            "processed": state.all_total_count[0],
        }

    def create_task_handler(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        self._celery_handler = super().create_task_handler(*args, **kwargs)
        return self._shared.receive if self._shared else self._receive_plain

    # From a claim, or a broker's message, to Celery's strategy

    def _receive(self, record: Record) -> None:
        assert self.fetcher
        if shutdown.has_begun():  # Without an event loop, Celery waits for messages once more.
            self.fetcher.set_queues(())
            self.fetcher.claims.give_back(record)
            return
        attempt = self._completer.attempt_at(record)
        attempt.alarms = "both" if isinstance(self.pool, solo.TaskPool) else "none"
        try:
            if not self._completer.prepare(attempt, self.strategies, self.fetcher.claimed):
                return
        except Exception as error:
            self._refuse(attempt, error)
        else:
            self._pass_to_celery(attempt)

    @property
    def _importer(self) -> BrokerImporter | None:
        return self._shared.importer if self._shared else None

    def _receive_plain(self, message: Any) -> None:
        """A stock broker's message, or a broadcast."""
        attempt = plain_attempt(message, self.runtime, self._importer)
        try:
            decode(attempt, self.strategies)
            if attempt.is_job and not self._importer:
                raise ConfigurationError(f"{attempt.name} is a Job, and cannot be broadcast")
        except Exception as error:
            self._refuse(attempt, error)
            return
        if attempt.is_job and self._importer:  # Protocol 1 has hidden its name until now.
            self._importer.add_attempt(attempt)
        else:
            self._pass_to_celery(attempt)

    def _pass_to_celery(self, attempt: Attempt) -> None:
        message = attempt.message
        message.attempt = attempt  # The request takes it from there.
        try:
            self._celery_handler(message)
        except Exception as error:
            if vars(message).pop("attempt", None) is None:
                raise
            self._refuse(attempt, error)

    def _refuse(self, attempt: Attempt, error: Exception) -> None:
        if attempt.record is None and not self._importer:
            if isinstance(error, DecryptionError):
                # The broker keeps it until this worker stops, and gives it to one that has the key.
                logger.error(
                    "Task %r[%r] is left unacknowledged: %s", attempt.name, attempt.id, error
                )
                return
            attempt.message.reject_log_error(logger, self.connection_errors)
        refuse(attempt, error)
        announce.refusal(self, self.event_dispatcher, attempt, error)

    # Celery would log the body and delete the message.

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        if "attempt" in vars(message):
            raise exc
        if "task" in (message.headers or ()):
            self._refuse(plain_attempt(message, self.runtime, self._importer), exc)
        else:  # A control message.
            super().on_decode_error(message, exc)

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        raise exc

    def on_close(self) -> None:
        """Celery forgets the jobs that it has not started, so they go back to the storage."""
        stored = [one for one in list(state.reserved_requests) if one.attempt.record]
        unsent = [one.attempt for one in stored if self.hub and prefork.withdraw(one)]
        with suppress(QueueUnavailable):
            self._excuse_running_jobs()
        super().on_close()
        for attempt in unsent:
            attempt.finish(stopped(attempt, Cause.SKIPPED).outcomes)
        if self._shared:
            self._shared.close()
        for claims in self._claims:
            claims.give_back_all()
            claims.try_flush()

    def shutdown(self) -> None:
        """The pool has stopped: whatever has no outcome by now will not get one."""
        if self._maintenance:
            self._maintenance.stop()
        deadline = time.monotonic() + self.runtime.settings.dispatch_timeout
        for claims in self._claims:
            claims.give_back_all(pinned_too=True)
            while claims.health.is_down and time.monotonic() < deadline:
                time.sleep(0.05)
            if not claims.health.is_down:
                with suppress(QueueUnavailable):
                    claims.close()
        if self._heartbeat:
            self._heartbeat.leave()
        if any(claims.health.is_down for claims in self._claims):
            logger.warning(
                "The storage is down; jobs whose outcome it has not stored will run again"
            )
        if self._lease_process:
            self._lease_process.stop()
        super().shutdown()


def _started() -> Started:
    requests = state.active_requests.copy()
    return Started.of((one.attempt, one.started) for one in requests if one.started)


def _waiting_in_pool() -> set[Claim]:
    waiting = state.reserved_requests.copy() - state.active_requests.copy()
    attempts = [one.attempt for one in waiting if not prefork.may_have_started(one)]
    return {job.claim for attempt in attempts for job in (attempt, *attempt.members)}
