"""`JobQueue`: everything that a program does with an app's jobs."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from celery import Celery
from celery.canvas import Signature
from celery.result import AsyncResult

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError, JobNotFound, NotListable
from celery_jobs.publish import outbox
from celery_jobs.publish.dispatch import Dispatcher, as_signature
from celery_jobs.queued_job import QueuedJob
from celery_jobs.replay import replay
from celery_jobs.runtime import Runtime, current_app, find_runtime, runtime_of
from celery_jobs.storage import Listable, Storage
from celery_jobs.worker.inline import process

Delay = float | timedelta | None


class JobQueue:
    """Get it from `celery_jobs.install(app)`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.app: Celery = runtime.app

    @classmethod
    def of(cls, app: Celery) -> "JobQueue":
        runtime = runtime_of(app)
        queue: JobQueue = vars(runtime).get("queue") or vars(runtime).setdefault(
            "queue", cls(runtime)
        )
        return queue

    @classmethod
    def for_signature(cls, signature: Signature) -> "JobQueue":
        app = as_signature(signature).app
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
        return self._send(Dispatcher(priority, delay, queue, options), signature)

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
        with nullcontext() if self.app.conf.task_always_eager else outbox.gathered():
            return [self._send(dispatcher, signature) for signature in signatures]

    def _send(self, dispatcher: Dispatcher, signature: Signature) -> AsyncResult:
        if as_signature(signature).app is not self.app:
            signature = self._adopt(signature)
        return dispatcher.send(signature, self._runtime)

    def _adopt(self, signature: Signature) -> Signature:
        """The same call in this app. `shared_task` and class-form Jobs sign for the current one."""
        kwargs = dict(signature.kwargs)
        if signature.subtask_type:
            for part in kwargs.keys() & {"tasks", "header", "body", "task"}:
                many = not isinstance(kwargs[part], dict | None)
                members = kwargs[part] if many else [kwargs[part]]
                adopted = [m and self._adopt(self.app.signature(m)) for m in members]
                kwargs[part] = adopted if many else adopted[0]
        return self.app.signature({**signature, "kwargs": kwargs})

    def process(self, limit: int = 10, queues: Iterable[str] | str | None = None) -> int:
        """Run up to `limit` due jobs in this process, and return how many ran."""
        if queues is not None:
            names = queues.split(",") if isinstance(queues, str) else queues
            queues = [parsing.label("queue", name) for name in names]
        return process(self._runtime, parsing.integer("limit", limit, 0), queues)

    def failed(self, queue: str | None = None, name: str | None = None) -> Iterator[QueuedJob]:
        """The failed jobs, newest first."""
        name = _filter("name", getattr(name, "name", name))
        records = self.storage.failed(queue=_filter("queue", queue), name=name)
        return (QueuedJob.of(record, self._runtime) for record in records)

    def retry_failed(self, id: str, *, alone: bool = False) -> None:
        """Queue a failed job again, with fresh attempts and its errors kept.

        `alone` runs a member of a failed chord without the chord.
        """
        id = _job_id(id)
        record = next(self.storage.failed(id=id), None)
        if record is None or not replay(record, self._runtime, alone):
            raise _not_found(id)

    def delete_failed(self, id: str) -> None:
        if not self.storage.flush(id=_job_id(id)):
            raise _not_found(_job_id(id))

    def flush_failed(self) -> int:
        """Delete all failed jobs, and return how many."""
        return self.storage.flush()

    def pending_count(self, queue: str | None = None) -> int:
        """How many jobs wait, delayed ones included."""
        return self.storage.count(_filter("queue", queue))

    def pending(self, queue: str | None = None) -> Iterator[QueuedJob]:
        """The waiting jobs, by priority and then oldest first."""
        records = self._listable("pending").pending(_filter("queue", queue))
        return (QueuedJob.of(record, self._runtime) for record in records)

    def get(self, id: str) -> QueuedJob | None:
        """A job that is waiting, running or failed. A completed one is no longer stored."""
        id, storage = _job_id(id), self.storage
        record = None if isinstance(storage, Listable) else next(storage.failed(id=id), None)
        record = record or self._listable("get").get(id)
        return record and QueuedJob.of(record, self._runtime)

    def _listable(self, method: str) -> Listable:
        if isinstance(storage := self.storage, Listable):
            return storage
        raise NotListable(
            f"{method}() needs a Listable storage, which {type(storage).__name__} is not; "
            "pending_count() and failed() work on every storage"
        )


def _filter(what: str, value: Any) -> str | None:
    return None if value is None else parsing.label(what, value)


def _job_id(value: Any) -> str:
    """Takes an id, or anything that has one."""
    value = getattr(value, "id", value)
    return parsing.label("The job id", value if value is None else str(value))


def _not_found(id: str) -> JobNotFound:
    return JobNotFound(f"No failed job has the id {id!r}; it may have been retried or deleted")
