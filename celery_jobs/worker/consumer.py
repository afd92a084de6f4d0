"""Puts the intake in front of Celery's consumer, so that no message is thrown away."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.concurrency import solo
from celery.worker import state
from celery.worker.consumer import Consumer as CeleryConsumer

from celery_jobs.broker import outages
from celery_jobs.broker.budget import BesideFeed
from celery_jobs.errors import ConfigurationError, DecryptionError, QueueUnavailable
from celery_jobs.execution import authentication, decode
from celery_jobs.execution.outcome import SKIPPED
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.job import Job
from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.worker import announce, request, startup
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import BrokerDelivery, Delivery, StoredDelivery
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.heartbeat import Heartbeat
from celery_jobs.worker.reception import Reception

logger = logging.getLogger(__name__)


class Consumer(CeleryConsumer):  # type: ignore[misc]
    class Blueprint(CeleryConsumer.Blueprint):  # type: ignore[misc]
        def start(self, parent: Any) -> None:
            with outages.reconnecting():
                super().start(parent)

    #: None where the app has no storage, which is fine as long as it has no Job.
    fetcher: Fetcher | None = None
    _heartbeat: Heartbeat | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.runtime = runtime_of(self.app)
        self._has_storage = startup.check_storage(self.runtime)
        authentication.guard_gossip(self, self.runtime)
        self._reception = Reception(self.strategies)
        #: One for each connection, until its last job has ended.
        self._claims: list[Claims] = []

    def start(self) -> None:
        startup.warn_of_limits(self.app, self.pool)
        super().start()

    def update_strategies(self) -> None:
        for task in self.app.tasks.values():
            request.prepare(task, self.runtime)
        super().update_strategies()

    def reset_rate_limits(self) -> None:
        getattr(self.pool, "check_rate_limits", lambda *_: None)(self.app, self.disable_rate_limits)
        super().reset_rate_limits()

    def loop_args(self) -> tuple[Any, ...]:
        """Called once for each connection, just before Celery's loop begins."""
        args = list(super().loop_args())
        self.fetcher = self._open_feed()
        if fetcher := self.fetcher:
            fetcher.concurrency = self.controller.max_concurrency or self.pool.num_processes
            # The solo pool could give nothing back while it runs a job.
            fetcher.reads_ahead = not isinstance(self.pool, solo.TaskPool)
            fetcher.on_empty = self.runtime.event_publisher.queue_empty
            self._heartbeat = self._heartbeat or Heartbeat(
                fetcher.claims.storage, self.hostname, self._describe
            )
            fetcher.on_poll = partial(self._beat, fetcher.claims)
            self._claims = [*(claims for claims in self._claims if claims.open), fetcher.claims]
        if isinstance(fetcher, BesideFeed):
            if self.hub:
                fetcher.poller.attach(self.hub)
            else:
                args[1] = fetcher.blocking(args[1])
        return tuple(args)

    def _open_feed(self) -> Fetcher | None:
        if self.runtime.broker is Broker.STORAGE:
            kind = getattr(self.pool, "feed_for", lambda _: Fetcher)(self)
            return self.task_consumer.channel.open_fetcher(kind)  # type: ignore[no-any-return]
        return BesideFeed(self.runtime, self, self._handle) if self._has_storage else None

    def _describe(self) -> dict[str, Any]:
        return {
            "queues": sorted(self.fetcher.queues) if self.fetcher else [],
            "pool": type(self.pool).__module__.rpartition(".")[2],
            "concurrency": self.pool.num_processes,
            "running": len(state.active_requests),
            "processed": state.all_total_count[0],
        }

    def _beat(self, claims: Claims) -> None:
        if self._heartbeat:
            with claims.contact():
                self._heartbeat.beat()

    def create_task_handler(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        self._celery_handler = super().create_task_handler(*args, **kwargs)
        return self.fetcher.receive if isinstance(self.fetcher, BesideFeed) else self._handle

    def _delivery(self, message: Any) -> Delivery:
        if isinstance(message, StoredMessage):
            return StoredDelivery(message.job, message.claims, self.runtime)
        inbox = self.fetcher.inbox if isinstance(self.fetcher, BesideFeed) else None
        return BrokerDelivery(message, self.runtime, inbox)

    def _handle(self, message: Any) -> None:
        delivery = self._delivery(message)
        try:
            if not self._reception.clears(
                message, delivery, self.fetcher.claimed if self.fetcher else deque()
            ):
                return
            if isinstance(delivery, BrokerDelivery) and isinstance(delivery.task, Job):
                del message.delivery
                if not delivery.keeper:
                    raise ConfigurationError(f"{delivery.name} is a Job, and cannot be broadcast")
                delivery.keeper.adopt(message, delivery.new_job())  # Protocol 1 hid its name.
            else:
                self._celery_handler(message)
        except Exception as error:
            if delivery.accepted:
                raise
            self._refuse(message, delivery, error)

    def _refuse(self, message: Any, delivery: Delivery, error: Exception) -> None:
        vars(message).pop("delivery", None)
        if isinstance(delivery, BrokerDelivery) and not delivery.keeper:
            if isinstance(error, DecryptionError):
                # The broker keeps it until this worker stops, and gives it to one that has the key.
                logger.error(
                    "Task %r[%r] is left unacknowledged: %s", delivery.name, delivery.id, error
                )
                return
            message.reject_log_error(logger, self.connection_errors)
        decode.refuse(message, delivery, error)
        announce.refusal(self, self.event_dispatcher, message, delivery, error)

    # Celery would log the body and delete the message.

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        if isinstance(message, StoredMessage) or "task" in (message.headers or ()):
            self._refuse(message, self._delivery(message), exc)
        else:  # A control message.
            super().on_decode_error(message, exc)

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        raise exc

    def on_close(self) -> None:
        """Celery forgets the jobs that it has not started, so they go back to the storage.

        The prefork pool also forgets those that a child has been sent and has yet to accept. The
        child would run them all the same, and unheard, so they are made to count as accepted.
        """
        unsent = []
        for one in list(state.reserved_requests):
            result = one._apply_result and one._apply_result()
            if self.hub and not getattr(result, "_accepted", True) and one.delivery.job:
                if getattr(result, "_write_to", None):
                    result._accepted = True
                else:
                    unsent.append(one.delivery)
        super().on_close()
        for delivery in unsent:
            delivery.end(SKIPPED)
        if isinstance(self.fetcher, BesideFeed):
            self.fetcher.close()
        for claims in self._claims:
            claims.release()
            claims.try_flush()

    def shutdown(self) -> None:
        """The pool has stopped: whatever has no outcome by now will not get one."""
        deadline = time.monotonic() + self.runtime.settings.dispatch_timeout
        for claims in self._claims:
            claims.release(pinned_too=True)
            while claims.down and time.monotonic() < deadline:
                time.sleep(0.05)
            if not claims.down:
                with suppress(QueueUnavailable):
                    claims.close()
                    if self._heartbeat:
                        self._heartbeat.leave()
        super().shutdown()
