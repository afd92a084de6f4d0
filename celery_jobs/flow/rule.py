"""What a flow rule is.

A rule keeps its state in a shared value, its *cell*. It notes on a job, as a *tie*, whatever has to
happen when that job ends, so that a worker with neither the job's code nor its key can do it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import NewJob, Record

KeyFunction = Callable[..., Any]
Ties = dict[str, list[Any]]

#: Each rule's class, by the name that its cells and ties go under.
KINDS: dict[str, type["Rule"]] = {}
#: The room under a rule that holds no job back.
UNLIMITED = 2**31


@dataclass
class StartRequest:
    """A claimed job that wants to start."""

    job: Record
    #: By kind of rule.
    cells: dict[str, str]
    ties: Ties = field(default_factory=dict)


class Refusal(NamedTuple):
    """It has to wait. `delay` is None if the rule itself will wake the line."""

    delay: float | None


class Rule:
    kind: ClassVar[str]
    #: Whether jobs can wait for it in a line, which is named after its cell.
    has_line: ClassVar[bool] = False
    #: Whether it notes anything on jobs.
    ties: ClassVar[bool] = False
    #: What, besides the Job's name, tells its cells apart.
    key: KeyFunction | None = None
    #: Takes the place of the Job's name, so that several Jobs can share the cells.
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

    def tie(self, cell: str) -> list[Any] | None:
        """What to note on a new job. The first item is the cell."""
        return None

    def prepare(self, job: NewJob) -> NewJob:
        return job

    @classmethod
    def duplicate_of(cls, transaction: Transaction, tie: list[Any]) -> str | None:
        """The id of a job that makes the new one needless."""
        return None

    @classmethod
    def repeated(cls, transaction: Transaction, job: NewJob, tie: list[Any]) -> None:
        """The new job is a duplicate, and is not stored."""

    @classmethod
    def stored(cls, transaction: Transaction, job: NewJob, tie: list[Any]) -> None:
        pass

    # Before an attempt

    def late_tie(self, entrant: StartRequest) -> list[Any] | None:
        """The tie for a job whose sender did not know of this rule."""
        return None

    @classmethod
    def makes_needless(cls, transaction: Transaction, job: Record, tie: list[Any]) -> bool:
        """As `duplicate_of`, for a job that gets its tie late."""
        return bool(cls.duplicate_of(transaction, tie))

    @classmethod
    def forbids(cls, transaction: Transaction, tie: list[Any]) -> bool:
        """Whether the job is to be dropped unrun."""
        return False

    @classmethod
    def is_awaited(cls, transaction: Transaction, id: str, tie: list[Any]) -> bool:
        """Whether others rely on the job, which outranks `forbids`."""
        return False

    def check(self, transaction: Transaction, entrant: StartRequest, line: str) -> Refusal | None:
        """Charge nothing yet: another rule may refuse. If refused, the job waits in `line`."""
        return None

    def charge(self, transaction: Transaction, entrant: StartRequest) -> None:
        pass

    def call_next(self, transaction: Transaction, entrant: StartRequest, admitted: bool) -> None:
        """The job is leaving this rule's line. See to it that the others in it get their turn."""
        transaction.wake(entrant.cells[self.kind], entrant.job.queue)

    @classmethod
    def started(cls, transaction: Transaction, job: Record, tie: list[Any]) -> list[Any] | None:
        """Return the tie to keep."""
        return tie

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
        cls, transaction: Transaction, job: Record, tie: list[Any], how: str
    ) -> list[Any] | None:
        """`how` is "completed", "dropped", "failed" or "waiting". Return the tie to keep."""
        return tie
