"""Takes the places of a claim's jobs under their limits in one write, and not in one for each.

A child runs its sync jobs one after the other, so they share one place of a concurrency limit. A
throttle counts each of them for a little longer, as it may start that much later.
"""

import time
from collections.abc import Iterable

from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.flow import admission
from celery_jobs.flow.admission import Series
from celery_jobs.flow.rule import StartRequest
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.throttle import Throttle
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Record, require_full
from celery_jobs.worker.claims import Claims

#: A job that has not started within the length of so many claims asks for its places again.
START_CLAIMS = 4
#: A claim takes at most this share of a throttle's places, as it may not get to use them.
THROTTLE_SHARE = 0.01
#: Once a throttle is nearly full, or that share has gone unused in one window, each job asks for
#: its own place for this long, or for the window if that is longer.
PAUSE_SECONDS = 10.0


class EarlyAdmission:
    def __init__(self, runtime: Runtime, claims: Claims) -> None:
        self._runtime, self._claims = runtime, claims
        #: By the name of a throttled Job: when the pause ends.
        self._paused_until: dict[str, float] = {}
        #: Likewise: the places that have gone unused, and when that count begins anew.
        self._unused: dict[str, tuple[int, float]] = {}

    def admit(self, attempts: Iterable[Attempt]) -> list[Claim]:
        """For decoded attempts with rules. Return those that found no room, and are blocked."""
        claims, storage = self._claims, require_full(self._claims.storage, "A flow rule")
        asking, series = {}, dict[tuple[object, ...], Series]()
        for attempt in attempts:
            job, rules = attempt.record, attempt.rules
            if job and len(series) < storage.max_keys / 2 and (keys := self._keys_of(attempt, job)):
                group = job.name, job.queue, job.wait_queue, *keys.values()
                members = series.setdefault(group, Series(rules, keys, [])).jobs
                if all(len(members) + 1 <= one.limit * THROTTLE_SHARE for one in _throttles(rules)):
                    members.append(job)
                    asking[attempt.claim] = attempt
        if not asking:
            return []
        start_by = time.monotonic() + (within := START_CLAIMS * claims.seconds_each)
        wanted = [one for one in series.values() if one.jobs]
        try:
            with claims.health.contact():
                admitted, blocked, crowded = admission.admit_early(storage, wanted, within)
        except QueueUnavailable:
            return []
        for job in admitted:
            asking[job.claim].record, asking[job.claim].admitted_until = job, start_by
        for name in crowded:
            self._pause(name)
        for claim in blocked:
            claims.forget(claim)
        return blocked

    def _keys_of(self, attempt: Attempt, job: Record) -> dict[str, str] | None:
        """None unless the job can be admitted early."""
        runtime, rules = self._runtime, attempt.rules
        is_paused = time.monotonic() < self._paused_until.get(job.name, 0.0)
        if not job.wait_queue or attempt.is_late or attempt.task.is_async or is_paused:
            return None
        try:
            keys: dict[str, str] = rules.keys(
                attempt.task, attempt.call, runtime.flow_salt, attempt.scope
            )
        except Exception:  # The job meets the same error as it starts.
            return None
        return keys if admission.may_be_admitted_early(rules, StartRequest(job, keys)) else None

    def note_start(self, attempt: Attempt) -> None:
        if attempt.admitted_until < time.monotonic():
            self._count_unused(attempt)

    def note_unused(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if attempt.admitted_until:
                self._count_unused(attempt)

    def _count_unused(self, attempt: Attempt) -> None:
        for throttle in _throttles(attempt.rules):
            count, until = self._unused.get(attempt.name, (0, 0.0))
            if time.monotonic() > until:
                count, until = 0, time.monotonic() + throttle.per
            self._unused[attempt.name] = count + 1, until
            if count + 1 >= throttle.limit * THROTTLE_SHARE:
                self._pause(attempt.name)

    def _pause(self, name: str) -> None:
        for throttle in _throttles(self._runtime.tasks[name].flow_rules):
            self._paused_until[name] = time.monotonic() + max(PAUSE_SECONDS, throttle.per)


def _throttles(rules: Rules) -> list[Throttle]:
    return [rule for rule in rules.rules if isinstance(rule, Throttle)]
