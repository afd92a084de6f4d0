"""The full storage interface, which SQLite, PostgreSQL and Redis implement."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.base import Storage
from celery_jobs.storage.counters import Take, Taken
from celery_jobs.storage.paging import PAGE_BYTES
from celery_jobs.storage.records import (
    WAITING,
    Change,
    Claim,
    FailureGroup,
    HistoryEntry,
    QueueCount,
    Record,
    Snapshot,
    State,
    StoredEntry,
    Value,
)

#: Watchers are notified under this topic when a queue is paused, or a claimed job is cancelled.
CONTROL_TOPIC = "celery-jobs.pause"
#: A value that exists while someone listens for events.
LISTENERS = "listeners"
#: How long a reading of the storage's clock is relied on.
CLOCK_SECONDS = 60.0


class FullStorage(Storage):
    """Adds listings, values, messages and transactions to the core.

    It stores an outcome's `follow_ups`, `values` and `entry` in the outcome's own write, and only
    if the claim still holds. A key is never used for a second job. `claim` passes over blocked jobs
    and paused queues.
    """

    #: How long a published message can be read.
    MESSAGE_SECONDS = 60
    #: Whether `LISTENERS` existed, and when that was found out, by the monotonic clock. Where it
    #: saves a round trip, each `finish_and_claim` brings this up to date.
    has_listeners = False, -math.inf
    #: How many values one `commit` should depend on.
    max_keys = 1000
    #: Whether it can have a memory limit, near which it drops results.
    drops_results = False
    #: Whether the jobs of an older schema are known to have their new fields filled in. No call
    #: waits for that: each `maintain` fills in some more.
    is_backfilled = False
    _clock_trusted_until = -math.inf

    def read_clock(self) -> float:
        """Ask for the time, and bring `clock_offset` up to date."""
        asked, now, answered = time.time(), self.snapshot(()).now, time.time()
        # An offset that fits this reading stays, as a slow answer says little.
        if not asked - 0.001 <= now - self.clock_offset <= answered + 0.001:
            self.clock_offset = now - (asked + answered) / 2
        self._clock_trusted_until = time.monotonic() + CLOCK_SECONDS
        return now

    @property
    def knows_the_time(self) -> bool:
        """Whether `read_clock` has been called lately."""
        return time.monotonic() < self._clock_trusted_until

    # Finding and changing jobs

    @abstractmethod
    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        """Iterate over the unfinished jobs in these states, by priority and then by key."""

    @abstractmethod
    def claimed(self) -> list[Record]:
        """The jobs that workers hold, started or not. `message` and `errors` are left empty."""

    @abstractmethod
    def queues(self) -> list[str]:
        """The names of the queues that hold unfinished jobs, sorted. It may name empty ones too."""

    @abstractmethod
    def get(self, id: str) -> Record | None:
        """The last job that was pushed with this id, in any state."""

    @abstractmethod
    def find(self, ids: Sequence[str]) -> list[Record]:
        """Every job with one of these ids, by key. `message` and `errors` are left empty."""

    @abstractmethod
    def fetch(self, keys: list[int]) -> Iterable[Record]:
        """The jobs with these keys, in any order."""

    @abstractmethod
    def cancel(self, keys: Sequence[int]) -> list[Claim]:
        """Mark these jobs as cancelled unless they have failed, and the waiting ones as ready.

        `count` and `pending` leave them out; the worker that claims one drops it. Return the claims
        of those that were marked, with an empty token for each that no worker holds.
        """

    @abstractmethod
    def make_due(self, keys: Sequence[int]) -> int:
        """Make those of these jobs ready that are scheduled, and return how many."""

    @abstractmethod
    def purge(self, queue: str) -> int:
        """Delete a queue's waiting jobs, and return how many. Those with locks are cancelled."""

    @abstractmethod
    def delete(self, jobs: Sequence[Record]) -> int:
        """Delete those that are still the failure their record describes. Return how many."""

    @abstractmethod
    def rewrite(self, pairs: Sequence[tuple[Record, Record]]) -> int:
        """Give each job the second record's `message` and `errors`, if it has the first's and is
        not running. Return how many changed."""

    @abstractmethod
    def queue_counts(self) -> list[QueueCount]:
        """Cancelled jobs that wait to be dropped are not counted."""

    @abstractmethod
    def failure_groups(self) -> list[FailureGroup]: ...

    @abstractmethod
    def set_paused(self, queue: str, paused: bool) -> None:
        """Durably. Watchers are notified under the queue's name and under `CONTROL_TOPIC`."""

    @abstractmethod
    def paused(self) -> set[str]: ...

    @abstractmethod
    def when_a_lease_has_ended(self) -> float | None:
        """The storage's clock if the lease of some running job has ended, and otherwise None."""

    @abstractmethod
    def reap_before(self, instant: float) -> None:
        """Take back the running jobs whose lease had ended at `instant`, by the storage's clock.

        A stalled server runs the requests that waited for it before any worker can renew a lease.
        With an `instant` that was read before the stall, such a request takes no live worker's job.
        """

    @abstractmethod
    def set_lost(self, lost: Mapping[Claim, int]) -> None:
        """Set `lost` and clear `started`, for each of these claims that still holds."""

    @abstractmethod
    def set_job_state(self, claim: Claim, name: str, data: bytes) -> bool:
        """Durably store a named value with a job, if the claim holds. Return whether it does.

        The value outlasts retries and failure, and is deleted with the job.
        """

    @abstractmethod
    def job_state(self, key: int) -> dict[str, bytes]:
        """What `set_job_state` has stored with this job, by name."""

    # History

    @abstractmethod
    def add_history(self, entries: Sequence[HistoryEntry]) -> None:
        """For tasks that have no claim, and so no outcome to store an entry with."""

    @abstractmethod
    def history_page(self, id: str | None, before: float, limit: int) -> list[StoredEntry]:
        """The last entries before that position, newest first. With an id, only those with it."""

    def history(self, id: str | None = None) -> Iterator[StoredEntry]:
        """Newest first."""
        before, limit = math.inf, 64
        while page := self.history_page(id, before, limit):
            yield from page
            if len(page) < limit:
                return
            size = sum([len(entry.data) for entry in page])
            before, limit = page[-1].position, max(8, min(2000, limit * PAGE_BYTES // (size + 1)))

    @abstractmethod
    def count_history(self) -> int: ...

    @abstractmethod
    def trim_history(self, room: int, seconds: float, limit: int) -> int:
        """Of the `limit` oldest entries, delete those that lie beyond `room` bytes or are older
        than `seconds`. Return how many."""

    @abstractmethod
    def rewrite_history(self, entries: Sequence[StoredEntry]) -> int:
        """Give the entries at these positions new data of the same size. Return how many."""

    # Values and sets, which can expire

    @abstractmethod
    def get_values(self, names: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def set_value(self, name: str, value: bytes, ttl: float | None) -> None: ...

    @abstractmethod
    def delete_value(self, name: str) -> None:
        """Delete a value or a set."""

    @abstractmethod
    def set_ttl(self, names: Sequence[str], ttl: float | None) -> None:
        """Give those of these values that exist a new time to live."""

    @abstractmethod
    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        """The name, value and seconds to live of each value whose name starts like this."""

    def add_member(self, name: str, member: str, ttl: float | None) -> int:
        """Add to a set, restart its `ttl`, and return its size."""
        [size], _ = self.add_members([(name, member)], ttl)
        return size

    @abstractmethod
    def add_members(
        self,
        pairs: Sequence[tuple[str, str]],
        ttl: float | None,
        results: Sequence[Value] = (),
        names: Sequence[str] = (),
    ) -> tuple[list[int], list[bytes | None]]:
        """In one write: store the `results` as `set_result` does, add each (name, member), and
        then read the values of `names`. Return the sizes of the sets, and those values."""

    @abstractmethod
    def members(self, name: str) -> set[str]: ...

    def set_result(self, result: Value) -> bool:
        """Store a value that gives way to jobs in a full storage. Return whether it fitted."""
        self.set_value(result.name, result.data or b"", result.ttl)
        return True

    def evicts(self) -> bool:
        """Whether the server, once it is full, deletes values that have a time to live."""
        return False

    def check_room(self) -> None:
        """Raise `QueueUnavailable` if a new job would be refused for lack of room."""

    # Messages that every subscriber sees: remote control and events

    @abstractmethod
    def publish(self, topic: str, message: bytes) -> None: ...

    @abstractmethod
    def read_published(self, topic: str, cursor: str | None) -> tuple[str, list[bytes]]:
        """The next cursor and some messages after this one. None gives the topic's present end."""

    # Transactions and wait queues, for flow rules

    @abstractmethod
    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot: ...

    def commit(self, change: Change) -> bool:
        """Apply all of it and return True, or none of it and return False."""
        return self.commit_and_take(change, ()) is not None

    @abstractmethod
    def commit_and_take(self, change: Change, takes: Sequence[Take]) -> list[Taken] | None:
        """As `commit`. Return what each take got, or None for a refusal.

        The takes come before the change's `locks`, which a job that they block does not get.
        """

    @abstractmethod
    def peek_wait_queue(self, wait_queue: str, queue: str, limit: int) -> list[float]:
        """The `available_at` of a wait queue's first jobs.

        A wait queue is the ready and blocked jobs of one queue that have the same `wait_queue`, by
        priority and then by key. Pushing blocked jobs wakes the first job of their wait queue.
        """

    @abstractmethod
    def claim_wait_queue(
        self, wait_queue: str, queue: str, limit: int, lease: float
    ) -> list[Record]:
        """Claim a wait queue's first jobs, blocked or not, and wake the one that is then first."""

    @abstractmethod
    def blocked_heads(self, cursor: str | None, limit: int) -> tuple[str | None, list[Record]]:
        """The first job of each wait queue, if it is blocked, with `message` and `errors` empty.

        It looks at up to `limit` wait queues after `cursor`, whatever their lengths, and returns
        the cursor to go on from: None after the last.
        """

    def share_connections(self) -> None:
        """For a worker: its threads are to wait for a connection in use, not open more at once."""

    def slowdowns(self) -> list[str]:
        """What is slowing the server down at this moment, each with its fix."""
        return []

    def within(self, connection: object) -> FullStorage:
        """This storage, writing in the transaction of the driver's `connection`."""
        raise ConfigurationError(
            "connection= needs the jobs to be stored in that same PostgreSQL database; use "
            "after_commit=True instead"
        )


def require_full(storage: object, feature: str) -> FullStorage:
    if isinstance(storage, FullStorage):
        return storage
    raise ConfigurationError(
        f"{feature} needs SQLite, PostgreSQL or Redis as the storage; {type(storage).__name__} "
        "has only the core interface"
    )
