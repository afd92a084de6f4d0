"""The claims that this process holds: it renews their leases, and stores their outcomes.

A thread of its own does the renewing, because the solo pool and a shutdown both stop the event
loop. The same thread waits out a storage outage, so that the loop never has to.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import Claim, Demand, NewJob, Outcome, Record, Storage

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: The longest that an outcome waits for others to share its write.
TICK_SECONDS = 0.05
OUTAGE_TICK_SECONDS = 0.25
IDLE_SECONDS = 1.0


class Claims:
    def __init__(self, storage: Storage, lease: float, task_failures: int) -> None:
        self.storage, self.lease, self.task_failures = storage, lease, task_failures
        #: Claimed, with no outcome yet.
        self.open: set[Claim] = set()
        #: Those that are in a pool's hands, and must outlive a lost connection.
        self.pinned: set[Claim] = set()
        self.lost: set[Claim] = set()
        self.down = False
        #: Called, from any thread, when there may be a reason to claim.
        self.on_change: Callable[[], None] = lambda: None

        self._leased: set[Claim] = set()
        self._outcomes: deque[Outcome] = deque()
        self._starts: deque[Claim] = deque()
        self._failures: deque[NewJob] = deque(maxlen=task_failures)
        self._prune = False
        self._writing = threading.RLock()
        self._keeper_lock = threading.Lock()
        self._keeper: threading.Thread | None = None
        self._last_contact = self._renewed = time.monotonic()
        self._reap_from = 0.0

    def take(
        self, queues: Sequence[str], limit: int, min_priority: int, reap: bool
    ) -> list[Record]:
        """Store the waiting outcomes and claim more, in one round trip."""
        with self._writing, self.contact():
            reap = reap and time.monotonic() >= self._reap_from
            demand = Demand(queues, limit, self.lease, reap, min_priority)
            jobs = self._with_outcomes(lambda done: self.storage.finish_and_claim(done, demand))
            if jobs:
                if not self._leased:
                    self._renewed = time.monotonic()
                claims = [job.claim for job in jobs]
                self.open.update(claims)
                self._leased.update(claims)
        if jobs:
            self._start_keeper()
        return jobs

    def settle(self, outcome: Outcome, *, urgent: bool = False) -> None:
        """The first outcome of a claim counts. `urgent` stores it before returning, if possible."""
        try:
            self.open.remove(outcome.claim)
        except KeyError:
            return
        self.pinned.discard(outcome.claim)
        if outcome.prunable and not self.task_failures:
            outcome = Outcome(outcome.claim, "complete")
        self._outcomes.append(outcome)
        if urgent:
            self.try_flush()
        self.on_change()

    def note_start(self, claim: Claim) -> None:
        """Put a start on record soon, unless the job has ended by then."""
        self._starts.append(claim)

    def keep_failure(self, job: NewJob) -> None:
        """Store the failure of a plain task that came over the broker: now, or after the outage."""
        self._failures.append(job)
        self.try_flush()

    def release(self, *, pinned_too: bool = False) -> None:
        for claim in sorted(self.open - (set() if pinned_too else self.pinned)):
            self.settle(Outcome(claim, "release"))

    def try_flush(self) -> None:
        if not self.down:
            with suppress(QueueUnavailable):
                self.flush()

    def flush(self) -> None:
        if not (self._outcomes or self._starts or self._failures or self._prune):
            return
        with self._writing, self.contact():
            if self._outcomes:
                self._with_outcomes(self.storage.finish)
            with _taken(self._starts) as starts:
                if running := [claim for claim in starts if claim in self.open]:
                    self.storage.renew(running, self.lease, started=True)
            with _taken(self._failures) as failures:
                if failures:
                    self.storage.push(failures)
                    self._prune = True
            if self._prune:
                self.storage.flush(keep=self.task_failures)
                self._prune = False

    def _with_outcomes(self, write: Callable[[list[Outcome]], T]) -> T:
        with _taken(self._outcomes) as outcomes:
            result = write(outcomes)
        for outcome in outcomes:
            self._leased.discard(outcome.claim)
            self.lost.discard(outcome.claim)
            self._prune |= outcome.prunable
        return result

    @contextmanager
    def contact(self) -> Iterator[None]:
        """Wrap a use of the storage. Any error in it is an outage, raised as `QueueUnavailable`.

        After an outage, or a pause of this whole machine, other workers are as late with their
        renewals as this one. They get a full lease to catch up before their jobs are reaped.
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
        now = time.monotonic()
        if self.down or now - self._last_contact > self.lease / 2:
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
                if self._leased or self.down or self._prune:
                    needed = time.monotonic()
                elif time.monotonic() - needed > IDLE_SECONDS:
                    self._keeper = None
                    return

    def _tick(self) -> None:
        was_down = self.down
        if was_down or (self._leased and time.monotonic() - self._renewed > self.lease / 4):
            with self._writing, self.contact():
                asked = time.monotonic()
                if self._leased:
                    self._note_lost(self.storage.renew(list(self._leased), self.lease))
                else:
                    self.storage.check()
                self._renewed = asked
        changed = was_down or bool(self._outcomes)
        self.flush()
        if was_down:
            logger.warning("The storage is available again")
            self.down = False
        if changed:
            self.on_change()

    def _note_lost(self, claims: list[Claim]) -> None:
        if running := self.open.intersection(claims):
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
