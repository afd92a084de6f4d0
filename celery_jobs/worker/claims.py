"""The claims that this process holds: it renews their leases, and stores their outcomes.

A thread of its own does the renewing, because the solo pool and a shutdown both stop the event
loop. The same thread waits out a storage outage, so that the loop never has to.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from celery_jobs.errors import QueueUnavailable
from celery_jobs.flow import engine
from celery_jobs.settings import DEFAULTS, Settings
from celery_jobs.storage import (
    Change,
    Claim,
    ClaimRequest,
    NewJob,
    Outcome,
    Record,
    Retention,
    Storage,
    Wake,
    require_full,
)
from celery_jobs.worker.retention import Pruner
from celery_jobs.worker.stats import Stats

logger = logging.getLogger(__name__)

T = TypeVar("T")
C = TypeVar("C", bound="Claims")
#: An outcome waits for others to share its write for no longer than these two together.
TICK_SECONDS, BUSY_SECONDS = 0.05, 0.04
OUTAGE_TICK_SECONDS = 0.25
IDLE_SECONDS = 1.0
#: How long the first job of a line may sit in a prefetch before the next one is woken.
STEP_ASIDE_SECONDS = 0.2


class Claims:
    def __init__(
        self, storage: Storage, lease: float, task_failures: int, retention_bytes: int | None = None
    ) -> None:
        """Without `retention_bytes`, it prunes only after storing a failure of its own."""
        self.storage, self.lease, self.task_failures = storage, lease, task_failures
        self._sweeps = retention_bytes is not None
        if retention_bytes is None:
            retention_bytes = DEFAULTS["jobs_retention_bytes"]
        self._pruner = Pruner(storage, Retention(task_failures, retention_bytes))
        #: Claimed, with no outcome yet.
        self.open: dict[Claim, Record] = {}
        #: Those that are in a pool's hands, and must outlive a lost connection.
        self.pinned: set[Claim] = set()
        #: Those that ride along in a bulk call, and take no room in the prefetch.
        self.riding: set[Claim] = set()
        #: Those that others wait behind in a line, until they start: since when.
        self.fronts: dict[Claim, float] = {}
        self.lost: set[Claim] = set()
        self.paused: set[str] = set()
        self.stats = Stats()
        #: By queue: jobs that have ended since it was last empty.
        self.processed: Counter[str] = Counter()
        #: How many claims have ended, not counting those that rode along.
        self.closed = 0
        self.down = False
        #: Called, from any thread, when there may be a reason to claim.
        self.on_change: Callable[[], None] = lambda: None

        self._leased: set[Claim] = set()
        self._outcomes: deque[Outcome] = deque()
        self._tied: deque[engine.Finished] = deque()
        self._starts: deque[Claim] = deque()
        self._failures: deque[NewJob] = deque()
        self._writing = threading.RLock()
        self._keeper_lock = threading.Lock()
        self._keeper: threading.Thread | None = None
        self._last_contact = self._renewed = time.monotonic()
        self._reap_from = self._last_take = 0.0
        self._clock_gap = time.time() - time.monotonic()

    @classmethod
    def configured(cls: type[C], storage: Storage, settings: Settings) -> C:
        return cls(storage, settings.lease, settings.task_failures, settings.retention_bytes)

    def __len__(self) -> int:
        """How much of the prefetch is in use."""
        return len(self.open) - len(self.riding)

    def __bool__(self) -> bool:
        return True

    def take(
        self, queues: Sequence[str], limit: int, min_priority: int, reap: bool
    ) -> list[Record]:
        """Store the waiting outcomes and claim more, in one round trip."""
        with self._writing, self.contact():
            if self._tied:
                self._finish_tied()
            reap = reap and time.monotonic() >= self._reap_from
            demand = ClaimRequest(queues, limit, self.lease, reap, min_priority)
            jobs = self._with_outcomes(lambda done: self.storage.finish_and_claim(done, demand))
            self.hold(jobs)
        self._last_take = self._last_contact
        self.fronts.update({job.claim: self._last_contact for job in jobs if job.line})
        with suppress(QueueUnavailable):  # The caller must get its jobs all the same.
            self.prune()
        return jobs

    def prune(self) -> None:
        """Prune plain tasks' failures if one has been stored, or the last time was a while ago."""
        if self._sweeps:
            self._pruner.sweep_if_time()
        if self._pruner.is_due:
            with self._writing, self.contact():
                self._pruner.prune()

    def hold(self, jobs: Sequence[Record]) -> None:
        """Look after jobs that have just been claimed."""
        if jobs:
            if not self._leased:
                self._renewed = time.monotonic()
            claimed = {job.claim: job for job in jobs}
            self.open.update(claimed)
            self._leased.update(claimed)
            self.stats.claimed(jobs)
            self._start_keeper()

    def settle(self, outcome: Outcome, tied: engine.Finished | None = None) -> None:
        """The first outcome of a claim counts. `tied` is for a job under flow rules."""
        job = self.open.get(outcome.claim) if outcome.prunable else None
        if self._close(outcome.claim):
            if job and not self._pruner.admits(job, outcome.errors):
                outcome = Outcome(outcome.claim, "complete")
            if tied:
                self._tied.append(tied)
            else:
                self._outcomes.append(outcome)
            self.on_change()

    def settle_other(self, outcome: Outcome) -> None:
        """For a claim that a child of this process made."""
        self._outcomes.append(outcome)

    def forget(self, claim: Claim) -> None:
        """For a claim that has ended in the storage already."""
        self._close(claim)
        self._leased.discard(claim)
        self.on_change()

    def _close(self, claim: Claim) -> bool:
        self.pinned.discard(claim)
        self.closed += claim not in self.riding
        if self.riding or self.fronts:
            self.riding.discard(claim)
            self.fronts.pop(claim, None)
        return self.open.pop(claim, None) is not None

    def note_start(self, claim: Claim) -> None:
        """Put a start on record soon, unless the job has ended by then."""
        self._starts.append(claim)

    def keep_failure(self, job: NewJob) -> None:
        """Store the failure of a plain task that came over the broker: now, or after the outage."""
        self._failures.append(job)
        self.try_flush()

    def release(self, *, pinned_too: bool = False) -> None:
        for claim in sorted(self.open.copy().keys() - (set() if pinned_too else self.pinned)):
            self.settle(Outcome(claim, "release"))

    def try_flush(self) -> None:
        if not self.down:
            with suppress(QueueUnavailable):
                self.flush()

    def flush(self) -> None:
        waiting = self._outcomes or self._tied or self._starts or self._failures
        if not (waiting or self._pruner.is_due):
            return
        with self._writing, self.contact():
            if self._outcomes:
                self._with_outcomes(self.storage.finish)
            if self._tied:
                self._finish_tied()
            with _taken(self._starts) as starts:
                if running := [claim for claim in starts if claim in self.open]:
                    self.storage.renew(running, self.lease, started=True)
            with _taken(self._failures) as failures:
                if failures:
                    self._pruner.store(failures)
            if self._pruner.is_due:
                self._pruner.prune()

    def close(self) -> None:
        """Give back every claim, and store all that waits. Raises if the storage is down."""
        self.release(pinned_too=True)
        self.flush()
        with self._writing, self.contact():
            self.stats.flush(self.storage)
            self.storage.erase_deleted()

    def _with_outcomes(self, write: Callable[[list[Outcome]], T]) -> T:
        with _taken(self._outcomes) as outcomes:
            result = write(outcomes)
        self._stored(outcomes)
        return result

    def _finish_tied(self) -> None:
        with _taken(self._tied) as finished:
            engine.finish(require_full(self.storage, "A flow rule"), finished)
        self._stored([one.outcome for one in finished])

    def _stored(self, outcomes: list[Outcome]) -> None:
        claims = [outcome.claim for outcome in outcomes]
        self._leased.difference_update(claims)
        self.lost.difference_update(claims)
        self._pruner.is_due |= any([outcome.prunable for outcome in outcomes])  # noqa: C419

    @contextmanager
    def contact(self) -> Iterator[None]:
        """Wrap a use of the storage. Any error in it is an outage, raised as `QueueUnavailable`.

        After an outage, a pause of this whole machine or a jump of its clock, other workers are as
        late with their renewals as this one. They get a full lease before their jobs are reaped.
        """
        self._note_gap()
        try:
            yield
        except Exception as error:
            expected = isinstance(error, QueueUnavailable)
            if not self.down:
                logger.error("The storage is unavailable: %s", error, exc_info=not expected)
            self.down = True
            self._start_keeper()
            if expected:
                raise
            raise QueueUnavailable(str(error)) from error
        self._note_gap()
        self._last_contact = time.monotonic()

    def _note_gap(self) -> None:
        now, before = time.monotonic(), self._clock_gap
        self._clock_gap = time.time() - now  # It moves when the clock is set, and in a suspend.
        if self.down or now - self._last_contact + abs(self._clock_gap - before) > self.lease / 2:
            self._reap_from = now + self.lease

    def _start_keeper(self) -> None:
        with self._keeper_lock:
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="jobs-leases", daemon=True)
                self._keeper.start()

    def _keep(self) -> None:
        needed = time.monotonic()
        while True:
            time.sleep(OUTAGE_TICK_SECONDS if self.down else TICK_SECONDS)
            with suppress(QueueUnavailable):
                self._tick()
            with self._keeper_lock:
                if self._leased or self.down or self._pruner.is_due or self.stats:
                    needed = time.monotonic()
                elif time.monotonic() - needed > IDLE_SECONDS:
                    self._keeper = None
                    return

    def _tick(self) -> None:
        was_down = self.down
        if was_down:
            with self._writing:
                self._pruner.trim(self._failures)
        if was_down or (self._leased and time.monotonic() - self._renewed > self.lease / 4):
            with self._writing, self.contact():
                asked = time.monotonic()
                if self._leased:
                    self._note_lost(self.storage.renew(list(self._leased), self.lease))
                else:
                    self.storage.check()
                self._renewed = asked
        changed = was_down or bool(self._outcomes or self._tied)
        # Outcomes go with the next claim, if claims are being made that often.
        busy = time.monotonic() - self._last_take < BUSY_SECONDS
        if was_down or self._starts or not busy:
            self.flush()
        if self._leased:
            self.prune()
        if self.fronts:
            self._step_aside()
        if self.stats.is_due():
            with self._writing, self.contact():
                self.stats.flush(self.storage)
        if was_down:
            logger.warning("The storage is available again")
            self.down = False
        if changed:
            self.on_change()

    def _step_aside(self) -> None:
        """A line must not wait for this worker's slow jobs while other workers are free."""
        cutoff = time.monotonic() - STEP_ASIDE_SECONDS
        stuck = [claim for claim, since in self.fronts.copy().items() if since < cutoff]
        if jobs := list(filter(None, map(self.open.get, stuck))):
            wakes = [Wake(job.line or "", job.queue) for job in jobs]
            with self.contact():
                require_full(self.storage, "A flow rule").commit(Change(wakes=wakes))
        for claim in stuck:
            self.fronts.pop(claim, None)

    def _note_lost(self, claims: list[Claim]) -> None:
        if running := [claim for claim in claims if claim in self.open]:
            logger.warning(
                "%d lease(s) ran out, and other workers may run those jobs", len(running)
            )
        self.lost.update(running)
        self._leased.difference_update(claims)

    def is_doubtful(self, claim: Claim) -> bool:
        """Whether the job may be another worker's by now."""
        return claim in self.lost or time.monotonic() - self._renewed > self.lease


@contextmanager
def _taken(waiting: deque[T]) -> Iterator[list[T]]:
    """Empty a queue that other threads add to, and put it all back if the block raises."""
    items = [waiting.popleft() for _ in range(len(waiting))]
    try:
        yield items
    except BaseException:
        waiting.extendleft(reversed(items))
        raise
