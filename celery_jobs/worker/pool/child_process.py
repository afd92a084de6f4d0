"""One child, as the main process sees it."""

import logging
import math
import os
import select
import signal
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import billiard
from billiard.common import TERM_SIGNAL, human_status
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from celery_jobs.execution.attempt import Cause
from celery_jobs.execution.executor import stopped
from celery_jobs.fleet import StartedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Outcome, require_full
from celery_jobs.worker.claims import Claims, has_rules
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.outcome_buffer import Finished
from celery_jobs.worker.pool import blame, child, child_main
from celery_jobs.worker.pool.relay import Relay
from celery_jobs.worker.pool.slots import (
    AWAITING,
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
from celery_jobs.worker.pool.slow_jobs import SlowJob, SlowJobs
from celery_jobs.worker.request import raised

logger = logging.getLogger(__name__)

#: A job that has run this long gets a request here, and the jobs claimed behind it go back.
SLOW_SECONDS = 0.04
#: There may be thousands of async jobs. They are looked at no more often than this, nor for more
#: than this share of the time.
ASYNC_SECONDS, ASYNC_SHARE = 0.25, 0.05
#: An outcome that the child has not stored after this long is stored by the main process.
STUCK_SECONDS = 0.25
#: A child that ignores TERM is killed this much later: at a hard time limit, and otherwise.
HARD_KILL_SECONDS, KILL_SECONDS = 0.1, 2.0
#: Orders are kept short enough for the pipe, as a busy child does not read them.
REVOKED_PER_ORDER = 500


class ChildProcess:
    def __init__(
        self,
        runtime: Runtime,
        consumer: Any,
        claims: Claims,
        completer: Completer,
        index: int,
        patience: float,
    ) -> None:
        """`patience` is how long the child may take to start."""
        self._pool, self._claims = consumer.pool, claims
        self._slots, self.index = SlotTable(), index
        self._pipe, theirs = billiard.Pipe()
        self.relay = Relay()
        self.process = billiard.get_context("fork").Process(
            target=child_main.main,
            args=(runtime, consumer, self._slots, theirs, self.relay),
            name=f"JobsPoolWorker-{index + 1}",
            daemon=True,
        )
        self.process.index = index
        self.process.start()
        theirs.close()
        self.is_stopping = False
        self.slow_jobs = SlowJobs(
            runtime, consumer, claims, completer, self.process.pid, self._take_over
        )
        #: The ids that have been revoked, and that the child has yet to be told of.
        self.revoked: list[str] = []
        self._told: child.Orders | None = None
        #: The claims whose outcome this process has taken over.
        self._taken: set[Claim] = set()
        #: The claims among `slow_jobs`, by the status that they started with.
        self._followed: dict[int, set[Claim]] = {RUNNING: set(), AWAITING: set()}
        self._up_by = time.monotonic() + patience
        self._kill_at, self._next_async_look = math.inf, 0.0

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

    def started_claims(self) -> list[Claim]:
        """Those whose leases are to be renewed. Any thread may call it."""
        with suppress(ChildProcessError):
            if not os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                started = self._slots.entries(MEMBER, RUNNING, AWAITING, ENDED, FINISHED)
                return [entry.claim for entry in started]
        return []

    def started_jobs(self) -> list[StartedJob]:
        """Those whose code is running. Any thread may call it."""
        running = {entry.slot: entry for entry in self._slots.entries(RUNNING, AWAITING)}
        return [StartedJob(*entry.claim, entry.since) for entry in running.values()] + [
            StartedJob(*member.claim, running[member.leader].since, True)
            for member in self._slots.entries(MEMBER)
            if member.leader in running
        ]

    # While it lives

    def new_slow_jobs(self) -> list[Entry]:
        """The sync jobs whose records the next `supervise` will need."""
        began_by = time.monotonic() - SLOW_SECONDS
        running = self._slots.entries(RUNNING)
        return [one for one in running if one.since <= began_by and not self.slow_jobs.follows(one)]

    def supervise(self, *, at_once: bool = False, as_of: float | None = None) -> bool:
        """Return whether it is busy. Raises `QueueUnavailable`.

        With `at_once`, every job that has started gets a request. Otherwise a sync job gets one if
        it was slow `as_of` that time, when the records of such jobs were fetched.
        """
        now, slots = time.monotonic(), self._slots
        if now > self._up_by and not slots.is_up:
            logger.error(
                "Process %r has not started within worker_proc_alive_timeout", self.process.name
            )
            self._kill_at, self._up_by = 0.0, math.inf
        if now > self._kill_at:
            self.signal(signal.SIGKILL)
        is_held_up = self._follow(RUNNING, 0.0 if at_once else SLOW_SECONDS + now - (as_of or now))
        if at_once or now >= self._next_async_look:
            self._follow(AWAITING, 0.0 if at_once else ASYNC_SECONDS)
            self._next_async_look = now + max(ASYNC_SECONDS, (time.monotonic() - now) / ASYNC_SHARE)
            self.give_back(claimed_before=now - self._claims.leases.seconds / 4)
        if is_held_up or slots.loop.blocker(child.BLOCKED_SECONDS):
            self.give_back(claimed_before=now - SLOW_SECONDS)
            # The child does this as well, but cannot while a job's C code holds the GIL.
            self._store_outcomes(finished_before=now - STUCK_SECONDS)
        return slots.has(RUNNING) or slots.has(AWAITING) or slots.has(KILLED)

    def _follow(self, status: int, slow_after: float) -> bool:
        """Keep the requests of the jobs with this status up to date. Return whether any is slow."""
        running, jobs = self._slots.entries(status, KILLED), self.slow_jobs
        known = self._followed[status]
        # A job runs once for each step of being read ahead, and then anew.
        same = {one.claim for one in running if jobs.follows(one)}
        jobs.forget(known - same)
        known &= same
        for claim in list(known):
            if job := jobs.get(claim):
                self._enforce_limits(job)
        began_by = time.monotonic() - slow_after
        slow = [entry for entry in running if entry.status == status and entry.since <= began_by]
        if slow and not self._claims.health.is_down:
            jobs.add(slow)
            known |= {entry.claim for entry in slow if entry.claim in jobs}
        return bool(slow)

    def give_back(self, claimed_before: float) -> None:
        waiting = [one for one in self._slots.entries(CLAIMED) if one.since <= claimed_before]
        if waiting:
            self._release(self._slots.move(waiting, TAKEN))

    def _release(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._claims.outcomes.add(Finished(Outcome(entry.claim, "release")))
        self._claims.try_flush()

    def _store_outcomes(self, finished_before: float) -> None:
        """If the child stores one of them too, the second write finds no claim and does nothing."""
        entries = [one for one in self._slots.entries(FINISHED) if one.since <= finished_before]
        if not entries or self._claims.health.is_down:
            return
        records = self.slow_jobs.fetch(entries)
        for outcome in self._slots.outcomes(entries, is_dead=not self.process.is_alive()):
            if record := records.get(outcome.claim):
                self._claims.outcomes.add(Finished(outcome, record, has_rules(record, outcome)))
        self._slots.move(entries, TAKEN)
        self._claims.try_flush()

    def _enforce_limits(self, job: SlowJob) -> None:
        entry, request, (soft, hard) = job.entry, job.request, job.limits(self._pool)
        ran = time.monotonic() - entry.since
        if request.attempt.is_finished or ran < (soft or hard or math.inf):
            return
        if entry.status == AWAITING:
            if hard and ran > hard and self._slots.loop.blocker(self._claims.leases.seconds):
                self._kill_at = 0.0  # The blocker's crash lets the others start again elsewhere.
            ran = self._slots.loop.seconds_run(entry.claim.key, entry.since)
        if hard and ran >= hard and self._take_over(job):
            self.terminate(TERM_SIGNAL, HARD_KILL_SECONDS)
            request.finish_crashed(raised(TimeLimitExceeded(hard)))
            request.finish_timed_out(False, hard)
        elif soft and ran >= soft and not job.is_past_soft_limit:
            job.is_past_soft_limit = True
            request.finish_timed_out(True, soft)
            self._slots.mark_overdue(entry.slot)
            self.signal(signal.SIGUSR1)

    # Ending it

    def _take_over(self, job: SlowJob) -> bool:
        """This process is about to end the job. Return False if the child got there first."""
        if self.process.is_alive() and not self._slots.move([job.entry], KILLED):
            return False
        job.request.before_ending, attempt = None, job.request.attempt
        if attempt.is_bulk:
            with suppress(Exception):
                members = [
                    one for one in self._slots.entries(MEMBER) if one.leader == job.entry.slot
                ]
                attempt.members = list(self.slow_jobs.attempts(members).values())
        records = [one.record for one in (attempt, *attempt.members) if one.record]
        self._claims.hold(records)
        self._taken.update(record.claim for record in records)
        self._kill_at = min(self._kill_at, time.monotonic() + KILL_SECONDS)
        return True

    @property
    def was_terminated(self) -> bool:
        """Whether the main process has stopped it: over one job, or for a cold shutdown."""
        return self._slots.is_ordered_to_exit or self._slots.has(KILLED)

    def terminate(self, number: int, patience: float = KILL_SECONDS) -> None:
        """SIGUSR1 raises the soft time limit in the jobs that have been taken over."""
        if number == signal.SIGUSR1:
            for entry in self._slots.entries(KILLED):
                self._slots.mark_overdue(entry.slot)
        elif self._slots.is_ordered_to_exit:  # A second signal would cut its clean-up short.
            return
        else:
            self._slots.order_exit()
        self._kill_at = min(self._kill_at, time.monotonic() + patience)
        self.signal(number)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def recover(self) -> None:
        """End each claim that the dead child held. After `QueueUnavailable`, call it again."""
        running = [
            one for one in self._slots.entries(RUNNING, AWAITING) if one.claim not in self._taken
        ]
        self._store_outcomes(finished_before=math.inf)
        self.slow_jobs.add(running)
        culprit = self._blame(running)
        for job in filter(None, (self.slow_jobs.get(entry.claim) for entry in running)):
            request = job.request
            if not (request.before_ending and request.before_ending()):
                continue
            if job.entry.claim == culprit:
                status = human_status(self.process.exitcode)
                request.finish_crashed(
                    raised(WorkerLostError(f"Worker exited prematurely: {status}."))
                )
            else:
                request.attempt.finish(stopped(request.attempt, Cause.INTERRUPTED).outcomes)
        left = self._slots.entries(CLAIMED, MEMBER, RUNNING, AWAITING, ENDED)
        self._release(entry for entry in left if entry.claim not in self._taken)
        self.slow_jobs.forget(self.slow_jobs)
        self._pipe.close()
        self.relay.close()

    def _blame(self, running: list[Entry]) -> Claim | None:
        """Put the suspicion on record, and return the job that spends an attempt."""
        if self.was_terminated:
            return None
        culprit, suspicion = blame.assign(running, self._slots.loop.executing())
        attempts = [job.request.attempt for job in self.slow_jobs.values()]
        lost = {
            attempt.claim: attempt.record.lost + suspicion[attempt.claim]
            for attempt in attempts
            if attempt.record and attempt.claim in suspicion and not attempt.runs_once
        }
        if lost:
            with self._claims.health.contact():
                require_full(self._claims.storage, "celery_jobs:Pool").set_lost(lost)
        return culprit


def _is_writable(pipe: Any) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLOUT)
    return bool(poll.poll(0))
