"""What a flow rule is.

A rule keeps its state in a stored value, named by a *key* that is derived from the job's arguments.
It records on the job, as a *lock*, whatever must be released or counted when the job ends. So a
worker that has neither the job's code nor its encryption key can still end it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import NewJob, Record
from celery_jobs.storage.counters import Limit

KeyFunction = Callable[..., Any]

#: Each rule's class, by the name that its keys and locks go under.
KINDS: dict[str, type[Rule]] = {}
#: The room under a rule that holds no job back.
UNLIMITED = 2**31


@dataclass
class StartRequest:
    """A claimed job that wants to start."""

    job: Record
    #: The key of each rule's state, by the rule's kind.
    keys: dict[str, str]


class Refusal(NamedTuple):
    """The job has to wait. `delay` is None if the rule itself will wake the wait queue."""

    delay: float | None


class Rule:
    kind: ClassVar[str]
    #: Whether jobs can wait for it in a wait queue, which is named after its key.
    has_wait_queue: ClassVar[bool] = False
    #: Whether it records a lock on jobs.
    takes_lock: ClassVar[bool] = False
    #: Whether a job with its lock has to ask, just before it starts, if it is still wanted.
    is_checked_at_start: ClassVar[bool] = False
    #: Whether `ended` reads the state of its lock's key.
    reads_at_end: ClassVar[bool] = True
    #: What, besides the Job's name, tells its keys apart.
    key: KeyFunction | None = None
    #: Takes the place of the Job's name, so that several Jobs can share the keys.
    name: str | None = None

    def __init_subclass__(cls) -> None:
        KINDS[cls.kind] = cls

    def _check_key(self) -> None:
        if self.key is not None and not callable(self.key):
            raise ConfigurationError(
                f"{type(self).__name__}'s key is {self.key!r}; use a function of the arguments"
            )

    def key_of(self, args: Sequence[Any], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """`named` has every parameter of the handler by name."""
        return self.key(*args, **kwargs) if self.key else None

    # At dispatch

    def lock(self, key: str) -> list[Any] | None:
        """The lock to record on a new job. The first item is the key."""
        return None

    def prepare(self, job: NewJob) -> NewJob:
        return job

    @classmethod
    def before_storing(cls, transaction: Transaction, lock: list[Any]) -> None:
        """Called for all the jobs of a write first, so that a rule can read for them at once."""

    @classmethod
    def duplicate_of(cls, transaction: Transaction, lock: list[Any]) -> str | None:
        """The id of a job that makes the new one needless."""
        return None

    @classmethod
    def repeated(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        """The new job is a duplicate, and is not stored."""

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, lock: list[Any]) -> None:
        pass

    # Before an attempt

    def late_lock(self, request: StartRequest) -> list[Any] | None:
        """The lock for a job whose sender did not know of this rule."""
        return None

    @classmethod
    def is_superseded(cls, transaction: Transaction, job: Record, lock: list[Any]) -> bool:
        """As `duplicate_of`, for a job that gets its lock late."""
        return bool(cls.duplicate_of(transaction, lock))

    @classmethod
    def forbids(cls, transaction: Transaction, lock: list[Any]) -> bool:
        """Whether the job is to be dropped unrun."""
        return False

    @classmethod
    def is_awaited(cls, transaction: Transaction, job: Record, lock: list[Any]) -> bool:
        """Whether others rely on the job, which outranks `forbids`."""
        return False

    def as_limit(self, key: str) -> Limit | None:
        """The limit under which the job needs a place. It gets one under every limit, or none."""
        return None

    def running_lock(self, key: str) -> list[Any] | None:
        """The lock to record on a job that has got its place."""
        return None

    @classmethod
    def acts_at_start(cls, lock: list[Any]) -> bool:
        """Whether `started` is to be called."""
        return False

    @classmethod
    def started(cls, transaction: Transaction, job: Record, lock: list[Any]) -> list[Any] | None:
        """Return the lock to keep."""
        return lock

    # While a job waits

    def state_name(self, key: str, queue: str) -> str:
        """The name of the value that holds the state of this key."""
        return key

    @classmethod
    def prefetch(cls, transaction: Transaction, keys: Sequence[str]) -> None:
        """Read at once whatever `room` would read for each of these keys."""

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        """How many jobs could start, of the wait queue whose first job is `head`."""
        return UNLIMITED

    @classmethod
    def is_unused(cls, transaction: Transaction, key: str) -> bool:
        """Whether a job could start under any limit, however low."""
        return False

    # After an attempt

    @classmethod
    def ended(
        cls, transaction: Transaction, job: Record, lock: list[Any], end_state: str
    ) -> list[Any] | None:
        """`end_state` is "completed", "dropped", "failed" or "waiting".

        Return the lock to keep.
        """
        return lock
