"""The `JobQueue` methods as functions.

`dispatch` and `dispatch_many` use the app of the signature, the others Celery's current app.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from itertools import chain
from typing import Any

from celery.canvas import Signature
from celery.result import AsyncResult

from celery_jobs.flow.batches import Batch, BatchStatus
from celery_jobs.listener import Listener
from celery_jobs.queue import Delay, JobOrId, JobQueue, Queues
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import current_app
from celery_jobs.worker.runner import Runner


def _current() -> JobQueue:
    return JobQueue.of(current_app())


def dispatch(
    signature: Signature,
    *,
    priority: int | None = None,
    delay: Delay = None,
    queue: str | None = None,
    **options: Any,
) -> AsyncResult:
    """Store a job, or a chain, group or chord of them. See `JobQueue.dispatch`."""
    jobs = JobQueue.for_signature(signature)
    return jobs.dispatch(signature, priority=priority, delay=delay, queue=queue, **options)


def dispatch_many(signatures: Iterable[Signature], **options: Any) -> list[AsyncResult]:
    """`dispatch` each, in few writes. If one of them is bad, none is stored."""
    if isinstance(signatures, Signature):
        return JobQueue.for_signature(signatures).dispatch_many(signatures, **options)
    rest = iter(signatures)
    for first in rest:
        return JobQueue.for_signature(first).dispatch_many(chain([first], rest), **options)
    return []


async def adispatch(signature: Signature, **options: Any) -> AsyncResult:
    """`dispatch`, without blocking the event loop."""
    return await JobQueue.for_signature(signature).adispatch(signature, **options)


def process(
    limit: int = 10, queues: Queues = None, *, max_seconds: Delay = None, force: bool = False
) -> int:
    """Run up to `limit` due jobs in this process, and return how many ran."""
    return _current().process(limit, queues, max_seconds=max_seconds, force=force)


def runner(
    min_delay: float = 0, batch_size: int = 10, poll_interval: float = 2.0, *, queues: Queues = None
) -> Runner:
    """A background thread that runs one job at a time. It is not started yet."""
    return _current().runner(min_delay, batch_size, poll_interval, queues=queues)


def listen(timeout: float | None = None) -> Listener:
    """The events of all workers from now on."""
    return _current().listen(timeout)


def batch(
    *,
    then: Signature | None = None,
    catch: Signature | None = None,
    always: Signature | None = None,
    name: str | None = None,
    after_commit: Any = None,
) -> AbstractContextManager[Batch]:
    """Track the jobs that the `with` block adds as one. See `JobQueue.batch`."""
    return _current().batch(
        then=then, catch=catch, always=always, name=name, after_commit=after_commit
    )


def get_batch(id: str) -> BatchStatus | None:
    return _current().get_batch(id)


def cancel(id: JobOrId, *, terminate: bool = False) -> bool:
    """Keep a job from starting, or from being tried again. `terminate` stops one that runs."""
    return _current().cancel(id, terminate=terminate)


def run_now(id: JobOrId) -> bool:
    """Make a job due that is delayed, or waits to be retried."""
    return _current().run_now(id)


def running() -> list[QueuedJob]:
    """The jobs that have started, the oldest first."""
    return _current().running()


def history(
    name: str | None = None,
    queue: str | None = None,
    id: JobOrId | None = None,
    since: datetime | Delay | str = None,
    search: str | None = None,
) -> Iterator[QueuedJob]:
    """The jobs and plain tasks that completed, were cancelled or expired, newest first."""
    return _current().history(name, queue, id, since, search)


def pause(queue: str) -> None:
    """No job of this queue starts, on any worker, until `resume`."""
    _current().pause(queue)


def resume(queue: str) -> None:
    _current().resume(queue)


def failed(
    queue: str | None = None, name: str | None = None, *, search: str | None = None
) -> Iterator[QueuedJob]:
    """The failed jobs, newest first."""
    return _current().failed(queue, name, search=search)


def retry_failed(id: JobOrId, *, alone: bool = False) -> None:
    """Queue a failed job again, with fresh attempts and its errors kept."""
    _current().retry_failed(id, alone=alone)


def delete_failed(id: JobOrId) -> None:
    """Delete a failed job: exactly this `QueuedJob`, or the latest failure of this id."""
    _current().delete_failed(id)


def flush_failed() -> int:
    """Delete all failed jobs, and return how many."""
    return _current().flush_failed()


def pending_count(queue: str | None = None) -> int:
    """How many jobs wait, delayed ones included."""
    return _current().pending_count(queue)


def pending(queue: str | None = None, *, search: str | None = None) -> Iterator[QueuedJob]:
    """The waiting jobs, by priority and then oldest first."""
    return _current().pending(queue, search=search)


def get(id: JobOrId) -> QueuedJob | None:
    """A job that is waiting, running or failed. A completed one is in `history`."""
    return _current().get(id)
