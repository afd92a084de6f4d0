"""One child, as the main process sees it.

A job that runs for more than a moment gets a *shadow* here: a real Celery request, through which
`inspect`, `revoke`, time limits and a cold shutdown work as they do under the prefork pool.
"""

import logging
import os
import signal
import time
from contextlib import suppress
from typing import Any

import billiard
from billiard.common import human_status
from billiard.einfo import ExceptionInfo
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state

from celery_jobs.execution import decode
from celery_jobs.execution.outcome import DEFERRED
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, FullStorage, Outcome, Record
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import StoredDelivery
from celery_jobs.worker.inline import make_request
from celery_jobs.worker.pool import child
from celery_jobs.worker.pool.slots import (
    CLAIMED,
    COMPLETED,
    DOOMED,
    ENDED,
    RIDING,
    RUNNING,
    TAKEN,
    Entry,
    SlotTable,
)

logger = logging.getLogger(__name__)

#: A job that has run this long gets a shadow, and the jobs claimed behind it go back.
SLOW_SECONDS = 0.04
#: A child that ignores the signal to terminate is killed after this long.
KILL_SECONDS = 2.0


class ChildProcess:
    def __init__(
        self, runtime: Runtime, consumer: Any, claims: Claims, pool: Any, index: int
    ) -> None:
        self._runtime, self._consumer, self._claims, self._pool = runtime, consumer, claims, pool
        self.board, self.index = SlotTable(), index
        self.pipe, theirs = billiard.Pipe()
        limits = pool.options.get("maxtasksperchild"), pool.options.get("max_memory_per_child")
        self.process = billiard.get_context("fork").Process(
            target=child.main,
            args=(runtime, consumer, self.board, theirs, limits),
            name=f"JobsPoolWorker-{index + 1}",
            daemon=True,
        )
        self.process.index = index
        self.process.start()
        theirs.close()
        self.stopping = False
        self.shadows: dict[Claim, tuple[Entry, Any]] = {}
        self._warned: set[Claim] = set()
        #: The claims whose outcome this process has taken over.
        self._taken: set[Claim] = set()
        self._renewed = time.monotonic()
        self._kill_at: float | None = None

    def tell(self, **news: Any) -> None:
        with suppress(OSError):
            self.pipe.send({**news, "stop": self.stopping})

    def supervise(self, slow_after: float = SLOW_SECONDS) -> bool:
        """Return whether it is busy. Raises `QueueUnavailable`."""
        now, board = time.monotonic(), self.board
        self._read_counts()
        if self._kill_at and now > self._kill_at:
            self.signal(signal.SIGKILL)
        running = board.entries(RUNNING, DOOMED)
        slow = [entry for entry in running if time.monotonic() - entry.since >= slow_after]
        for claim in self.shadows.keys() - {entry.claim for entry in running}:
            self._drop_shadow(claim)
        for entry, request in list(self.shadows.values()):
            self._enforce_limits(entry, request, now)
        if self._claims.down:
            return bool(running)
        if slow:
            self.give_back(now - SLOW_SECONDS)
            self._shadow([e for e in slow if e.claim not in self.shadows and e.status == RUNNING])
        # The child renews too, but cannot while a job's C code holds the interpreter's lock.
        if now - self._renewed > self._claims.lease / 4:
            if held := board.entries(CLAIMED, RUNNING, RIDING, COMPLETED, ENDED):
                with self._claims.contact():
                    self._claims.storage.renew([entry.claim for entry in held], self._claims.lease)
            self._renewed = now
        return bool(running)

    def _read_counts(self) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                counts = self.pipe.recv()
                state.total_count.update(counts)
                state.all_total_count[0] += sum(counts.values())
                self._pool.note_work()

    def give_back(self, claimed_before: float) -> None:
        waiting = [entry for entry in self.board.entries(CLAIMED) if entry.since <= claimed_before]
        for entry in self.board.move(waiting, TAKEN) if waiting else ():
            self._claims.settle_other(Outcome(entry.claim, "release"))
        self._claims.try_flush()

    def _fetch(self, entries: list[Entry]) -> dict[Claim, Record]:
        storage = self._claims.storage
        assert isinstance(storage, FullStorage)
        with self._claims.contact():
            jobs = storage.fetch([entry.claim.key for entry in entries]) if entries else ()
            # A start on record is this attempt's own, not an earlier one's.
            return {job.claim: job._replace(started=False) for job in jobs}

    def _delivery(self, job: Record) -> tuple[Any, StoredDelivery] | None:
        message = StoredMessage(job._replace(cancelled=False), self._claims)
        delivery = StoredDelivery(message.job, message.claims, self._runtime)
        try:
            decode.admit(message, delivery, self._runtime.tasks)
        except Exception:  # The child is refusing it.
            return None
        return message, delivery

    def _shadow(self, entries: list[Entry]) -> None:
        jobs = self._fetch(entries)
        for entry in entries:
            if found := entry.claim in jobs and self._delivery(jobs[entry.claim]):
                consumer = self._consumer
                with suppress(Exception):
                    request = make_request(
                        *found, consumer.hostname, eventer=consumer.event_dispatcher
                    )
                    request.worker_pid = self.process.pid
                    request.time_start = time.time() - (time.monotonic() - entry.since)
                    request.before_ending = lambda entry=entry, request=request: self._take_over(
                        entry, request
                    )
                    self.shadows[entry.claim] = entry, request
                    state.task_reserved(request)
                    state.active_requests.add(request)

    def _drop_shadow(self, claim: Claim) -> None:
        request = self.shadows.pop(claim)[1]
        request.before_ending = None
        state.task_ready(request)
        self._warned.discard(claim)

    def _take_over(self, entry: Entry, request: Any) -> bool:
        """The shadow is about to end the job. Return False if the child got there first."""
        if self.process.is_alive() and not self.board.move([entry], DOOMED):
            return False
        request.before_ending = None
        delivery = request.delivery
        with suppress(Exception):
            riding = [one for one in self.board.entries(RIDING) if one.leader == entry.slot]
            found = map(self._delivery, self._fetch(riding).values())
            delivery.followers = [follower for _, follower in filter(None, found)]
        jobs = [one.job for one in (delivery, *delivery.followers)]
        self._claims.hold(jobs)
        self._taken.update(job.claim for job in jobs)
        self._kill_at = time.monotonic() + KILL_SECONDS
        return True

    def _enforce_limits(self, entry: Entry, request: Any, now: float) -> None:
        if request.delivery.ended:
            return
        task, options, ran = request.task, self._pool.options, now - entry.since
        hard = request.time_limits[0] or task.time_limit or options.get("timeout")
        soft = request.time_limits[1] or task.soft_time_limit or options.get("soft_timeout")
        if hard and ran >= hard and self._take_over(entry, request):
            self.signal(signal.SIGKILL)
            request._errored(_raised(TimeLimitExceeded(hard)))
            request._timed_out(False, hard)
        elif soft and ran >= soft and entry.claim not in self._warned:
            self._warned.add(entry.claim)
            request._timed_out(True, soft)
            if not getattr(task, "is_async", False):  # The event loop cancels those.
                self.board.mark_overdue(entry.slot)
                self.signal(signal.SIGUSR1)

    def terminate(self, number: int) -> None:
        """For `revoke(terminate=True)`. SIGUSR1 raises the soft time limit in the job."""
        for entry in self.board.entries(DOOMED):
            self.board.mark_overdue(entry.slot)
            self.signal(number)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def bury(self, blameless: bool) -> None:
        """Settle what the dead child held. After `QueueUnavailable`, call it again."""
        self._read_counts()
        board, claims = self.board, self._claims
        running = board.entries(RUNNING)
        # If it was killed over one job, the others that it was running are not to blame.
        blameless = blameless or bool(board.entries(DOOMED))
        self._shadow([entry for entry in running if entry.claim not in self.shadows])
        for entry in running:
            request = self.shadows.get(entry.claim, (None, None))[1]
            if request and request.before_ending and request.before_ending():
                if blameless:
                    request._end(DEFERRED)
                else:
                    cause = human_status(self.process.exitcode)
                    request._errored(
                        _raised(WorkerLostError(f"Worker exited prematurely: {cause}."))
                    )
        completed = board.entries(COMPLETED)
        for job in map(self._fetch(completed).get, [entry.claim for entry in completed]):
            if job and job.ties:  # Its batch has yet to count it.
                claims.hold([job])
                StoredMessage(job, claims).ack()
                self._taken.add(job.claim)
        for entry in board.entries(COMPLETED, CLAIMED, ENDED, RIDING, RUNNING):
            if entry.claim not in self._taken:
                claims.settle_other(
                    Outcome(entry.claim, "complete" if entry.status == COMPLETED else "release")
                )
        for claim in list(self.shadows):
            self._drop_shadow(claim)
        claims.try_flush()
        self.pipe.close()


def _raised(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()
