"""Moves Jobs that come over a stock broker into the storage, and only then acknowledges them.

Such a message comes from a program without this library, or was queued before it was installed.

A broker delivers a message again if its acknowledgement is lost. So a receipt is stored with each
job, and deleted once the broker has the acknowledgement. A redelivered message is passed over only
while its receipt exists: any other with the same id and arguments is a job of its own.
"""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from amqp import Channel as AMQPChannel

from celery_jobs import attempt_errors, parsing, routing, timing
from celery_jobs.broker.plain_task import PlainTaskHolder
from celery_jobs.definition.retries import is_job
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.outcome import as_failed
from celery_jobs.message import PRIORITY_PROPERTY, Message
from celery_jobs.publish.builder import new_job
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Change, FullStorage, NewJob, Outcome
from celery_jobs.worker import announce
from celery_jobs.worker.claims import Claims

logger = logging.getLogger(__name__)

#: How long a broker may take to deliver a message again.
RECEIPT_SECONDS = 24 * 3600


class _Import(NamedTuple):
    message: Any
    job: NewJob

    @property
    def receipt(self) -> str:
        """From what a redelivery leaves as it is. The job's own id may be a made-up one."""
        digest = hashlib.sha256(repr((self.job.name, self.message.headers.get("id"))).encode())
        digest.update(self.job.message.partition(b"\n")[2])
        return f"imported:{digest.hexdigest()[:32]}"

    @property
    def is_redelivered(self) -> bool:
        message = self.message
        return bool(message.delivery_info.get("redelivered") or message.headers.get("redelivered"))


class BrokerImporter:
    def __init__(
        self,
        runtime: Runtime,
        claims: Claims,
        queues: Callable[[], Sequence[Any]],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`queues` gives the kombu queues that the messages come from. `on_change` is called when
        there is something to store, or a plain task has ended."""
        self._queues = queues
        self.waiting: deque[_Import] = deque()
        self._runtime, self._claims, self._on_change = runtime, claims, on_change

    def add(self, message: Any) -> None:
        """Import a Job's message at the next `store`."""
        headers, arrived = message.headers, Message.of(message, message.body)
        self._add(message, self._job_for(arrived, headers.get("id"), headers.get("task")))

    def add_attempt(self, attempt: Attempt) -> None:
        """The same for a message whose name was not in its headers."""
        self._add(attempt.message, self._job_of(attempt))

    def introduce(self, attempt: Attempt) -> None:
        """Tell a plain task's attempt what a stored job's would know."""
        self._claims.introduce(attempt).queue = self._queue_of(attempt.message.delivery_info)

    def add_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        """Keep how a plain task has ended, or a message that cannot run."""
        claims = self._claims
        if outcome.action == "fail":
            job, has_run = self._job_of(attempt), outcome.reason == "failed"
            errors = attempt_errors.extend(job.errors, attempt_errors.last(outcome.errors) + "\n")
            failed = as_failed(job, job.attempts + has_run, errors, prunable=has_run)
            if has_run:
                claims.failures.add(failed)
                claims.try_flush()
            else:
                self._add(attempt.message, failed)
        if outcome.entry:
            claims.history.waiting.append(outcome.entry)
        if attempt.task:
            claims.stats.ended(attempt.queue, attempt.name, outcome, None)
            claims.write_soon()
        if outcome.errors and attempt.task and not claims.health.is_down:
            announce.outcome(self._runtime, str(attempt.id), attempt.name, attempt.queue, outcome)
        self._on_change()

    def _add(self, message: Any, job: NewJob) -> None:
        if not isinstance(message.headers, dict):
            message.headers = {}
        self.waiting.append(_Import(message, job))
        self._on_change()

    def _job_of(self, attempt: Attempt) -> NewJob:
        assert isinstance(attempt.holder, PlainTaskHolder)
        job = self._job_for(attempt.holder.as_it_arrived(attempt.message), attempt.id, attempt.name)
        return job._replace(errors=attempt.past_errors or job.errors)

    def _queue_of(self, route: dict[str, Any]) -> str:
        """A message names only the exchange and the key that it was sent with."""
        queues, key = self._queues(), route.get("routing_key") or ""
        consumed: list[str] = [queue.name for queue in queues]
        if len(consumed) < 2:
            return consumed[0] if consumed else self._runtime.app.conf.task_default_queue
        found = routing.destinations(route.get("exchange"), key, queues)
        return next((one for one in found if one in consumed), consumed[0])

    def _job_for(self, message: Message, id: Any, name: Any) -> NewJob:
        queue = self._queue_of(message.properties["delivery_info"])
        task: Any = self._runtime.tasks.get(name) if isinstance(name, str) else None
        priority = 0
        if is_job(task):  # The message's own priority is on the broker's scale.
            with suppress(ValueError):
                given = message.headers.pop(PRIORITY_PROPERTY, task.priority or 0)
                priority = timing.job_priority("", given)
            message.properties["priority"] = priority
        job = new_job(self._runtime, message, queue, priority)
        if "task" not in message.headers and parsing.is_label(id) and parsing.is_label(name):
            job = job._replace(id=id, name=name)  # Protocol 1 has them in the body.
        return job

    def store(self) -> int:
        """Call it on the thread that owns the broker's connection. Returns how many it took."""
        batch = list(self.waiting)
        stored = self._store(batch) if batch else []
        for _ in batch:
            self.waiting.popleft()
        if stored:
            self._acknowledge(stored)
        return len(stored)

    def _store(self, batch: list[_Import]) -> list[_Import]:
        """Return those that the storage has. One that it refuses stays with the broker."""
        try:
            with self._claims.health.contact(may_refuse=True):
                self._write(batch)
            return batch
        except QueueUnavailable:
            raise
        except Exception as error:
            if len(batch) > 1:
                return [stored for one in batch for stored in self._store([one])]
            job = batch[0].job
            logger.error(
                "The storage refuses %s[%s], which is left unacknowledged: %s",
                *(job.name, job.id, type(error).__name__),
            )
            return []

    def _write(self, batch: list[_Import]) -> None:
        storage = self._claims.storage
        if not isinstance(storage, FullStorage):
            storage.push([one.job for one in batch])
            return
        receipts = [one.receipt for one in batch]
        # Version 0.1 sent Jobs through the broker, and left such a note when one was cancelled.
        notes = [f"cancelled:{one.job.id}" for one in batch]
        found = dict(zip(names := receipts + notes, storage.get_values(names), strict=True))
        stored = {receipt: int(found[receipt] or 0) for receipt in receipts}
        unclaimed, jobs = dict(stored), []
        for one, receipt in zip(batch, receipts, strict=True):
            if one.is_redelivered and unclaimed[receipt]:
                unclaimed[receipt] -= 1
            else:
                stored[receipt] += 1
                jobs.append(one.job)
            # Should the write time out, it may have been applied all the same.
            one.message.delivery_info["redelivered"] = True
        values = {name: (b"%d" % count, RECEIPT_SECONDS) for name, count in stored.items()}
        storage.commit(Change(values=dict(values), jobs=jobs))
        if noted := [one.job for one, note in zip(batch, notes, strict=True) if found[note]]:
            _cancel_imported(storage, noted)

    def _acknowledge(self, stored: list[_Import]) -> None:
        for one in stored:
            one.message.ack()
        if not isinstance(storage := self._claims.storage, FullStorage):
            return
        channel = stored[-1].message.channel
        if isinstance(channel, AMQPChannel):
            # AMQP does not answer an acknowledgement, but answers a channel's commands in order.
            channel.queue_declare(stored[-1].job.queue, passive=True)
        with suppress(QueueUnavailable), self._claims.health.contact():
            storage.commit(Change(values={one.receipt: (None, None) for one in stored}))


def _cancel_imported(storage: FullStorage, jobs: list[NewJob]) -> None:
    """They are known by their message, as a job that was dispatched later may have the same id."""
    messages = {job.message for job in jobs}
    namesakes = storage.fetch([job.key for job in storage.find([job.id for job in jobs])])
    keys = [job.key for job in namesakes if job.message in messages]
    storage.commit(
        Change(values={f"cancelled:{job.id}": (None, None) for job in jobs}, cancel=keys)
    )
