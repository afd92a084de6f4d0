"""Gets the jobs of a claim ready together, one step at a time.

A step that is repeated finds its code in the processor's caches. Taken in turn with a job's other
steps, it would take about twice as long.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import decode
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Record
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.pool.early_admission import EarlyAdmission
from celery_jobs.worker.pool.slots import SlotTable

#: Larger messages are decoded in their turn, so that only one of them is in memory twice.
MAX_BYTES = 16_000


class ReadAhead:
    def __init__(
        self,
        runtime: Runtime,
        claims: Claims,
        completer: Completer,
        slots: SlotTable,
        in_place: InPlace,
        exit: Callable[[int], object],
    ) -> None:
        self._tasks, self._completer, self._slots = runtime.tasks, completer, slots
        self._in_place, self._exit = in_place, exit
        self._admission = EarlyAdmission(runtime, claims)
        self._attempts: dict[Claim, Attempt] = {}

    def attempt_at(self, record: Record, claim: Claim) -> Attempt:
        if (attempt := self._attempts.pop(claim, None)) is None:
            return self._completer.attempt_at(record)
        if attempt.rules:
            attempt.is_admitted = self._admission.use_places(claim)
        return attempt

    def prepare(self, jobs: Sequence[Record]) -> None:
        """For a new claim. A job that fails a step here meets the same error in its turn."""
        self._attempts = attempts = {}
        small = [self._completer.attempt_at(job) for job in jobs if self._is_worth_it(job)]
        for attempt in self._each(small):
            with suppress(Exception):
                decode(attempt, self._tasks)
                attempts[attempt.claim] = attempt
        if limited := [attempt for attempt in attempts.values() if attempt.rules]:
            for claim in self._admission.admit(self._each(limited), is_alone=len(jobs) == 1):
                del attempts[claim]
        for attempt in self._each(list(filter(self._in_place.is_announced, attempts.values()))):
            with suppress(Exception):
                self._in_place.receive(attempt)

    def _is_worth_it(self, job: Record) -> bool:
        """A bulk Job's members are read by the call that takes them."""
        is_bulk = job.wait_queue and getattr(self._tasks.get(job.name), "bulk", False)
        return len(job.message) <= MAX_BYTES and not (job.lost or is_bulk)

    def _each(self, attempts: list[Attempt]) -> Iterator[Attempt]:
        """Each job counts as running during its step, which may crash or hang in a user's code."""
        slots = self._slots
        for attempt in attempts:
            if slots.start(slot := slots.slots[attempt.claim]):
                yield attempt
                if not slots.queue(slot):
                    self._exit(1)
