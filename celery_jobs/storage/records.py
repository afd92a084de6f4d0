"""What goes into a storage and what comes out. Times are Unix seconds by the storage's clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from celery_jobs.storage.counters import Adjustment, Bound, Increment

#: Jobs use -100 to 100. A plain task may bring any priority that RabbitMQ allows.
MAX_PRIORITY = 255
#: A storage may end a claim early once its messages add up to more than this.
CLAIM_BYTES = 32 * 1024 * 1024

#: History is measured in blocks. Each entry also pays for its index, and for being kept at all.
BLOCK_BYTES, ENTRY_OVERHEAD_BYTES = 256, 200

State = Literal["scheduled", "blocked", "ready", "running", "failed"]
WAITING: tuple[State, ...] = ("ready", "scheduled", "blocked")


class NewJob(NamedTuple):
    """A job to store. `message` and `errors` mean nothing to the storage."""

    id: str
    name: str
    queue: str
    priority: int
    message: bytes
    state: Literal["scheduled", "blocked", "ready", "failed"] = "ready"
    #: Seconds until a scheduled job is due.
    delay: float = 0.0
    attempts: int = 0
    errors: str = ""
    #: For a failed job: whether pruning may delete it, and its last error's type.
    prunable: bool = False
    error: str = ""
    #: `wait_queue` and `locks`, as `Record` describes them, under their stored names.
    line: str | None = None
    ties: str = ""
    #: Whose job it is, such as which tenant's, and the id of its batch.
    scope: str = ""
    batch: str = ""

    @property
    def wait_queue(self) -> str | None:
        return self.line

    @property
    def locks(self) -> str:
        return self.ties

    def as_record(self, now: float) -> Record:
        """As it would be if it were stored at `now`, but with no key."""
        return Record(
            0, self.id, self.name, self.queue, self.priority, self.state, self.attempts, 0, False,
            False, None, now, now + self.delay, None, self.errors, self.message, self.line,
            self.ties,
        )  # fmt: skip


class ClaimRequest(NamedTuple):
    """What a worker asks for."""

    queues: Sequence[str]
    limit: int
    lease: float
    #: Whether to begin by taking back the running jobs whose lease has ended.
    reap: bool = False
    min_priority: int = -MAX_PRIORITY


class Claim(NamedTuple):
    key: int
    token: str


class Record(NamedTuple):
    """A stored job. `key` is its identity; `id` is the task's id, which users may repeat.

    A core storage may keep these fields by name, so one that was added or renamed would make the
    jobs that it has stored unreadable.
    """

    key: int
    id: str
    name: str
    queue: str
    priority: int
    state: State
    #: Attempts that have ended.
    attempts: int
    #: How many of its leases ran out.
    lost: int
    #: Whether a start is on record that no outcome has followed.
    started: bool
    cancelled: bool
    token: str | None
    created_at: float
    available_at: float
    failed_at: float | None
    errors: str
    message: bytes
    line: str | None = None
    ties: str = ""

    @property
    def claim(self) -> Claim:
        return tuple.__new__(Claim, (self.key, self.token or ""))  # Half the time of `Claim(…)`.

    @property
    def wait_queue(self) -> str | None:
        """Where it waits when a flow rule has no room for it."""
        return self.line

    @property
    def locks(self) -> str:
        """JSON that says what flow rules must release or count when the job ends."""
        return self.ties


class Value(NamedTuple):
    """A named value to write. `data` None deletes the value or set of that name."""

    name: str
    data: bytes | None
    ttl: float | None = None
    #: Whether it is a task's result, which a full storage may drop, now or later.
    is_result: bool = False
    #: Up to 32 bytes that take a dropped result's place for a while.
    marker: str | None = None
    #: The name of a value. For as long as that exists, this result is among the last to go.
    pin: str | None = None


class HistoryEntry(NamedTuple):
    """A job that has ended. `data` means nothing to the storage."""

    id: str
    data: bytes
    #: The most bytes that history may take once this is added. The oldest entries make way.
    room: int

    @property
    def blocks(self) -> int:
        return -(-(len(self.data) + 2 * len(self.id) + ENTRY_OVERHEAD_BYTES) // BLOCK_BYTES)


class StoredEntry(NamedTuple):
    #: The number of blocks that were written before it. So a range of positions is a size, and
    #: nobody has to keep a total.
    position: int
    stored_at: float
    data: bytes


Action = Literal["complete", "release", "requeue", "fail", "block"]
#: Why a claim ended. The storage goes by the outcome's action alone.
Reason = Literal[
    "completed",  # It succeeded, or another task has taken its place.
    "dropped",  # It was cancelled or a duplicate, or it expired before its first attempt.
    "retry",  # The attempt is spent, and another will follow.
    "failed",  # The last attempt is spent.
    "refused",  # It cannot be run. It joins the failed jobs with no attempt spent.
    "released",  # It asked to go back, with no attempt spent.
    "interrupted",  # It was stopped through no fault of its own, as by a cold shutdown.
    "skipped",  # It never began.
    "blocked",  # A flow rule has already put it back to wait.
]


class Outcome(NamedTuple):
    """The end of a claim.

    - complete: delete the job.
    - release: make it ready, or scheduled after `delay`, and change nothing else.
    - requeue: the same, but write `attempts` and `errors`, clear `started`, and take the queue,
      priority and message of `replacement` if there is one.
    - fail: write `attempts`, `errors`, `prunable` and `error`, clear `started`, keep it as failed.
    - block: put it in `wait_queue`, blocked. Only a `FullStorage` gets this one.
    """

    claim: Claim
    action: Action
    attempts: int = 0
    errors: str = ""
    delay: float = 0.0
    replacement: NewJob | None = None
    prunable: bool = False
    error: str = ""
    wait_queue: str | None = None
    #: For a `FullStorage` only: the jobs that follow this one, and values such as its result.
    follow_ups: Sequence[NewJob] = ()
    values: Sequence[Value] = ()
    reason: Reason = "skipped"
    #: How long the attempt ran.
    seconds: float = 0.0
    #: When it started, or 0 if that is not known.
    started_at: float = 0.0
    #: For a `FullStorage` only, and only with the action "complete".
    entry: HistoryEntry | None = None


class Wake(NamedTuple):
    """Make the first `jobs` of a wait queue claimable, no later than `delay` seconds from now."""

    wait_queue: str
    queue: str
    jobs: int = 1
    delay: float = 0.0


class ClaimState(NamedTuple):
    """What may have changed about a job since it was claimed."""

    locks: str
    cancelled: bool


class Snapshot(NamedTuple):
    now: float
    values: dict[str, bytes | None]
    #: Only the claims that still hold.
    held: dict[Claim, ClaimState]


@dataclass
class Change:
    """One atomic write, applied in the order of these fields."""

    #: It is refused unless each of these values, and each of these claims, is as it was seen.
    expected: dict[str, bytes | None] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    #: For those of the claims whose state matters too.
    claim_states: dict[Claim, ClaimState] = field(default_factory=dict)
    bounds: list[Bound] = field(default_factory=list)
    #: By name: the new value (None deletes it) and its seconds to live (None for no limit).
    values: dict[str, tuple[bytes | None, float | None]] = field(default_factory=dict)
    locks: dict[Claim, str] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    jobs: list[NewJob] = field(default_factory=list)
    #: By key.
    cancel: list[int] = field(default_factory=list)
    increments: list[Increment] = field(default_factory=list)
    adjustments: list[Adjustment] = field(default_factory=list)
    #: By semaphore: the keys of the jobs that give up their places. As many jobs are woken.
    frees: dict[str, list[int]] = field(default_factory=dict)
    wakes: list[Wake] = field(default_factory=list)

    @property
    def must_last(self) -> bool:
        """Whether to wait until it is durable. Losing any other only makes jobs run again."""
        return bool(self.jobs or self.values or self.cancel or self.locks or self.increments)


@dataclass(frozen=True)
class Retention:
    """Limits on the prunable failures: their number, their size together, and each one's age."""

    #: What each counts for besides its message and errors: its other fields, and its index entries.
    RECORD_BYTES: ClassVar[int] = 1024

    jobs: int
    bytes: int
    seconds: float = 30 * 24 * 3600

    def allows(self, jobs: int, size: int) -> bool:
        """`size` is the length of their messages and errors."""
        return jobs <= self.jobs and size + jobs * self.RECORD_BYTES <= self.bytes


class QueueCount(NamedTuple):
    """The unfinished jobs of one queue in one state."""

    queue: str
    state: State
    jobs: int
    #: `available_at` of the one that was pushed first or, if they are scheduled, is due first.
    since: float
    #: How many of the scheduled ones are due. The next claim from their queue makes them ready.
    overdue: int = 0


class FailureGroup(NamedTuple):
    queue: str
    name: str
    error: str
    jobs: int
    latest: float
    first: float
