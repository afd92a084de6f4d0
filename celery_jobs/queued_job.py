"""`QueuedJob`: a job as people see it, whether it waits, runs, has failed or is in history."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from celery_jobs import attempt_errors, codec, entries
from celery_jobs.attempt_errors import AttemptError, Progress
from celery_jobs.entries import Contents, Entry
from celery_jobs.errors import UnreadableMessage
from celery_jobs.fleet import Start
from celery_jobs.flow import membership
from celery_jobs.interruption import reraise
from celery_jobs.message import MAX_ATTEMPTS_PROPERTY, Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record


@dataclass(frozen=True)
class QueuedJob:
    """A job as it was when read. What is encrypted is decrypted on use, never by `repr`."""

    #: The job's identity in the storage. None for a plain task that came over a stock broker.
    key: int | None
    #: The task id, which several jobs may share.
    id: str
    name: str
    queue: str
    priority: int
    #: "scheduled", "blocked", "ready", "running", "failed" or "cancelled". In history:
    #: "completed", "cancelled" or "expired".
    state: str
    #: Attempts that have ended.
    attempts: int
    created_at: datetime
    available_at: datetime
    failed_at: datetime | None
    _source: Record | Entry = field(repr=False, compare=False)
    _runtime: Runtime = field(repr=False, compare=False)
    _start: Start | None = field(repr=False, compare=False, default=None)

    @classmethod
    def of(cls, job: Record | Entry, runtime: Runtime, start: Start | None = None) -> QueuedJob:
        """A claimed job counts as running only with its `start`."""
        is_past = isinstance(job, Entry)
        failed_at = None if isinstance(job, Entry) else job.failed_at
        return cls(
            key=job.key or None,
            id=job.id,
            name=job.name,
            queue=job.queue,
            priority=job.priority,
            state=job.state if is_past or start else _state_of(job, runtime),
            attempts=job.attempts,
            created_at=_instant(job.created_at),
            available_at=_instant(job.available_at),
            failed_at=None if failed_at is None else _instant(failed_at),
            _source=job,
            _runtime=runtime,
            _start=start,
        )

    @classmethod
    def in_hand(
        cls, record: Record, runtime: Runtime, start: Start | None, args: Any, kwargs: Any
    ) -> QueuedJob:
        """Describe a running job from its decoded arguments, as its record may have no message."""
        job = cls.of(record, runtime, start)
        if args is not None:
            vars(job)["_payload"] = args, kwargs
        return job

    @cached_property
    def max_attempts(self) -> int | None:
        """None where there is no limit, or the task is a plain one."""
        task = self._runtime.tasks.get(self.name)
        if rule := getattr(task, "retry_rule", None):
            return rule.max_attempts  # type: ignore[no-any-return]
        if isinstance(self._source, Entry):
            return None
        try:
            return Message.unpack(self._source.message).properties.get(MAX_ATTEMPTS_PROPERTY)
        except UnreadableMessage:
            return None

    @cached_property
    def errors(self) -> tuple[AttemptError, ...]:
        """One for each attempt that ended badly, oldest first."""
        return tuple(
            attempt_errors.read(self._source.errors, self.id, self._runtime.settings.keyring)
        )

    @property
    def fail_reason(self) -> str | None:
        return str(self.errors[-1]) if self.state == "failed" and self.errors else None

    @property
    def batch_id(self) -> str | None:
        return batch_id_of(self._source)

    # Of the attempt that is running, or else of the last one

    @property
    def worker(self) -> str | None:
        if isinstance(self._source, Entry):
            return self._source.worker or None
        if self._start:
            return self._start.worker
        return self.errors[-1].worker if self.errors else None

    @property
    def started_at(self) -> datetime | None:
        if isinstance(self._source, Entry):
            return _instant(self._source.started_at) if self._source.started_at else None
        if self._start:
            return _instant(self._start.started_at)
        return self.errors[-1].started_at if self.errors else None

    @property
    def finished_at(self) -> datetime | None:
        """When it completed, failed for good, or was dropped."""
        source = self._source
        return _instant(source.finished_at) if isinstance(source, Entry) else self.failed_at

    @property
    def progress(self) -> Progress | None:
        """What it has passed to `context.progress`, as (done, total)."""
        if isinstance(self._source, Entry):
            return self._source.progress
        if self._start:
            return self._start.live.progress
        return self.errors[-1].progress if self.errors else None

    # What may be encrypted

    @property
    def logs(self) -> tuple[str, ...]:
        """What each attempt logged, oldest first. It is empty text where logs are not kept."""
        earlier = tuple(error.logs for error in self.errors)
        if self._start or (isinstance(self._source, Entry) and self._source.started_at):
            return (*earlier, self._contents.logs if self._contents else "")
        return earlier

    @property
    def result(self) -> Any:
        """What a completed job returned. None where that is not kept, or the key is missing."""
        return self._contents and codec.from_json(self._contents.result)

    @cached_property
    def _contents(self) -> Contents | None:
        kept = self._source if isinstance(self._source, Entry) else self._start and self._start.live
        if not kept:
            return None
        keyring = self._runtime.settings.keyring if kept.is_sealed else None
        return entries.unpack_contents(kept.contents, self.id, keyring)

    @property
    def args(self) -> tuple[Any, ...] | None:
        """None where the payload is damaged, the key is missing, or history has not kept it."""
        return self._payload and tuple(self._payload[0])

    @property
    def kwargs(self) -> dict[str, Any] | None:
        """None where `args` is."""
        return self._payload and dict(self._payload[1])

    @cached_property
    def _payload(self) -> Any:
        policy, accept = self._runtime.encryption, self._runtime.accept
        try:
            if isinstance(self._source, Record):
                return Message.unpack(self._source.message).payload(policy, accept)
            kept = self._contents and codec.from_json(self._contents.arguments)
            return kept if isinstance(kept, list) else None
        except Exception as error:  # A serializer may raise anything.
            reraise(error)
            return None


def batch_id_of(job: Record | Entry) -> str | None:
    return job.batch or None if isinstance(job, Entry) else membership.batch_id_of(job)


def waiting_state(job: Record, now: float) -> str:
    """The state of a job that has not started."""
    if job.cancelled and job.state != "failed":
        return "cancelled"
    is_due = job.state == "running" or (job.state == "scheduled" and job.available_at <= now)
    return "ready" if is_due else job.state


def _state_of(job: Any, runtime: Runtime) -> str:
    return waiting_state(job, runtime.storage.now() if job.state == "scheduled" else 0.0)


def _instant(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, _END_OF_TIME), UTC)


_END_OF_TIME = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
