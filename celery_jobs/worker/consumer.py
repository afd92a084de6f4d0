"""Puts the intake in front of Celery's consumer, so that no message is thrown away."""

import logging
import time
from collections.abc import Callable
from typing import Any

from celery import signals
from celery.exceptions import NotRegistered
from celery.worker.consumer import Consumer as CeleryConsumer

from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.transport.claims import Claims
from celery_jobs.transport.message import StoredMessage
from celery_jobs.worker import intake, request
from celery_jobs.worker.delivery import Delivery
from celery_jobs.worker.suspects import Suspects

logger = logging.getLogger(__name__)


class Consumer(CeleryConsumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.runtime = runtime_of(self.app)
        #: One for each connection, until its last job has ended.
        self._claims: list[Claims] = []
        self._suspects = Suspects()

    def update_strategies(self) -> None:
        for task in self.app.tasks.values():
            request.prepare(task, self.runtime)
        super().update_strategies()

    def create_task_handler(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        celery_handler = super().create_task_handler(*args, **kwargs)
        runtime, known, suspects = self.runtime, self.strategies, self._suspects

        def handle(message: Any) -> None:
            delivery = Delivery.of(message, runtime)
            try:
                intake.admit(message, delivery, known)
                if suspects.admit(delivery):
                    celery_handler(message)
            except Exception as error:
                if delivery.accepted:
                    raise
                self._refuse(message, delivery, error)

        if runtime.broker is Broker.STORAGE:
            feed = self.task_consumer.channel.open_feed()
            feed.concurrency = self.controller.max_concurrency or self.pool.num_processes
            self._claims = [*(claims for claims in self._claims if claims.open), feed.claims]
        return handle

    def _refuse(self, message: Any, delivery: Delivery, error: Exception) -> None:
        intake.refuse(message, delivery, error)
        if self.event_dispatcher and delivery.id:
            exception = f"{type(error).__name__}({delivery.name!r})"
            self.event_dispatcher.send("task-failed", uuid=delivery.id, exception=exception)
        if isinstance(error, NotRegistered):
            signals.task_unknown.send(
                sender=self, message=message, exc=error, name=delivery.name, id=delivery.id
            )
        else:
            signals.task_rejected.send(sender=self, message=message, exc=error)

    # Celery would log the body and delete the message.

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        if isinstance(message, StoredMessage) or "task" in (message.headers or ()):
            self._refuse(message, Delivery.of(message, self.runtime), exc)
        else:  # A control message.
            super().on_decode_error(message, exc)

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        raise exc

    def on_close(self) -> None:
        """Celery forgets the jobs that it has not started, so they go back to the storage."""
        super().on_close()
        for claims in self._claims:
            claims.release()
            claims.try_flush()

    def shutdown(self) -> None:
        """The pool has stopped: whatever has no outcome by now will not get one."""
        deadline = time.monotonic() + self.runtime.settings.dispatch_timeout
        for claims in self._claims:
            claims.release(pinned_too=True)
            claims.try_flush()
            while claims.down and time.monotonic() < deadline:
                time.sleep(0.05)
        super().shutdown()
