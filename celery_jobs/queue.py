"""`JobQueue`: everything that a program does with an app's jobs."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from celery import Celery
from celery.canvas import Signature
from celery.result import AsyncResult

from celery_jobs import parsing
from celery_jobs.broker import backlog
from celery_jobs.errors import ConfigurationError, NotListable
from celery_jobs.flow import batches
from celery_jobs.listener import Listener
from celery_jobs.publish import transactions
from celery_jobs.publish.dispatch import Dispatcher, as_signature
from celery_jobs.queued_job import QueuedJob
from celery_jobs.replay import replay
from celery_jobs.runtime import Broker, Runtime, current_app, find_runtime, runtime_of
from celery_jobs.storage import FullStorage, Record, Storage, require_full
from celery_jobs.target import Target, delete_failures, parse_id
from celery_jobs.worker.inline import process
from celery_jobs.worker.runner import Runner

Delay = float | timedelta | None
Queues = Iterable[str] | str | None
type JobOrId = QueuedJob | AsyncResult | str


class JobQueue:
    """Dispatches, runs and manages one app's jobs. `celery_jobs.install(app)` returns it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.app: Celery = runtime.app

    @classmethod
    def of(cls, app: Celery) -> JobQueue:
        runtime = runtime_of(app)
        queue: JobQueue = vars(runtime).get("queue") or vars(runtime).setdefault(
            "queue", cls(runtime)
        )
        return queue

    @classmethod
    def for_signature(cls, signature: Signature) -> JobQueue:
        app = _app_of(signature)
        # Where Celery had no app for the signature, it has fallen back on its current one.
        return cls.of(app if find_runtime(app) or app.main != "default" else current_app())

    @property
    def storage(self) -> Storage:
        return self._runtime.storage

    def dispatch(
        self,
        signature: Signature,
        *,
        priority: int | None = None,
        delay: Delay = None,
        queue: str | None = None,
        **options: Any,
    ) -> AsyncResult:
        """Store a job, or a chain, group or chord of them. Other options go to `apply_async`.

        `priority` runs from -100 to 100, higher first. `delay` is in seconds.
        """
        return Dispatcher(priority, delay, queue, options).send(
            self._ours(signature), self._runtime
        )

    async def adispatch(self, signature: Signature, **options: Any) -> AsyncResult:
        """`dispatch`, without blocking the event loop."""
        return await transactions.off_the_loop(lambda: self.dispatch(signature, **options))

    def dispatch_many(
        self,
        signatures: Iterable[Signature],
        *,
        priority: int | None = None,
        delay: Delay = None,
        queue: str | None = None,
        **options: Any,
    ) -> list[AsyncResult]:
        """`dispatch` each, in few writes. If one of them is bad, none is stored."""
        if isinstance(signatures, Signature):
            raise TypeError("dispatch_many takes a list of signatures; dispatch takes one")
        if options.get("task_id"):
            raise ConfigurationError("task_id would be the same for all; use .set(task_id=…)")
        dispatcher = Dispatcher(priority, delay, queue, options)
        return dispatcher.send_all(map(self._ours, signatures), self._runtime)

    def _ours(self, signature: Signature) -> Signature:
        return signature if _app_of(signature) is self.app else self._adopt(signature)

    def _adopt(self, signature: Signature) -> Signature:
        """Rebind a signature to this app: `shared_task` and class-form Jobs use the current one."""
        kwargs = dict(signature.kwargs)
        if signature.subtask_type:
            for part in kwargs.keys() & {"tasks", "header", "body", "task"}:
                many = not isinstance(kwargs[part], dict | None)
                members = kwargs[part] if many else [kwargs[part]]
                adopted = [m and self._adopt(self.app.signature(m)) for m in members]
                kwargs[part] = adopted if many else adopted[0]
        return self.app.signature({**signature, "kwargs": kwargs})

    def process(
        self,
        limit: int = 10,
        queues: Queues = None,
        *,
        max_seconds: float | timedelta | None = None,
        force: bool = False,
    ) -> int:
        """Run up to `limit` due jobs in this process, and return how many ran.

        No job starts after `max_seconds`. `force` opens the gates of `minimum_count` and
        `update_interval`.
        """
        seconds = None if max_seconds is None else parsing.seconds("max_seconds", max_seconds)
        return process(
            self._runtime, parsing.integer("limit", limit, 0), _queues(queues), seconds, force
        )

    def runner(
        self,
        min_delay: float = 0,
        batch_size: int = 10,
        poll_interval: float = 2.0,
        *,
        queues: Queues = None,
    ) -> Runner:
        """A background thread that runs one job at a time. It is not started yet."""
        return Runner(self._runtime, _queues(queues), min_delay, batch_size, poll_interval)

    def listen(self, timeout: float | None = None) -> Listener:
        """The events of all workers from now on. Iteration ends after `timeout` seconds of none."""
        return Listener(
            self._runtime, None if timeout is None else parsing.seconds("timeout", timeout)
        )

    def batch(
        self,
        *,
        then: Signature | None = None,
        catch: Signature | None = None,
        always: Signature | None = None,
        name: str | None = None,
        after_commit: Any = None,
    ) -> AbstractContextManager[batches.Batch]:
        """Track the jobs that the `with` block adds as one.

        Each callback gets the batch's id as its first argument, unless it is immutable.
        """
        callbacks = {"then": then, "catch": catch, "always": always}
        ours = {when: None if one is None else self._ours(one) for when, one in callbacks.items()}
        return batches.batch(self._runtime, ours, name, after_commit)

    def get_batch(self, id: str) -> batches.BatchStatus | None:
        return batches.get_batch(self._runtime, parse_id(id))

    def cancel(self, id: JobOrId) -> bool:
        """Keep a job from starting, or from being tried again. One that is running is not stopped.

        A `QueuedJob` means exactly that job. An id means every unfinished job that has it at this
        moment. Returns False if there is none.
        """
        target, storage = Target.of(id), self._listable("cancel")
        if keys := [job.key for job in target.unfinished(storage)]:
            storage.cancel(keys)
        return bool(keys)

    def pause(self, queue: str) -> None:
        """No job of this queue starts, on any worker, until `resume`. Dispatches still succeed."""
        self._set_paused(queue, True)

    def resume(self, queue: str) -> None:
        self._set_paused(queue, False)

    def _set_paused(self, queue: str, paused: bool) -> None:
        storage = require_full(self.storage, "Pausing a queue")
        storage.set_paused(parsing.label("queue", queue), paused)

    def failed(self, queue: str | None = None, name: str | None = None) -> Iterator[QueuedJob]:
        """The failed jobs, newest first."""
        name = _filter("name", getattr(name, "name", name))
        records = self.storage.failed(queue=_filter("queue", queue), name=name)
        return (QueuedJob.of(record, self._runtime) for record in records)

    def retry_failed(self, id: JobOrId, *, alone: bool = False) -> None:
        """Queue a failed job again, with fresh attempts and its errors kept.

        A `QueuedJob` means exactly that job, and an id its latest failure. `alone` runs a member of
        a failed chord without the chord.
        """
        target = Target.of(id)
        record = target.latest_failure(self.storage)
        if record is None or not replay([record], self._runtime, alone).retried:
            raise target.no_failed_job()

    def delete_failed(self, id: JobOrId) -> None:
        """Delete a failed job: exactly this `QueuedJob`, or the latest failure of this id.

        On a storage with only the core interface, an id deletes all of its failures.
        """
        target, storage = Target.of(id), self.storage
        if not delete_failures(storage, target.failures_to_delete(storage)):
            raise target.no_failed_job()

    def flush_failed(self) -> int:
        """Delete all failed jobs, and return how many."""
        return self.storage.flush()

    def pending_count(self, queue: str | None = None) -> int:
        """How many jobs wait, delayed ones included."""
        queue, runtime = _filter("queue", queue), self._runtime
        if not self._has_stock_broker:
            return self.storage.count(queue)
        stored = self.storage.count(queue) if runtime.has_storage else 0
        return stored + sum(backlog.counts(runtime, self._broker_queues(queue)).values())

    def pending(self, queue: str | None = None) -> Iterator[QueuedJob]:
        """The waiting jobs, by priority and then oldest first.

        Plain tasks are left out while they wait in a broker that cannot be listed, as RabbitMQ.
        """
        queue, runtime = _filter("queue", queue), self._runtime
        if self._has_stock_broker and not runtime.has_storage:
            raise NotListable(
                "This broker cannot list its messages, and the app has no storage for jobs; "
                "pending_count() works everywhere"
            )
        records: Iterable[Record] = self._listable("pending").pending(queue)
        if self._has_stock_broker and runtime.broker is not Broker.OTHER:
            in_broker = backlog.records(runtime, self._broker_queues(queue))
            records = heapq.merge(records, in_broker, key=lambda record: -record.priority)
        return (QueuedJob.of(record, runtime) for record in records)

    @property
    def _has_stock_broker(self) -> bool:
        return self._runtime.broker is not Broker.STORAGE and not self._runtime.is_eager

    def _broker_queues(self, queue: str | None) -> list[str]:
        return self._runtime.known_queues() if queue is None else [queue]

    def get(self, id: JobOrId) -> QueuedJob | None:
        """A job that is waiting, running or failed. A completed one is no longer stored.

        For a `QueuedJob`, that same job as it is now. For an id, the last job dispatched with it.
        """
        target, storage = Target.of(id), self.storage
        record = None if isinstance(storage, FullStorage) else target.latest_failure(storage)
        record = record or target.latest(self._listable("get"))
        return record and QueuedJob.of(record, self._runtime)

    def _listable(self, method: str) -> FullStorage:
        if isinstance(storage := self.storage, FullStorage):
            return storage
        raise NotListable(
            f"{method}() needs SQLite, PostgreSQL or Redis as the storage; "
            f"{type(storage).__name__} has only the core interface, on which pending_count() and "
            "failed() work"
        )


def _app_of(signature: Signature) -> Celery:
    return as_signature(signature).app


def _queues(value: Queues) -> list[str] | None:
    names = value.split(",") if isinstance(value, str) else value
    return None if names is None else [parsing.label("queue", name) for name in names]


def _filter(what: str, value: Any) -> str | None:
    return None if value is None else parsing.label(what, value)
