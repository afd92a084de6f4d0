"""Takes messages from a stock broker one by one, for `process()` and the runner."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from celery_jobs import timing
from celery_jobs.broker.connection import as_unavailable, timed_connection
from celery_jobs.broker.importer import BrokerImporter
from celery_jobs.job import Job
from celery_jobs.runtime import Runtime
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import BrokerDelivery, Delivery
from celery_jobs.worker.strays import LOOK_AHEAD, Strays

ADOPTED = "adopted"


class BrokerPoller:
    def __init__(self, runtime: Runtime, claims: Claims, strays: Strays) -> None:
        self._runtime, self._inbox, self._strays = runtime, BrokerImporter(runtime, claims), strays
        self._resources = ExitStack()
        self._connection: Any = None
        self._declared: dict[str, Any] = {}
        #: Strays, and plain tasks whose eta is to come. They go back when the broker has no others.
        self._passed: list[Any] = []

    def get(self, names: Sequence[str]) -> tuple[Any, Delivery] | str | None:
        """A plain task; ADOPTED after moving a Job into the storage; None if there is neither."""
        if self._connection is None:
            self._connection = self._resources.enter_context(timed_connection(self._runtime))
        try:
            with as_unavailable(self._connection):
                self._inbox.store()  # Messages that the last step refused.
                found = next(filter(None, map(self._from, names)), None)
                if found is None:
                    self._put_back()
                return found
        except BaseException:
            with suppress(Exception):
                self._reset()
            raise

    def _from(self, name: str) -> tuple[Any, Delivery] | str | None:
        app = self._runtime.app
        if name not in self._declared:
            self._declared[name] = app.amqp.queues[name](self._connection.default_channel)
            self._declared[name].declare()
        self._inbox.queues = [self._declared[name]]
        accept = self._runtime.encryption.in_clear(self._runtime.accept)
        while message := self._declared[name].get(accept=accept):
            delivery = BrokerDelivery(message, self._runtime, self._inbox)
            task_name = _name_of(message, delivery)
            if self._strays.is_one(name, task_name):
                self._passed.append(message)
                if len(self._passed) >= LOOK_AHEAD:
                    return None
                continue
            if isinstance(app.tasks.get(task_name), Job):
                self._inbox.adopt(message, delivery.new_job())
                self._inbox.store()
                return ADOPTED
            with suppress(ValueError, KeyError):
                if timing.seconds_until(message.headers["eta"], app):
                    self._passed.append(message)
                    continue
            return message, delivery
        return None

    def _put_back(self) -> None:
        while self._passed:
            self._passed.pop().requeue()

    def close(self) -> None:
        try:
            if self._connection:
                with as_unavailable(self._connection):
                    self._inbox.store()
                    self._put_back()
        finally:
            self._reset()

    def _reset(self) -> None:
        self._connection, self._declared, self._passed = None, {}, []
        self._inbox = BrokerImporter(self._runtime, self._inbox.claims)
        self._resources.close()


def _name_of(message: Any, delivery: Delivery) -> str:
    if delivery.name is None:  # Protocol 1 has it in the body.
        with suppress(Exception):
            delivery.name, delivery.id = message.payload["task"], message.payload["id"]
    return delivery.name if isinstance(delivery.name, str) else ""
