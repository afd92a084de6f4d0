"""`QueuedJob`: a stored job as people see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from celery_jobs import attempt_errors
from celery_jobs.attempt_errors import AttemptError
from celery_jobs.errors import UnreadableMessage
from celery_jobs.interruption import reraise
from celery_jobs.message import MAX_ATTEMPTS_PROPERTY, Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record


@dataclass(frozen=True)
class QueuedJob:
    """A job as it was when read. Its payload and errors are decrypted on use, never by `repr`."""

    #: The job's identity in the storage. None for one that was not read from there, such as a
    #: plain task in its broker.
    key: int | None
    #: The task id, which several jobs may share.
    id: str
    name: str
    queue: str
    priority: int
    #: "scheduled", "blocked", "ready", "running", "failed" or "cancelled"
    state: str
    #: Attempts that have ended.
    attempts: int
    created_at: datetime
    available_at: datetime
    failed_at: datetime | None
    _record: Record = field(repr=False, compare=False)
    _runtime: Runtime = field(repr=False, compare=False)

    @classmethod
    def of(cls, record: Record, runtime: Runtime) -> QueuedJob:
        available_at, state = _instant(record.available_at), str(record.state)
        if record.cancelled and state == "ready":
            state = "cancelled"
        elif state == "scheduled" and available_at <= datetime.now(UTC):
            state = "ready"
        return cls(
            key=record.key or None,
            id=record.id,
            name=record.name,
            queue=record.queue,
            priority=record.priority,
            state=state,
            attempts=record.attempts,
            created_at=_instant(record.created_at),
            available_at=available_at,
            failed_at=None if record.failed_at is None else _instant(record.failed_at),
            _record=record,
            _runtime=runtime,
        )

    @classmethod
    def in_hand(cls, record: Record, runtime: Runtime, args: Any, kwargs: Any) -> QueuedJob:
        """Describe a running job from its decoded arguments, as its record may have no message."""
        job = cls.of(record, runtime)
        if args is not None:
            vars(job)["_payload"] = args, kwargs, {}
        return job

    @cached_property
    def max_attempts(self) -> int | None:
        """None where there is no limit, or the task is a plain one."""
        task = self._runtime.tasks.get(self.name)
        if rule := getattr(task, "retry_rule", None):
            return rule.max_attempts  # type: ignore[no-any-return]
        try:
            return Message.unpack(self._record.message).properties.get(MAX_ATTEMPTS_PROPERTY)
        except UnreadableMessage:
            return None

    @cached_property
    def errors(self) -> tuple[AttemptError, ...]:
        """One for each attempt that ended badly, oldest first."""
        return tuple(
            attempt_errors.read(self._record.errors, self.id, self._runtime.settings.keyring)
        )

    @property
    def fail_reason(self) -> str | None:
        return str(self.errors[-1]) if self.state == "failed" and self.errors else None

    @property
    def args(self) -> tuple[Any, ...] | None:
        """None where this process cannot read the payload: it is damaged, or the key is missing."""
        return self._payload and tuple(self._payload[0])

    @property
    def kwargs(self) -> dict[str, Any] | None:
        """None where this process cannot read the payload."""
        return self._payload and dict(self._payload[1])

    @cached_property
    def _payload(self) -> tuple[Any, Any, dict[str, Any]] | None:
        policy, accept = self._runtime.encryption, self._runtime.accept
        try:
            return Message.unpack(self._record.message).payload(policy, accept)
        except Exception as error:  # A serializer may raise anything.
            reraise(error)
            return None


def _instant(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, _END_OF_TIME), UTC)


_END_OF_TIME = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
