"""One child, as the main process sees it.

A job that runs for more than a moment gets a Celery request in the main process too. Through it,
`inspect`, `revoke`, time limits and a cold shutdown work as they do under the prefork pool.
"""

import os
import select
import signal
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import billiard
from billiard.common import human_status
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.execution.decode import decode
from celery_jobs.execution.executor import stopped
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Outcome, Record, require_full
from celery_jobs.worker.claims import Claims, has_rules
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.outcome_buffer import Finished
from celery_jobs.worker.pool import child
from celery_jobs.worker.pool.slots import (
    CLAIMED,
    ENDED,
    FINISHED,
    KILLED,
    MEMBER,
    RUNNING,
    TAKEN,
    Entry,
    SlotTable,
)
from celery_jobs.worker.request import Request, raised

#: A job that has run this long gets a request here, and the jobs claimed behind it go back.
SLOW_SECONDS = 0.04
#: An outcome that the child has not stored after this long is stored by the main process.
STUCK_SECONDS = 0.25
#: A child that ignores the signal to terminate is killed after this long.
KILL_SECONDS = 2.0
#: Orders are kept short enough for the pipe, as a busy child does not read them.
REVOKED_PER_ORDER = 500


class SlowJob(NamedTuple):
    entry: Entry
    request: Request


class ChildProcess:
    def __init__(
        self, runtime: Runtime, consumer: Any, claims: Claims, completer: Completer, index: int
    ) -> None:
        self._runtime, self._consumer = runtime, consumer
        self._claims, self._completer = claims, completer
        self._storage = require_full(claims.storage, "celery_jobs:Pool")
        self._slots, self.index = SlotTable(), index
        self._pipe, theirs = billiard.Pipe()
        self.process = billiard.get_context("fork").Process(
            target=child.main,
            args=(runtime, consumer, self._slots, theirs),
            name=f"JobsPoolWorker-{index + 1}",
            daemon=True,
        )
        self.process.index = index
        self.process.start()
        theirs.close()
        self.is_stopping = False
        self.slow_jobs: dict[Claim, SlowJob] = {}
        #: The ids that have been revoked, and that the child has yet to be told of.
        self.revoked: list[str] = []
        self._told: child.Orders | None = None
        self._past_soft_limit: set[Claim] = set()
        #: The claims whose outcome this process has taken over.
        self._taken: set[Claim] = set()
        self._renewed = time.monotonic()
        self._kill_at: float | None = None

    def tell(self, orders: child.Orders) -> None:
        """Send the child whatever it does not know yet."""
        orders = orders._replace(stop=self.is_stopping)
        with suppress(OSError):
            if orders != self._told:
                self._told = orders
                self._pipe.send(orders)
            while self.revoked and _is_writable(self._pipe):
                self._pipe.send(orders._replace(revoked=self.revoked[:REVOKED_PER_ORDER]))
                del self.revoked[:REVOKED_PER_ORDER]

    def read_counts(self) -> Counter[str]:
        """By name, the jobs that the child has started since the last call."""
        counts: Counter[str] = Counter()
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                counts += self._pipe.recv()
        return counts

    def supervise(self, slow_after: float = SLOW_SECONDS) -> bool:
        """Return whether it is busy. Raises `QueueUnavailable`."""
        now = time.monotonic()
        if self._kill_at and now > self._kill_at:
            self.signal(signal.SIGKILL)
        running = self._slots.entries(RUNNING, KILLED)
        for claim in self.slow_jobs.keys() - {entry.claim for entry in running}:
            self._forget(claim)
        for job in list(self.slow_jobs.values()):
            self._enforce_limits(job, now)
        if self._claims.health.is_down:
            return bool(running)
        if slow := [entry for entry in running if time.monotonic() - entry.since >= slow_after]:
            self.give_back(claimed_before=now - SLOW_SECONDS)
            self._make_requests(entry for entry in slow if entry.status == RUNNING)
            # The child does these two as well, but cannot while a job's C code holds the GIL.
            self._store_outcomes(finished_before=now - STUCK_SECONDS)
        if now - self._renewed > self._claims.leases.seconds / 4:
            self._renew()
            self._renewed = now
        return bool(running)

    def _renew(self) -> None:
        if held := self._slots.entries(CLAIMED, MEMBER, RUNNING, ENDED, FINISHED):
            with self._claims.health.contact():
                self._storage.renew([entry.claim for entry in held], self._claims.leases.seconds)

    def give_back(self, claimed_before: float) -> None:
        waiting = [one for one in self._slots.entries(CLAIMED) if one.since <= claimed_before]
        self._release(self._slots.move(waiting, TAKEN) if waiting else ())

    def _release(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._claims.outcomes.add(Finished(Outcome(entry.claim, "release")))
        self._claims.try_flush()

    def _store_outcomes(self, finished_before: float) -> None:
        """If the child stores one of them too, the second write finds no claim and does nothing."""
        entries = [one for one in self._slots.entries(FINISHED) if one.since <= finished_before]
        if not entries:
            return
        records = self._fetch(entries)
        for outcome in self._slots.outcomes(entries, is_dead=not self.process.is_alive()):
            if record := records.get(outcome.claim):
                self._claims.outcomes.add(Finished(outcome, record, has_rules(record, outcome)))
        self._slots.move(entries, TAKEN)
        self._claims.try_flush()

    def _fetch(self, entries: list[Entry]) -> dict[Claim, Record]:
        with self._claims.health.contact():
            jobs = self._storage.fetch([entry.claim.key for entry in entries]) if entries else ()
            return {job.claim: job for job in jobs}

    def _attempts(self, entries: list[Entry]) -> dict[Claim, Attempt]:
        """The child's attempts over again, but for those that it cannot decode either."""
        attempts, records = {}, self._fetch(entries)
        for claim in records.keys() & {entry.claim for entry in entries}:
            # A start on record is this attempt's own, not an earlier one's.
            attempt = self._completer.attempt_at(records[claim]._replace(started=False))
            with suppress(Exception):
                decode(attempt, self._runtime.tasks)
                attempts[claim] = attempt
        return attempts

    def _make_requests(self, running: Iterable[Entry]) -> None:
        entries = [entry for entry in running if entry.claim not in self.slow_jobs]
        attempts, in_place = self._attempts(entries), InPlace(self._consumer.hostname)
        in_place.eventer = self._consumer.event_dispatcher
        for entry in entries:
            with suppress(Exception):  # The child is refusing it, or has finished it.
                request = in_place.request_for(attempts[entry.claim])
                request.worker_pid = self.process.pid
                request.time_start = time.time() - (time.monotonic() - entry.since)
                self.slow_jobs[entry.claim] = job = SlowJob(entry, request)
                request.before_ending = partial(self._take_over, job)
                state.task_reserved(request)
                state.active_requests.add(request)

    def _forget(self, claim: Claim) -> None:
        request = self.slow_jobs.pop(claim).request
        request.before_ending = None
        state.task_ready(request)
        self._past_soft_limit.discard(claim)

    def _take_over(self, job: SlowJob) -> bool:
        """This process is about to end the job. Return False if the child got there first."""
        if self.process.is_alive() and not self._slots.move([job.entry], KILLED):
            return False
        job.request.before_ending, attempt = None, job.request.attempt
        with suppress(Exception):
            members = [one for one in self._slots.entries(MEMBER) if one.leader == job.entry.slot]
            attempt.members = list(self._attempts(members).values())
        records = [one.record for one in (attempt, *attempt.members) if one.record]
        self._claims.hold(records)
        self._taken.update(record.claim for record in records)
        self._kill_at = time.monotonic() + KILL_SECONDS
        return True

    def _enforce_limits(self, job: SlowJob, now: float) -> None:
        entry, request = job
        if request.attempt.is_finished:
            return
        task, options, ran = request.task, self._consumer.pool.options, now - entry.since
        hard, soft = request.time_limits
        hard = hard or task.time_limit or options.get("timeout")
        soft = soft or task.soft_time_limit or options.get("soft_timeout")
        if hard and ran >= hard and self._take_over(job):
            self.signal(signal.SIGKILL)
            request.finish_crashed(raised(TimeLimitExceeded(hard)))
            request.finish_timed_out(False, hard)
        elif soft and ran >= soft and entry.claim not in self._past_soft_limit:
            self._past_soft_limit.add(entry.claim)
            request.finish_timed_out(True, soft)
            if not getattr(task, "is_async", False):  # The event loop cancels those.
                self._slots.mark_overdue(entry.slot)
                self.signal(signal.SIGUSR1)

    def terminate(self, number: int) -> None:
        """For `revoke(terminate=True)`. SIGUSR1 raises the soft time limit in the job."""
        for entry in self._slots.entries(KILLED):
            self._slots.mark_overdue(entry.slot)
            self.signal(number)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def recover(self, is_blameless: bool) -> None:
        """End each claim that the dead child held. After `QueueUnavailable`, call it again."""
        running = self._slots.entries(RUNNING)
        # If it was killed over one job, the others that it was running are not to blame.
        is_blameless = is_blameless or bool(self._slots.entries(KILLED))
        self._store_outcomes(finished_before=float("inf"))
        self._make_requests(running)
        for job in filter(None, (self.slow_jobs.get(entry.claim) for entry in running)):
            request = job.request
            if not (request.before_ending and request.before_ending()):
                continue
            if is_blameless:
                request.attempt.finish(stopped(request.attempt, Cause.INTERRUPTED).outcomes)
            else:
                status = human_status(self.process.exitcode)
                request.finish_crashed(
                    raised(WorkerLostError(f"Worker exited prematurely: {status}."))
                )
        left = self._slots.entries(CLAIMED, MEMBER, RUNNING, ENDED)
        self._release(entry for entry in left if entry.claim not in self._taken)
        for claim in list(self.slow_jobs):
            self._forget(claim)
        self._pipe.close()


def _is_writable(pipe: Any) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLOUT)
    return bool(poll.poll(0))
