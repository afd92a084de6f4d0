"""What goes into a storage and what comes out. Times are Unix seconds by the storage's clock."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

#: Jobs use -100 to 100. A plain task may bring any priority that RabbitMQ allows.
MAX_PRIORITY = 255

State = Literal["scheduled", "ready", "running", "failed"]


class NewJob(NamedTuple):
    """A job to store. `message` and `errors` mean nothing to the storage."""

    id: str
    name: str
    queue: str
    priority: int
    message: bytes
    state: Literal["scheduled", "ready", "failed"] = "ready"
    #: Seconds until a scheduled job is due.
    delay: float = 0.0
    attempts: int = 0
    errors: str = ""
    #: Whether `Storage.flush(keep=…)` may delete it once it has failed.
    prunable: bool = False


class Demand(NamedTuple):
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
    """A stored job. `key` is unique and grows with each push; `id` may repeat."""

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

    @property
    def claim(self) -> Claim:
        return Claim(self.key, self.token or "")


class Outcome(NamedTuple):
    """The end of a claim.

    - complete: delete the job.
    - release: make it ready, or scheduled after `delay`, and change nothing else.
    - requeue: the same, but write `attempts` and `errors`, clear `started`, and take the queue,
      priority and message of `replacement` if there is one.
    - fail: write `attempts`, `errors` and `prunable`, clear `started`, and keep it as failed.
    """

    claim: Claim
    action: Literal["complete", "release", "requeue", "fail"]
    attempts: int = 0
    errors: str = ""
    delay: float = 0.0
    replacement: NewJob | None = None
    prunable: bool = False
