"""The core storage interface, which is all that a storage of your own has to implement.

Every method may be called from any thread, and from a forked child. It raises one of three kinds
of error:

- `QueueUnavailable`: the server cannot be reached, or is full. The caller waits and tries again.
  The write may have been applied.
- `Contention`: other writers held a lock for too long. Nothing was written, and the caller tries
  again at once.
- `StorageRefused`: this request is too large or malformed, and can never succeed. Nothing was
  written. Workers take any other exception for a refusal too.
"""

import heapq
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.records import (
    Claim,
    ClaimRequest,
    NewJob,
    Outcome,
    Record,
    Retention,
)

#: The part of a storage's capacity that history may take, and plain tasks' failures likewise.
CAPACITY_SHARE = 0.05
_EMPTY_QUEUE = "celery-jobs.empty"


class Storage(ABC):
    #: How far its clock is ahead of this machine's, as far as that is known.
    clock_offset = 0.0

    def now(self) -> float:
        """The time by the storage's clock, without asking it."""
        return time.time() + self.clock_offset

    @abstractmethod
    def push(self, jobs: Sequence[NewJob]) -> None:
        """Store the jobs durably, in order."""

    @abstractmethod
    def claim(self, request: ClaimRequest) -> list[Record]:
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

    def finish_and_claim(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Record]:
        """What a busy worker calls. Override it to save a round trip."""
        self.finish(outcomes)
        return self.claim(request)

    def reap(self) -> None:
        """Take back the running jobs whose lease has ended, as `claim` does with `reap`."""
        self.claim(ClaimRequest([_EMPTY_QUEUE], 1, 1, reap=True))

    def maintain(self) -> None:  # noqa: B027
        """A short step of the storage's own upkeep. Each worker calls it about once a second."""

    def watch(self) -> Watcher | None:
        """A new watcher, which wakes idle workers. With None they poll ten times a second."""
        return None

    def next_due(self, queues: Sequence[str]) -> float | None:
        """Seconds until the next job of these queues falls due, or None if that is not known."""
        return None

    def capacity(self) -> int:
        """The size in bytes at which the storage refuses new jobs, or 0 if there is none."""
        return 0

    def within_capacity(self, size: int) -> int:
        """That many bytes, or fewer: what the library keeps for its own sake must not fill it."""
        return min(size, int(capacity * CAPACITY_SHARE)) if (capacity := self.capacity()) else size

    def warnings(self) -> list[str]:
        """What in the set-up could lose or expose jobs, each with its fix."""
        return []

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


class Watcher(ABC):
    """A file descriptor that turns readable when the storage has sent a notification."""

    #: Whether it is a connection to a server, which could go silent unnoticed.
    is_remote = False

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def drain(self) -> set[str]:
        """The queues and topics that have had a notification since the last call. Never blocks."""

    @abstractmethod
    def close(self) -> None: ...


def interleave[T](queues: Iterable[Iterable[tuple[int, T]]], limit: int) -> list[T]:
    """Merge each queue's (priority, job) pairs: higher priority first, equals alternating."""
    return list(interleave_lazily(queues, limit))


def interleave_lazily[T](queues: Iterable[Iterable[tuple[int, T]]], limit: int) -> Iterator[T]:
    """As `interleave`, reading no further into a queue than it has to."""

    def ranked(position: int, queue: Iterable[tuple[int, T]]) -> Iterator[tuple[int, int, int, T]]:
        return ((-priority, rank, position, job) for rank, (priority, job) in enumerate(queue))

    streams = [ranked(*pair) for pair in enumerate(queues)]
    return (job for _, _, _, job in islice(heapq.merge(*streams), limit))


def new_token() -> str:
    return os.urandom(8).hex()


def check_version(found: int, known: int, where: str) -> None:
    if found > known:
        raise ConfigurationError(
            f"{where} has schema version {found}, and this release of celery-jobs knows up to "
            f"{known}; upgrade celery-jobs"
        )
