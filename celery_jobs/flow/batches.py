"""Batches: a group of jobs that is tracked as one, with callbacks."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from celery.canvas import Signature
from celery.result import AsyncResult

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError
from celery_jobs.execution.verdicts import Release
from celery_jobs.flow import admission, engine, membership
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.job import Job
from celery_jobs.publish import buffer, transactions
from celery_jobs.publish.dispatch import Dispatcher, as_signature
from celery_jobs.publish.held import HeldJobs
from celery_jobs.publish.job_sender import new_id, send_for_real
from celery_jobs.runtime import Runtime, runtime_of
from celery_jobs.storage import FullStorage, NewJob, Record, Storage, require_full
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.worker.inline import process

#: A large batch is stored in several writes. If none has followed for this long, its sender died.
ABANDONED_SECONDS = 60


class Batch:
    """What `with batch(…) as b` gives. Nothing is stored until the block has ended."""

    def __init__(
        self, runtime: Runtime, callbacks: dict[str, Signature | None], name: str | None
    ) -> None:
        self.id, self._runtime = new_id(), runtime
        self._name = None if name is None else parsing.label("A batch's name", name)
        self._callbacks = {
            when: as_signature(one, when) for when, one in callbacks.items() if one is not None
        }
        self._members: _Members | None = _Members(self.id)
        self._results: dict[str, AsyncResult] = {}
        #: By each id that the caller chose: a hash of its call.
        self._calls: dict[str, int] = {}

    def add(self, signature: Signature, **options: Any) -> AsyncResult:
        """Takes the options of `dispatch`. Adding a call again under its id adds nothing."""
        runtime, members = self._runtime, self._members
        if members is None:
            raise ConfigurationError("The batch's with block has ended; add members inside it")
        if not isinstance(runtime.tasks.get(as_signature(signature).task), Job):
            raise ConfigurationError(
                f"{signature.task} is not a Job, and a batch's members must be; give it base=Job"
            )
        if options.keys() & {"after_commit", "connection"}:
            raise ConfigurationError("A batch is stored as one; pass after_commit to batch()")
        if id := options.get("task_id") or signature.id:
            call = hash(repr((signature.task, signature.args, signature.kwargs)))
            if self._calls.setdefault(id, call) != call:
                raise ConfigurationError(
                    f"The batch has another call with the task id {id!r}; give each its own"
                )
            if known := self._results.get(id):
                return known
        priority, delay, queue = (options.pop(n, None) for n in ("priority", "delay", "queue"))
        dispatcher = Dispatcher(priority, delay, queue, options)
        result = members.collect(dispatcher.send, signature, runtime)
        if "task_id" in options or signature.id or runtime.tasks[signature.task].unique:
            self._results[result.id] = result
        return result

    def _prepare(self, signature: Signature, **options: Any) -> NewJob:
        """Build a callback or the watchdog as a job, without storing it."""
        held = buffer.DispatchBuffer()
        held.storage = held.decided = held.in_batch = True
        copy = signature.clone([] if signature.immutable else [self.id])
        if self._runtime.is_eager:
            call = copy.task, copy.args, copy.kwargs, {**copy.options, **options}
            held.collect(send_for_real, self._runtime.app, *call)
        else:
            held.collect(Dispatcher(None, None, None, options).send, copy, self._runtime)
        jobs = [job for _, chunk in held.chunks() for job in chunk]
        if len(jobs) != 1:
            raise ConfigurationError("A batch's callback is one task or a chain, not a group")
        return jobs[0]._replace(ties="", state="scheduled" if jobs[0].delay else "ready")

    def _seal(self, after_commit: Any) -> None:
        members, self._members = self._members, None
        assert members
        callbacks = {
            when: membership.pack(self._prepare(one)) for when, one in self._callbacks.items()
        }
        watchdog = None
        if len(members) > 1 or members.has_locks:
            check = self._runtime.tasks[Watchdog.task_name].s()
            watchdog = self._prepare(check, countdown=ABANDONED_SECONDS)._replace(
                queue=members.queue
            )
        on_commit = transactions.transaction(after_commit) if after_commit else members.on_commit
        names = ((job.name, job.id) for _, chunk in members.chunks() for job in chunk)
        held = HeldJobs(lambda: self._store(members, callbacks, watchdog), names)
        (on_commit or (lambda store: store()))(held)

    def _store(self, members: _Members, callbacks: dict[str, Any], watchdog: NewJob | None) -> None:
        storage, key = _storage(self._runtime), members.key

        def begin(transaction: Transaction) -> None:
            state = transaction.counts(key)
            state.set(name=self._name, created_at=transaction.now, touched=transaction.now)
            state.set(sealed=False, cancelled=False, callbacks=list(callbacks))
            state.set(**dict.fromkeys((*membership.COUNTS, "borrowed"), 0))
            transaction.put(membership.callbacks_of(key), callbacks or None)
            transaction.change.jobs += [watchdog] if watchdog else []

        def seal(transaction: Transaction) -> None:
            transaction.counts(key).set(sealed=True)
            membership.advance(transaction, transaction.counts(key))
            if watchdog in transaction.change.jobs:  # The whole batch fits in this write.
                transaction.change.jobs.remove(watchdog)
            elif watchdog:
                stored = transaction.find(watchdog.id)
                transaction.change.cancel += [j.key for j in stored if j.name == watchdog.name]

        storage.add_member(index_name(time.time()), self.id, membership.KEEP_SECONDS)
        chunks, last = (
            (chunk for _, chunk in members.chunks()) if len(members) else iter([[]]),
            max(1, len(members)),
        )
        for number, chunk in enumerate(chunks, 1):
            duplicates = engine.store(
                storage, chunk, begin if number == 1 else None, seal if number == last else None
            )
            for id in duplicates.keys() & self._results.keys():
                self._results[id].id, self._results[id].duplicate = duplicates[id], True
        self._runtime.wake_runners()
        if self._runtime.is_eager:
            process(self._runtime, 10**9, None, None, True)


class _Members(buffer.DispatchBuffer):
    def __init__(self, batch_id: str) -> None:
        super().__init__()
        self.batch_id, key = batch_id, membership.key_of(batch_id)
        self.key, self.storage, self.queue, self.has_locks = key, True, "", False
        self.in_batch = True
        self._only_lock = json.dumps({"batch": [key]})

    def add(self, runtime: Runtime, target: Storage, job: NewJob) -> None:
        self.queue, self.has_locks = job.queue, self.has_locks or bool(job.locks)
        locks = (
            json.dumps({**json.loads(job.locks), "batch": [self.key]})
            if job.locks
            else self._only_lock
        )
        super().add(runtime, target, job._replace(ties=locks, batch=self.batch_id))


@contextmanager
def batch(
    runtime: Runtime, callbacks: dict[str, Signature | None], name: str | None, after_commit: Any
) -> Iterator[Batch]:
    _storage(runtime)
    opened = Batch(runtime, callbacks, name)
    try:
        yield opened
        opened._seal(after_commit)
    finally:
        opened._members = None


def _storage(runtime: Runtime) -> FullStorage:
    return require_full(runtime.storage, "A batch")


def index_name(instant: float) -> str:
    """The name of the set that lists the batches made in this hour."""
    return f"batches:{int(instant // 3600)}"


@dataclass(frozen=True)
class BatchStatus:
    """A batch at the moment that it was looked up."""

    id: str
    name: str | None
    total: int
    succeeded: int
    failed: int
    #: Members that were cancelled, or expired.
    dropped: int
    cancelled: bool
    created_at: datetime
    #: When its last member ended. None until then.
    finished_at: datetime | None
    _runtime: Runtime = field(repr=False, compare=False)

    @classmethod
    def of(cls, runtime: Runtime, id: str, value: bytes) -> BatchStatus:
        state = json.loads(value)
        total, succeeded, failed, dropped = (state[name] for name in membership.COUNTS)
        created, finished = (
            when and datetime.fromtimestamp(when, UTC)
            for when in (state["created_at"], state.get("finished_at"))
        )
        return cls(
            id,
            state["name"],
            total,
            succeeded,
            failed,
            dropped,
            state["cancelled"],
            created,
            finished,
            runtime,
        )

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed - self.dropped

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        return 1 - self.pending / self.total if self.total else 1.0

    @property
    def finished(self) -> bool:
        return self.finished_at is not None

    def cancel(self) -> None:
        """Members that have not started are dropped. `always` still runs, and `then` does not."""
        _cancel(self._runtime, self.id, only_abandoned=False)


def get_batch(runtime: Runtime, id: str) -> BatchStatus | None:
    [value] = _storage(runtime).get_values([membership.key_of(id)])
    return BatchStatus.of(runtime, id, value) if value else None


def _cancel(runtime: Runtime, id: str, only_abandoned: bool) -> bool:
    """Cancel a batch. Return False if `only_abandoned` and its sender may still be storing it."""
    key = membership.key_of(id)

    def decide(transaction: Transaction) -> bool:
        state = membership.counts_of(transaction, key)
        if not state or state.is_positive(finished_at=1):
            return True
        if only_abandoned:
            if state.is_positive(sealed=1):
                return True
            if transaction.now - state.peek("touched") < ABANDONED_SECONDS:
                return False
            state.get("total")  # If the sender adds members after all, this write is refused.
            state.set(sealed=True)
        state.set(cancelled=True)
        membership.advance(transaction, state)
        return True

    done = transact(storage := _storage(runtime), decide, [key])
    runtime.cleared, status = {}, get_batch(runtime, id)
    if status and status.cancelled and isinstance(storage, FullStorage):
        # Or they would be listed as waiting until a worker came to them, which could take days.
        waiting = storage.pending()
        members: Iterator[Record] = (
            job._replace(message=b"") for job in waiting if key in job.locks
        )
        members = islice(members, status.pending + status.failed)
        while jobs := list(islice(members, STEP_ROWS)):
            admission.cancel_forbidden(storage, jobs)
    return done


class Watchdog(Job):
    """Cancels a batch whose sender died while storing it, so that its `always` callback runs."""

    name = task_name = "celery.jobs_batch_watchdog"
    is_internal = True
    max_attempts = 10
    ignore_result = True

    def handle(self, batch_id: str) -> None:
        if not _cancel(runtime_of(self.app), batch_id, only_abandoned=True):
            raise Release(ABANDONED_SECONDS)
