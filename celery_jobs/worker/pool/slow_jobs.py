"""Gives each of a child's slow jobs a Celery request in the main process.

Through it, `inspect`, `revoke`, time limits and a cold shutdown work as they do under prefork.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.worker import state
from msgspec import Struct

from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import decode
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Record, require_full
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.pool.slots import Entry
from celery_jobs.worker.request import Request


class SlowJob(Struct, eq=False):
    entry: Entry
    request: Request
    is_past_soft_limit: bool = False

    def limits(self, pool: Any) -> tuple[float | None, float | None]:
        """The soft time limit and the hard one."""
        (hard, soft), task = self.request.time_limits, self.request.task
        return (
            soft or task.soft_time_limit or pool.options.get("soft_timeout"),
            hard or task.time_limit or pool.options.get("timeout"),
        )


def fetch(claims: Claims, entries: list[Entry]) -> dict[Claim, Record]:
    storage = require_full(claims.storage, "celery_jobs:Pool")
    with claims.health.contact():
        return {job.claim: job for job in storage.fetch([entry.claim.key for entry in entries])}


class SlowJobs(dict[Claim, SlowJob]):
    def __init__(
        self,
        runtime: Runtime,
        consumer: Any,
        claims: Claims,
        completer: Completer,
        pid: int,
        take_over: Callable[[SlowJob], bool],
    ) -> None:
        """`take_over` is asked before a request ends its job."""
        self._runtime, self._consumer, self._pid = runtime, consumer, pid
        self._claims, self._completer, self._take_over = claims, completer, take_over
        #: Records that the pool has just fetched, in one round trip for all its children.
        self.fetched: dict[Claim, Record] = {}

    def follows(self, entry: Entry) -> bool:
        """Whether there is a request for this very run of the job."""
        return (job := self.get(entry.claim)) is not None and job.entry.since == entry.since

    def add(self, running: Iterable[Entry]) -> None:
        entries = [entry for entry in running if not self.follows(entry)]
        self.forget(entry.claim for entry in entries)
        attempts, in_place = self.attempts(entries), InPlace(self._consumer.hostname)
        in_place.eventer = self._consumer.event_dispatcher
        for entry in entries:
            with suppress(Exception):  # The child is refusing it, or has finished it.
                request = in_place.request_for(attempts[entry.claim])
                request.worker_pid, request.started = self._pid, entry.since
                request.time_start = time.time() - (time.monotonic() - entry.since)
                self[entry.claim] = job = SlowJob(entry, request)
                request.before_ending = partial(self._take_over, job)
                state.task_reserved(request)
                state.active_requests.add(request)

    def forget(self, claims: Iterable[Claim]) -> None:
        for claim in list(claims):
            if job := self.pop(claim, None):
                job.request.before_ending = None
                state.task_ready(job.request)

    def fetch(self, entries: list[Entry]) -> dict[Claim, Record]:
        fetched = self.fetched
        return (
            fetched
            if all(one.claim in fetched for one in entries)
            else fetch(self._claims, entries)
        )

    def attempts(self, entries: list[Entry]) -> dict[Claim, Attempt]:
        """The child's attempts over again, but for those that it cannot decode either."""
        attempts, records = {}, self.fetch(entries)
        for claim in records.keys() & {entry.claim for entry in entries}:
            # A start on record is this attempt's own, not an earlier one's.
            attempt = self._completer.attempt_at(records[claim]._replace(started=False))
            with suppress(Exception):
                decode(attempt, self._runtime.tasks)
                attempts[claim] = attempt
        return attempts
