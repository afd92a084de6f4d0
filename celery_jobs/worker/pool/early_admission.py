"""Takes the places of a claim's jobs under their limits in one write, and not in one for each.

A child runs its sync jobs one after the other, so they share one place of a concurrency limit. A
throttle's places are taken for longer than its window, as the jobs start a little later. Once it is
known when they did, that is put right, and the places of those that did not are freed.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.flow import admission
from celery_jobs.flow.admission import Grant, Series
from celery_jobs.flow.rule import StartRequest
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Change, Claim, Record, Wake, require_full
from celery_jobs.storage.counters import Adjustment
from celery_jobs.worker.claims import Claims

#: A job that has not started within the length of so many claims asks for its places again.
START_CLAIMS = 4
#: A crash loses the places that were taken in advance. So of a window that is longer than this, a
#: claim takes at most that share.
LONG_SECONDS, LONG_SHARE = 10.0, 0.01
#: While less than this share of a window is taken, it does not matter that places last longer.
ROOMY_SHARE = 0.1


@dataclass(eq=False)
class _Advance:
    """A grant, and what has become of it. Times are by the monotonic clock."""

    grant: Grant
    #: The window allows for starts until then.
    covered_until: float
    start_by: float
    started: int = 0
    last_start: float = 0.0

    def adjustments(self) -> Iterator[Adjustment]:
        window, (places, ends, left) = self.grant.window, self.grant.taken
        assert window
        steps = math.floor(max(0.0, self.covered_until - self.last_start) / window.step)
        if self.started < places or (steps and left < window.places * (1 - ROOMY_SHARE)):
            yield Adjustment(window.name, ends, -places)
            yield Adjustment(window.name, ends - steps * window.step, self.started)


class EarlyAdmission:
    def __init__(self, runtime: Runtime, claims: Claims) -> None:
        self._runtime, self._claims = runtime, claims
        self._storage = require_full(claims.storage, "A flow rule")
        #: For the jobs of the last claim.
        self._advances: dict[Claim, _Advance] = {}
        #: Those under a throttle that have yet to be put right.
        self._unsettled: list[_Advance] = []
        self._lock = threading.Lock()
        claims.settle = self.settle

    def admit(self, attempts: Iterable[Attempt], *, is_alone: bool) -> list[Claim]:
        """For decoded attempts with rules. Return those that found no room, and are blocked.

        `is_alone` says that the claim has one job, which then starts at once.
        """
        self._advances, claims = {}, self._claims
        asking, series = self._gather(attempts)
        if not asking:
            return []
        asked, patience = time.monotonic(), START_CLAIMS * claims.seconds_each
        within = 0.0 if is_alone else patience
        try:
            with claims.health.contact():
                grants = admission.admit_early(self._storage, series, within)
        except QueueUnavailable:
            return []
        for grant in grants:
            advance = _Advance(grant, asked + within, asked + patience)
            for job in grant.admitted:
                asking[job.claim].record, self._advances[job.claim] = job, advance
            if grant.window and grant.admitted:
                with self._lock:
                    self._unsettled.append(advance)
            for claim in grant.blocked:
                claims.forget(claim)
        return [claim for grant in grants for claim in grant.blocked]

    def _gather(self, attempts: Iterable[Attempt]) -> tuple[dict[Claim, Attempt], list[Series]]:
        asking, series = {}, dict[tuple[object, ...], Series]()
        for attempt in attempts:
            job, throttle = attempt.record, attempt.task.throttle
            has_room = len(series) < self._storage.max_keys / 2  # A series may have two limits.
            if job and has_room and (keys := self._keys_of(attempt, job)):
                group = job.name, job.queue, job.wait_queue, *keys.values()
                members = series.setdefault(group, Series(attempt.rules, keys, [])).jobs
                is_long = throttle and throttle.per > LONG_SECONDS
                if not is_long or len(members) + 1 <= throttle.limit * LONG_SHARE:
                    members.append(job)
                    asking[attempt.claim] = attempt
        return asking, [one for one in series.values() if one.jobs]

    def _keys_of(self, attempt: Attempt, job: Record) -> dict[str, str] | None:
        """None unless the job can be admitted early."""
        rules, task = attempt.rules, attempt.task
        if not job.wait_queue or attempt.is_late or task.is_async:
            return None
        try:
            keys: dict[str, str] = rules.keys(
                task, attempt.call, self._runtime.flow_salt, attempt.scope
            )
        except Exception:  # The job meets the same error as it starts.
            return None
        return keys if admission.may_be_admitted_early(rules, StartRequest(job, keys)) else None

    def use_places(self, claim: Claim) -> bool:
        """For a job that is about to start. False if it has to ask for places itself."""
        if (advance := self._advances.pop(claim, None)) is None:
            return False
        with self._lock:
            if is_in_time := (now := time.monotonic()) <= advance.start_by:
                advance.started, advance.last_start = advance.started + 1, now
        return is_in_time

    def settle(self, is_closing: bool) -> None:
        """For any thread. A write that fails is not repeated, as it may have been applied."""
        with self._lock:
            now, due = time.monotonic(), []
            for one in self._unsettled:
                if is_closing or now > one.start_by or one.started == len(one.grant.admitted):
                    one.start_by = 0.0
                    due.append(one)
            self._unsettled = [one for one in self._unsettled if one.start_by]
        change = Change()
        for one in due:
            if (window := one.grant.window) and (adjustments := list(one.adjustments())):
                change.adjustments += adjustments
                # The job that waits for the next free place has been promised a later time.
                unused = len(one.grant.admitted) - one.started
                change.wakes.append(
                    Wake(window.wait_queue, one.grant.admitted[0].queue, unused or 1)
                )
        if change.adjustments:
            with self._claims.health.contact():
                self._storage.commit(change)
