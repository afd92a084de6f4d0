"""Moves what comes over a stock broker into the storage, and only then acknowledges it."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from celery_jobs import parsing, routing, timing
from celery_jobs.control import cancel_note
from celery_jobs.job import Job
from celery_jobs.message import PRIORITY_PROPERTY, Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage, NewJob
from celery_jobs.worker.acks import Acks
from celery_jobs.worker.claims import Claims

logger = logging.getLogger(__name__)

#: How long a broker may take to deliver a message again.
REMEMBER_SECONDS = 24 * 3600


class BrokerImporter:
    def __init__(self, runtime: Runtime, claims: Claims) -> None:
        self._runtime, self.claims = runtime, claims
        self._waiting: deque[tuple[float, Any, NewJob]] = deque()
        self.acks = Acks()
        #: The kombu queues that the messages come from.
        self.queues: Iterable[Any] = ()

    def __len__(self) -> int:
        return len(self._waiting)

    def __bool__(self) -> bool:
        return True

    @property
    def age(self) -> float:
        return time.monotonic() - self._waiting[0][0] if self._waiting else 0.0

    def job_for(self, wire: Message, message: Any, id: Any, name: Any) -> NewJob:
        route, app = wire.properties["delivery_info"], self._runtime.app
        consumed = [queue.name for queue in self.queues] or [app.conf.task_default_queue]
        found = routing.destinations(route["exchange"], route["routing_key"] or "", self.queues)
        queue = next((one for one in found if one in consumed), consumed[0])
        task, priority = self._runtime.tasks.get(name) if isinstance(name, str) else None, 0
        if isinstance(task, Job):  # The message's own priority is on the broker's scale.
            with suppress(ValueError):
                priority = timing.job_priority(
                    "", wire.headers.pop(PRIORITY_PROPERTY, task.priority or 0)
                )
            wire.properties["priority"] = priority
        job = wire.job(queue, priority, app)
        if "task" not in wire.headers and parsing.is_label(id) and parsing.is_label(name):
            job = job._replace(id=id, name=name)  # Protocol 1 has them in the body.
        return job

    def adopt(self, message: Any, job: NewJob) -> None:
        self._waiting.append((time.monotonic(), message, job))

    def keep_failure(self, job: NewJob) -> None:
        if self.claims.task_failures:
            self.claims.keep_failure(job)

    def on_broker_end(self) -> None:
        pass

    def store(self, most: int | None = None) -> int:
        """Call it on the thread that owns the broker's connection. Returns how many."""
        batch = list(self._waiting)[:most]
        if batch:
            with self.claims.contact():
                fresh = [job for _, message, job in batch if not self._is_repeat(message, job)]
                for _, message, _ in batch:  # Should any of this fail, the push may have lasted.
                    message.delivery_info["redelivered"] = True
                self.claims.storage.push(fresh)
                for job in fresh:
                    self._remember(job)
                self._apply_cancels(fresh)
        self.acks.send([self._waiting.popleft()[1] for _ in batch])
        return len(batch)

    def _apply_cancels(self, jobs: list[NewJob]) -> None:
        storage = self.claims.storage
        if jobs and isinstance(storage, FullStorage) and isinstance(storage, FullStorage):
            notes = storage.get_values([cancel_note(job.id) for job in jobs])
            if ids := [job.id for job, note in zip(jobs, notes, strict=True) if note]:
                storage.cancel([job.key for job in storage.find(ids)])

    def _memo(self, job: NewJob) -> str | None:
        """Set only for a Job that must never start twice."""
        once = getattr(self._runtime.tasks.get(job.name), "max_attempts", None) == 1
        return f"adopted:{job.name}:{job.id}" if once and job.state != "failed" else None

    def _remember(self, job: NewJob) -> None:
        if (memo := self._memo(job)) and isinstance(storage := self.claims.storage, FullStorage):
            storage.set_value(memo, b"1", REMEMBER_SECONDS)

    def _is_repeat(self, message: Any, job: NewJob) -> bool:
        """Whether a worker stored it and died, or lost its connection, before acknowledging it."""
        storage = self.claims.storage
        if not (message.delivery_info.get("redelivered") or message.headers.get("redelivered")):
            return False
        twin = storage.get(job.id) if isinstance(storage, FullStorage) else None
        if (
            twin
            and twin.name == job.name
            and twin.message.endswith(job.message.partition(b"\n")[2])
        ):
            return True
        memo = self._memo(job)
        return bool(memo and isinstance(storage, FullStorage) and storage.get_values([memo])[0])
