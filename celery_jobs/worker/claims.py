"""The jobs that this process has claimed, from the claim until their outcomes are stored."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress

from celery_jobs.errors import Contention, QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.settings import Settings
from celery_jobs.storage import Claim, ClaimRequest, FullStorage, Outcome, Record, Storage
from celery_jobs.ticker import Ticker
from celery_jobs.timing import claim_seconds
from celery_jobs.worker.health import StorageHealth
from celery_jobs.worker.leases import LeaseKeeper
from celery_jobs.worker.outcome_buffer import Finished, OutcomeBuffer
from celery_jobs.worker.retention import FailureKeeper, HistoryKeeper
from celery_jobs.worker.stats import Stats

#: An outcome waits for the next claim for the length of so many claims, and then for the next tick.
BUSY_CLAIMS, TICK_SECONDS = 1.6, 0.05
#: The thread that stores late outcomes ends after this long without work.
IDLE_SECONDS = 1.0


class Claims:
    def __init__(self, storage: Storage, settings: Settings) -> None:
        self.storage = storage
        #: Claimed, with no outcome yet.
        self.open: dict[Claim, Record] = {}
        #: Those that a pool has been handed. They outlive a lost connection to the broker.
        self.pinned: set[Claim] = set()
        #: Those that are members of another job's bulk call, and take no room in the prefetch.
        self.members: set[Claim] = set()
        #: As of the last `read_marks`: the open claims that were cancelled, and the paused queues.
        self.cancelled: set[Claim] = set()
        self.paused: set[str] = set()
        #: How many claims have ended, not counting members.
        self.closed = 0
        #: By queue: the jobs that have ended since it was last empty.
        self.processed: Counter[str] = Counter()
        #: How long the jobs of one claim should take, given the quickest round trip so far.
        self.seconds_each = claim_seconds(math.inf)
        #: Called, from any thread, when there may be a reason to claim.
        self.on_change: Callable[[], None] = lambda: None
        #: Called, from any thread, with the outcomes of these claims once they are stored.
        self.on_stored: Callable[[Sequence[Finished]], None] = lambda finished: None

        #: Makes a write of the owner's: at each tick of the background thread, and with True last.
        self.settle: Callable[[bool], None] = lambda is_closing: None

        self.health = StorageHealth(storage)
        self.health.on_recovery = self._after_outage
        self.leases = LeaseKeeper(storage, self.health, settings.lease, self.open)
        self.leases.unstarted = self.unpinned
        self.outcomes = OutcomeBuffer(storage, self.health)
        self.outcomes.on_stored = self._note_stored
        self.failures = FailureKeeper(storage, self.health, settings.retention)
        self.history = HistoryKeeper(storage, self.health, settings)
        self.stats = Stats()
        self.worker_name = ""
        self._patience = settings.dispatch_timeout
        self._starts: deque[Claim] = deque()
        self._last_claim = self._last_needed = 0.0
        self._ticker = Ticker("jobs-outcomes", self._tick, self._is_ticker_needed)

    def take(self, queues: Sequence[str], limit: int, min_priority: int) -> list[Record]:
        """Store the waiting outcomes and claim more jobs, in one round trip."""
        self._sync_clock()
        request = ClaimRequest(queues, limit, self.leases.seconds, min_priority=min_priority)
        began, jobs = time.monotonic(), self.outcomes.write(request)
        self._last_claim = time.monotonic()
        self.seconds_each = min(self.seconds_each, claim_seconds(self._last_claim - began))
        self.hold(jobs)
        if self.paused:  # A queue that gives a job has been resumed.
            self.paused -= {job.queue for job in jobs}
        return jobs

    def _sync_clock(self) -> None:
        if isinstance(self.storage, FullStorage) and not self.storage.knows_the_time:
            with self.health.contact():
                self.storage.read_clock()

    def introduce(self, attempt: Attempt) -> Attempt:
        """Tell an attempt what it needs to know of its worker."""
        attempt.worker, attempt.clock_offset = self.worker_name, self.storage.clock_offset
        attempt.keeps_history = self.history.is_on
        return attempt

    def hold(self, jobs: Sequence[Record]) -> None:
        """Look after jobs that have just been claimed."""
        if jobs:
            self._add({job.claim: job for job in jobs})
            self.stats.claimed(jobs, self.storage.now())
            self.write_soon()

    def _add(self, claimed: dict[Claim, Record]) -> None:
        self.open.update(claimed)
        self.leases.add(claimed)

    def finish(self, record: Record, outcome: Outcome, may_have_locks: bool = False) -> None:
        """Store the outcome soon. Only the first outcome of a claim counts.

        `may_have_locks` says that the job may have taken some since `record` was read.
        """
        if not self._close(outcome.claim):
            return
        if outcome.reason not in ("skipped", "interrupted"):
            self.stats.ended(record.queue, record.name, outcome, record.available_at)
            self.processed[record.queue] += 1
        if outcome.prunable and not self.failures.admits(record, outcome.errors):
            outcome = outcome._replace(action="complete", prunable=False)
        self._buffer(Finished(outcome, record, may_have_locks or has_rules(record, outcome)))
        self.on_change()

    def _buffer(self, finished: Finished) -> None:
        self.outcomes.add(finished)

    def _drop(self, claims: list[Claim]) -> None:
        """They have ended in the storage."""
        self.leases.remove(claims)

    def give_back(self, record: Record) -> None:
        """For a job that has not started."""
        self.finish(record, Outcome(record.claim, "release"))

    def unpinned(self) -> set[Claim]:
        return set(self.open) - self.pinned

    def give_back_all(self, *, pinned_too: bool = False) -> None:
        for claim, record in sorted(self.open.copy().items()):
            if pinned_too or claim not in self.pinned:
                self.give_back(record)

    def forget(self, claim: Claim) -> None:
        """For a claim that has ended in the storage already."""
        self._close(claim)
        self._drop([claim])
        self.on_change()

    def _close(self, claim: Claim) -> bool:
        self.pinned.discard(claim)
        if claim in self.members:
            self.members.discard(claim)
        else:
            self.closed += 1
        return self.open.pop(claim, None) is not None

    def record_start_soon(self, claim: Claim) -> None:
        """Put a start on record in a moment, unless the job has ended by then."""
        self._starts.append(claim)

    def read_marks(self) -> None:
        """Find out which unstarted jobs have been cancelled since, and which queues paused."""
        if self.open and isinstance(storage := self.storage, FullStorage):
            with self.health.contact():
                self.paused = storage.paused()
                held = storage.snapshot((), list(self.leases.unstarted())).held
            self.cancelled = {claim for claim, state in held.items() if state.cancelled}

    def write_soon(self) -> None:
        """Have the background thread store whatever waits."""
        self._ticker.start(TICK_SECONDS)

    def try_flush(self) -> None:
        """Store whatever waits, now if the storage allows, and otherwise as soon as it does."""
        if not self.health.is_down:
            with suppress(QueueUnavailable):
                self.flush()
                return
        self.write_soon()

    def flush(self) -> None:
        self.outcomes.flush()
        if self._starts:
            self._record_starts()
        self.failures.flush()
        self.history.flush_if_due()

    def close(self) -> None:
        """Give back every claim, and store all that waits. Raises if the storage is down."""
        self.give_back_all(pinned_too=True)
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self.flush()
                break
            except Contention:
                if time.monotonic() > deadline:
                    raise
        self.settle(True)
        self.history.flush()
        with self.health.contact():
            self.stats.flush(self.storage)
            self.storage.erase_deleted()
        for part in (self.leases, self.health):
            part.close()
        self._ticker.stop()

    def _record_starts(self) -> None:
        starts = self._starts.copy()
        if running := [claim for claim in starts if claim in self.open]:
            with self.health.contact():
                self.storage.renew(running, self.leases.seconds, started=True)
        for claim in starts:
            with suppress(ValueError):  # Another thread may have done the same.
                self._starts.remove(claim)

    def _note_stored(self, finished: Sequence[Finished]) -> None:
        held, claims = self.leases.held, [one.outcome.claim for one in finished]
        own = list(compress(finished, map(held.__contains__, claims)))
        self._drop(claims)
        if any([one.outcome.prunable for one in finished]):  # noqa: C419
            with suppress(QueueUnavailable):
                self.failures.prune()
        self.on_stored(own)

    def _after_outage(self) -> None:
        self.write_soon()
        self.on_change()

    def _tick(self) -> float:
        self.leases.keep_renewing()
        if self.health.is_down:
            self.failures.trim()
            return TICK_SECONDS
        # While claims are being made this often, outcomes go with the next one.
        is_busy = time.monotonic() - self._last_claim < BUSY_CLAIMS * self.seconds_each
        with suppress(QueueUnavailable):
            self.settle(False)
            if self.stats.is_due():
                with self.health.contact():
                    self.stats.flush(self.storage)
            had_outcomes = len(self.outcomes)
            if self._starts or not is_busy:
                self.flush()
                if had_outcomes:
                    self.on_change()
            else:
                self.outcomes.write_apart()
                self.history.flush_if_due()
        return TICK_SECONDS

    def _is_ticker_needed(self) -> bool:
        is_waiting = self.outcomes or self.failures.waiting or self.history.waiting or self.stats
        if self.leases.held or is_waiting:
            self._last_needed = time.monotonic()
        return time.monotonic() - self._last_needed < IDLE_SECONDS


def has_rules(record: Record, outcome: Outcome) -> bool:
    """Whether flow rules have work to do as this outcome is stored."""
    return bool(
        record.locks
        or (record.wait_queue and outcome.reason != "completed")
        or (outcome.follow_ups and any(job.locks for job in outcome.follow_ups))
    )
