"""The storage interface: a core that every storage has, and optional parts.

Every method may be called from any thread, and from a forked child. One that cannot reach its
server in time raises `QueueUnavailable`.
"""

import heapq
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import TypeVar

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.records import (
    WAITING,
    Change,
    Claim,
    ClaimRequest,
    FailureGroup,
    NewJob,
    Outcome,
    QueueCount,
    Record,
    Retention,
    Snapshot,
    State,
)

T = TypeVar("T")


class Storage(ABC):
    @abstractmethod
    def push(self, jobs: Sequence[NewJob]) -> None:
        """Store the jobs durably, in order."""

    @abstractmethod
    def claim(self, demand: ClaimRequest) -> list[Record]:
        """Mark up to `limit` due jobs as running under a new token, and return them.

        The order is that of `interleave`, with each queue by priority and then by key. With `reap`,
        first make ready every running job whose lease has ended, adding one to its `lost`.
        """

    @abstractmethod
    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        """Extend the leases, and return the claims that no longer hold.

        With `started`, also record durably that these jobs are starting.
        """

    @abstractmethod
    def finish(self, outcomes: Sequence[Outcome]) -> None:
        """Apply each outcome in one atomic write, if its claim still holds."""

    @abstractmethod
    def failed(
        self,
        *,
        queue: str | None = None,
        name: str | None = None,
        error: str | None = None,
        id: str | None = None,
    ) -> Iterator[Record]:
        """Iterate over the failed jobs that match, the latest failure first."""

    @abstractmethod
    def retry(self, jobs: Sequence[Record]) -> int:
        """Make failed jobs ready, with the `message` given, errors kept and counters at zero.

        Skip each that is no longer the failure its record describes. Return how many were retried.
        """

    @abstractmethod
    def flush(self, *, id: str | None = None, keep: int | None = None) -> int:
        """Delete failed jobs and return how many.

        All of them, or those with this `id`, or the prunable ones but for the latest `keep`.
        """

    @abstractmethod
    def count(self, queue: str | None = None) -> int:
        """Count the waiting jobs: those that neither run nor have failed."""

    def finish_and_claim(self, outcomes: Sequence[Outcome], demand: ClaimRequest) -> list[Record]:
        """A busy worker's whole turn. Override it to save a round trip."""
        self.finish(outcomes)
        return self.claim(demand)

    def prune_failures(self, retention: Retention) -> int:
        """Delete the oldest prunable failures until the rest are within limits. Return how many.

        This limits only their number. Override it to limit their bytes and age too.
        """
        return self.flush(keep=retention.jobs)

    def erase_deleted(self) -> None:  # noqa: B027
        """Remove any trace of deleted jobs from files. Called when a worker or `process()` ends."""

    def check(self) -> None:  # noqa: B027
        """Raise `ConfigurationError` if this storage could lose jobs as it is set up."""

    def close(self) -> None:  # noqa: B027
        """Drop any connections. A later call opens new ones."""


class Listable(ABC):
    """Finds waiting jobs. Needed by `pending`, `get`, `celery purge` and a durable `revoke`."""

    @abstractmethod
    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        """Iterate over the unfinished jobs in these states, by priority and then by key."""

    @abstractmethod
    def queues(self) -> list[str]:
        """The names of the queues that hold unfinished jobs, sorted. It may name empty ones too."""

    @abstractmethod
    def get(self, id: str) -> Record | None:
        """The last job that was pushed with this id, in any state."""

    @abstractmethod
    def fetch(self, keys: list[int]) -> Iterable[Record]:
        """The jobs with these keys, in any order."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None:
        """Mark the unfinished jobs with these ids as cancelled, and the waiting ones as ready.

        `count` and `pending` leave them out; the worker that claims one drops it.
        """

    @abstractmethod
    def purge(self, queue: str) -> int:
        """Delete a queue's waiting jobs, and return how many. Those with `ties` are cancelled."""


class Watcher(ABC):
    """A file descriptor that turns readable when there may be something new."""

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def drain(self) -> set[str]:
        """The queues and boards that have had news since the last call. Never blocks."""

    @abstractmethod
    def close(self) -> None: ...


class Watchable(ABC):
    """Wakes idle workers, which otherwise poll ten times a second."""

    @abstractmethod
    def watch(self) -> Watcher | None:
        """A new watcher, or None where this system cannot give one."""

    @abstractmethod
    def next_due(self, queues: Sequence[str]) -> float | None:
        """Seconds until the next job of these queues is due, or is woken in its line."""


class ValueStore(ABC):
    """Values and sets that expire. Needed by `result_backend = "jobs"` and by exchange bindings."""

    @abstractmethod
    def get_values(self, names: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def set_value(self, name: str, value: bytes, ttl: float | None) -> None: ...

    @abstractmethod
    def delete_value(self, name: str) -> None:
        """Delete a value or a set."""

    @abstractmethod
    def add_member(self, name: str, member: str, ttl: float | None) -> int:
        """Add to a set, restart its `ttl`, and return its size."""

    @abstractmethod
    def members(self, name: str) -> set[str]: ...


class Capped(ValueStore):
    """A storage with a memory limit, at which it refuses new jobs."""

    #: Whether the caller is sending what follows a job that has ended. That is stored even in a
    #: full storage, which only drains if such jobs can finish.
    is_follow_up: Callable[[], bool] = staticmethod(lambda: False)

    @abstractmethod
    def capacity(self) -> int:
        """The limit in bytes, or 0 while there is none."""

    @abstractmethod
    def evicts(self) -> bool:
        """Whether, at the limit, the server deletes values that have a time to live."""

    @abstractmethod
    def check_room(self) -> None:
        """Raise `QueueUnavailable` if a new job would be refused."""

    @abstractmethod
    def set_result(
        self, name: str, value: bytes, ttl: float | None, *, marker: str | None, pin: str | None
    ) -> bool:
        """Store a value that may be dropped for lack of room, and return whether it fitted.

        If it is dropped, now or later, its `marker` of up to 32 bytes takes its place for a while.
        One that has a `pin` goes last, for as long as the value of that name exists.
        """


class Noticeboard(ABC):
    """Short-lived messages that every reader sees. Needed by remote control and events."""

    MESSAGE_SECONDS = 60

    @abstractmethod
    def publish(self, board: str, notice: bytes) -> None: ...

    @abstractmethod
    def read_published(self, board: str, cursor: str | None) -> tuple[str, list[bytes]]:
        """The next cursor and some notices after this one. None gives the board's present end."""


class Coordinator(ValueStore):
    """Atomic changes to values and jobs together, lines, and paused queues. Needed by flow rules.

    A line is the ready and blocked jobs of one queue that have the same `line`, by priority and
    then by key. `claim` passes over blocked jobs and paused queues. Pushing blocked jobs wakes the
    first job of their line.
    """

    @abstractmethod
    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot: ...

    @abstractmethod
    def commit(self, change: Change) -> bool:
        """Apply all of it and return True, or none of it and return False."""

    @abstractmethod
    def peek_wait_queue(self, line: str, queue: str, limit: int) -> list[float]:
        """The `available_at` of a line's first jobs."""

    @abstractmethod
    def claim_wait_queue(self, line: str, queue: str, limit: int, lease: float) -> list[Record]:
        """Claim a line's first jobs, blocked or not, and wake the one that is then first."""

    @abstractmethod
    def set_paused(self, queue: str, paused: bool) -> None:
        """Durably. Watchers hear of it under the queue's name and under `CONTROL_TOPIC`."""

    @abstractmethod
    def paused(self) -> set[str]: ...


CONTROL_TOPIC = "celery-jobs.pause"


class Inspectable(Listable):
    """Totals and rewrites for operators. Needed by `status`, `rekey` and the dashboard."""

    @abstractmethod
    def queue_counts(self) -> list[QueueCount]:
        """Cancelled jobs that wait to be dropped are not counted."""

    @abstractmethod
    def failure_groups(self) -> list[FailureGroup]: ...

    @abstractmethod
    def delete(self, jobs: Sequence[Record]) -> int:
        """Delete those that are still the failure their record describes. Return how many."""

    @abstractmethod
    def rewrite(self, pairs: Sequence[tuple[Record, Record]]) -> int:
        """Give each job the second record's `message` and `errors`, if it has the first's and is
        not running. Return how many changed."""

    @abstractmethod
    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        """The name, value and seconds to live of each value whose name starts like this."""

    def warnings(self) -> list[str]:
        """What in the set-up could lose or expose jobs, each with its fix."""
        return []


class Transactional(ABC):
    """A storage that can share the caller's database transaction. Needed by `connection=`."""

    @abstractmethod
    def within(self, connection: object) -> Storage:
        """This storage, writing through the driver's `connection`."""


def interleave(queues: Iterable[Iterable[tuple[int, T]]], limit: int) -> list[T]:
    """Merge each queue's (priority, job) pairs: higher priority first, equals taking turns."""
    return list(take_turns(queues, limit))


def take_turns(queues: Iterable[Iterable[tuple[int, T]]], limit: int) -> Iterator[T]:
    """As `interleave`, reading no further into a queue than it has to."""

    def ranked(position: int, queue: Iterable[tuple[int, T]]) -> Iterator[tuple[int, int, int, T]]:
        return ((-priority, rank, position, job) for rank, (priority, job) in enumerate(queue))

    streams = [ranked(*pair) for pair in enumerate(queues)]
    return map(itemgetter(3), islice(heapq.merge(*streams), limit))


def new_token() -> str:
    return os.urandom(8).hex()


def check_version(found: int, known: int, where: str) -> None:
    if found > known:
        raise ConfigurationError(
            f"{where} has schema version {found}, and this release of celery-jobs knows up to "
            f"{known}; upgrade celery-jobs"
        )
