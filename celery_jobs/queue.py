"""`JobQueue`: everything that a program does with an app's jobs."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import date, datetime, timedelta
from typing import Any

from celery import Celery
from celery.canvas import Signature
from celery.result import AsyncResult

from celery_jobs import fleet, parsing
from celery_jobs.broker import backlog
from celery_jobs.entries import Entry
from celery_jobs.errors import ConfigurationError, NotListable
from celery_jobs.execution import hooks
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.flow import batches
from celery_jobs.listener import Listener
from celery_jobs.listing import Listing
from celery_jobs.publish import transactions
from celery_jobs.publish.dispatch import Dispatcher, as_signature
from celery_jobs.queued_job import QueuedJob
from celery_jobs.replay import replay
from celery_jobs.runtime import Broker, Runtime, current_app, find_runtime, runtime_of
from celery_jobs.search import Search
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

    def cancel(self, id: JobOrId, *, terminate: bool = False) -> bool:
        """Keep a job from starting, or from being tried again. `terminate` stops one that runs.

        A `QueuedJob` means exactly that job. An id means every unfinished job that has it at this
        moment. Returns False if there is none.
        """
        target, storage = Target.of(id), self._listable("cancel")
        keys = [job.key for job in target.unfinished(storage)]
        marked, tasks = storage.cancel(keys) if keys else [], []
        if terminate:
            starts = target.running_tasks(fleet.Fleet(storage)).values()
            tasks = [start.stop_name for start in starts if start.stop_name]
            fleet.request_stop(storage, marked, tasks)
        return bool(marked or tasks)

    def run_now(self, id: JobOrId) -> bool:
        """Make a job due that is delayed, or waits to be retried. Its flow rules still apply.

        An id means every such job that has it. Returns False if there is none.
        """
        storage = self._listable("run_now")
        changed = storage.make_due([job.key for job in Target.of(id).unfinished(storage)])
        self._runtime.wake_runners()
        return changed > 0

    def pause(self, queue: str) -> None:
        """No job of this queue starts, on any worker, until `resume`. Dispatches still succeed."""
        self._set_paused(queue, True)

    def resume(self, queue: str) -> None:
        self._set_paused(queue, False)

    def _set_paused(self, queue: str, paused: bool) -> None:
        storage = require_full(self.storage, "Pausing a queue")
        storage.set_paused(parsing.label("queue", queue), paused)

    def failed(
        self, queue: str | None = None, name: str | None = None, *, search: str | None = None
    ) -> Iterator[QueuedJob]:
        """The failed jobs, newest first. `search` is part of an id, name, argument or error."""
        name = _filter("name", getattr(name, "name", name))
        records = self.storage.failed(queue=_filter("queue", queue), name=name)
        return self._matching(records, search, self._listing())

    def _matching(
        self, jobs: Iterable[Record | Entry], search: str | None, listing: Listing
    ) -> Iterator[QueuedJob]:
        found = jobs if search is None else filter(Search(search, self._runtime).matches, jobs)
        return map(listing.view, found)

    def history(
        self,
        name: str | None = None,
        queue: str | None = None,
        id: JobOrId | None = None,
        since: datetime | Delay | str = None,
        search: str | None = None,
    ) -> Iterator[QueuedJob]:
        """The jobs and plain tasks that completed, were cancelled or expired, newest first.

        `since` is a datetime, or an age such as "2h". `search` is as for `failed`.
        """
        name, queue = _filter("name", getattr(name, "name", name)), _filter("queue", queue)
        storage, listing = self._listable("history"), self._listing()
        if isinstance(since, datetime):
            first = since.timestamp()
        elif isinstance(since, date):
            raise ConfigurationError(f"since is {since!r}; use a datetime, which has a time zone")
        else:
            first = 0 if since is None else storage.read_clock() - parsing.duration("since", since)
        target = Target() if id is None else Target.of(id)
        entries = (
            entry
            for entry in listing.history(target.id, first)
            if name in (None, entry.name)
            and queue in (None, entry.queue)
            and target.key in (None, entry.key)
        )
        return self._matching(entries, search, listing)

    def running(self) -> list[QueuedJob]:
        """The jobs that have started, the oldest first. One under a second old may be missing."""
        self._listable("running")
        listing = self._listing()
        return list(map(listing.view, listing.running()))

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
            return self._count_stored(queue)
        stored = self._count_stored(queue) if runtime.has_storage else 0
        return stored + sum(backlog.counts(runtime, self._broker_queues(queue)).values())

    def _count_stored(self, queue: str | None) -> int:
        unclaimed = self.storage.count(queue)
        if not isinstance(self.storage, FullStorage):
            return unclaimed
        _, unstarted = self._listing().claimed
        return unclaimed + sum(queue in (None, job.queue) for job in unstarted)

    def _listing(self) -> Listing:
        """A job that asks is running, whatever its worker's heartbeat says."""
        own = current_attempt.get()
        return Listing(self._runtime, {own.claim: hooks.start_of(own)} if own else {})

    def pending(
        self, queue: str | None = None, *, search: str | None = None
    ) -> Iterator[QueuedJob]:
        """The waiting jobs, by priority and then oldest first. `search` is as for `failed`.

        Plain tasks are left out while they wait in a broker that cannot be listed, as RabbitMQ.
        """
        queue, runtime = _filter("queue", queue), self._runtime
        if self._has_stock_broker and not runtime.has_storage:
            raise NotListable(
                "This broker cannot list its messages, and the app has no storage for jobs; "
                "pending_count() works everywhere"
            )
        self._listable("pending")
        listing = self._listing()
        records: Iterable[Record] = listing.waiting(queue)
        if self._has_stock_broker and runtime.broker is not Broker.OTHER:
            in_broker = backlog.records(runtime, self._broker_queues(queue))
            records = heapq.merge(records, in_broker, key=lambda record: -record.priority)
        return self._matching(records, search, listing)

    @property
    def _has_stock_broker(self) -> bool:
        return self._runtime.broker is not Broker.STORAGE and not self._runtime.is_eager

    def _broker_queues(self, queue: str | None) -> list[str]:
        return self._runtime.known_queues() if queue is None else [queue]

    def get(self, id: JobOrId) -> QueuedJob | None:
        """A job that is waiting, running or failed. A completed one is in `history`.

        For a `QueuedJob`, that same job as it is now. For an id, the last job dispatched with it.
        """
        target, storage = Target.of(id), self.storage
        record = None if isinstance(storage, FullStorage) else target.latest_failure(storage)
        record = record or target.latest(self._listable("get"))
        return record and self._listing().view_live(record)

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
