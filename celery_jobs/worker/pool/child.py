"""A child of the pool: it claims jobs for itself, and runs them through the usual steps."""

import gc
import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE
from celery.concurrency.prefork import process_destructor, process_initializer
from celery.exceptions import SoftTimeLimitExceeded, WorkerLostError
from celery.worker import state

from celery_jobs import attempt_errors
from celery_jobs.definition.retries import is_job
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import refuse
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Record
from celery_jobs.worker import announce
from celery_jobs.worker.batch_size import BatchSize
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Budget, Fetcher
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.outcome_buffer import Finished
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool.slots import SLOTS, SlotTable
from celery_jobs.worker.quarantine import Quarantine

REPORT_SECONDS = 0.2


class Orders(NamedTuple):
    """What the main process tells a child."""

    queues: list[str]
    #: Whether to send task events.
    events: bool
    revoked_stamps: dict[str, Any]
    #: The ids that have been revoked since the last orders.
    revoked: Sequence[str] = ()
    stop: bool = False


class SharedClaims(Claims):
    """Mirrors the claims and their outcomes in the slot table."""

    slots: SlotTable
    #: The slot of the job that is being prepared, and may be claiming members.
    leader = -1

    def _add(self, claimed: dict[Claim, Record]) -> None:
        self.slots.add(claimed, self.leader)
        super()._add(claimed)

    def _buffer(self, finished: Finished) -> None:
        is_shared = self.slots.finish(finished.outcome)
        super()._buffer(finished)
        if not is_shared:
            self.try_flush()

    def _drop(self, claims: list[Claim]) -> None:
        super()._drop(claims)
        self.slots.remove(claims)


class Child(Budget):
    def __init__(self, runtime: Runtime, consumer: Any, slots: SlotTable, pipe: Any) -> None:
        self._runtime, self._consumer, self._slots, self._pipe = runtime, consumer, slots, pipe
        self._claims = claims = SharedClaims(runtime.lasting_storage, runtime.settings)
        claims.slots = slots
        self._poller = Poller(claims.storage, claims.health)
        self._poller.sources.append(self)
        self._fetcher = Fetcher(claims, self._take_on, self._poller.wake)
        self._fetcher.budget, self._fetcher.on_empty = self, runtime.event_publisher.queue_empty
        self._quarantine = Quarantine(consumer.pool.quarantine_lock)
        self._completer = Completer(runtime, claims, self._quarantine)
        self._in_place = InPlace(consumer.hostname, consumer)
        self._jobs_left = consumer.pool.options.get("maxtasksperchild") or math.inf
        self._max_kilobytes = consumer.pool.options.get("max_memory_per_child")
        self._batch_size, self._started = BatchSize(), 0
        #: The slot of the sync job that runs, or ran last.
        self._slot = -1
        #: Async jobs wait on these threads. `_awaiting` has their slots.
        self._threads: ThreadPoolExecutor | None = None
        self._awaiting: set[int] = set()
        #: Whether it takes no job until those have ended, because one has to run alone.
        self._is_clearing = False
        self._counts: Counter[str] = Counter()
        self._reported = self.next_tick = 0.0
        self._main_thread = threading.get_ident()
        self.exit_code: int | None = None

    # The loop

    def serve(self) -> int:
        self._poller.listen(self._pipe.fileno(), self._read_orders)
        self._read_orders()
        while self.exit_code is None:
            self._poller.wait(REPORT_SECONDS if self._counts else 1.0)
            if self._counts and time.monotonic() - self._reported > REPORT_SECONDS:
                self._report()
        if self._threads:
            self._threads.shutdown()
        self._report()
        with suppress(QueueUnavailable):  # The main process then stores what the table shows.
            self._claims.close()
        self._poller.close()
        return self.exit_code

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        delivered = self._fetcher.tick(notified, is_poll)
        self._quarantine.release_finished()
        self.next_tick = 0.0 if delivered else self._fetcher.next_tick
        return delivered or self.exit_code is not None

    def _report(self) -> None:
        counts, self._counts, self._reported = self._counts, Counter(), time.monotonic()
        with suppress(OSError):
            self._pipe.send(counts)

    def _read_orders(self) -> None:
        try:
            while self._pipe.poll():
                self._obey(self._pipe.recv())
        except EOFError, OSError:
            self.exit_code = 0

    def _obey(self, orders: Orders) -> None:
        self._fetcher.set_queues(orders.queues)
        state.revoked_stamps.update(orders.revoked_stamps)
        state.revoked.update(list(orders.revoked))
        if orders.events != bool(self._in_place.eventer):
            app, hostname = self._runtime.app, self._consumer.hostname
            self._in_place.eventer = (
                app.events.Dispatcher(app.connection_for_write(), hostname)
                if orders.events
                else None
            )
        if orders.stop:
            self.exit_code = 0

    # Its budget

    def room(self) -> int:
        return SLOTS  # It runs each job as it is delivered, or gives it back.

    def wanted(self) -> int:
        limit = min(self._batch_size.next(self._started), self._jobs_left)
        self._is_clearing &= bool(self._awaiting)
        if self._awaiting:
            limit = min(limit, self._async_room())
        return int(limit) if self.exit_code is None else 0

    def _async_room(self) -> int:
        most = self._runtime.settings.async_concurrency
        return 0 if self._is_clearing else most - len(self._awaiting)

    def is_hungry(self) -> bool:
        return threading.get_ident() != self._main_thread  # The loop ticks after each delivery.

    def note_claim(self, jobs: list[Record]) -> None:
        self._batch_size.restart(self._started)

    # One job

    def _take_on(self, record: Record) -> None:
        claim = record.claim
        slot = self._slots.slots[claim]
        if self._awaiting:
            self._is_clearing |= _runs_alone(self._runtime.tasks.get(record.name), record)
        if self.exit_code is not None or (self._awaiting and self._async_room() <= 0):
            self._claims.give_back(record)
            self._fetcher.may_have_jobs = True
        elif not self._slots.start(slot):
            self._claims.forget(claim)
            self._fetcher.may_have_jobs = True
        elif attempt := self._prepare(record, slot):
            self._start(attempt, record, slot)

    def _prepare(self, record: Record, slot: int) -> Attempt | None:
        self._started += 1
        attempt, self._claims.leader = self._completer.attempt_at(record), slot
        try:
            if not self._completer.prepare(attempt, self._runtime.tasks, self._fetcher.claimed):
                return None
        except Exception as error:
            self._end(slot)
            refuse(attempt, error)
            announce.refusal(self._consumer, self._in_place.eventer, attempt, error)
            return None
        finally:
            self._claims.leader = -1
        if attempt.members:
            attempt.members = [one for one in attempt.members if self._join(one, slot)]
        return attempt

    def _join(self, member: Attempt, leader: int) -> bool:
        if not (is_ours := self._slots.join(member.claim, leader)):
            self._claims.forget(member.claim)
        return is_ours

    def _start(self, attempt: Attempt, record: Record, slot: int) -> None:
        self._counts[record.name] += 1
        self._jobs_left -= 1
        if attempt.is_job and attempt.task.is_async and not _runs_alone(attempt.task, record):
            most = self._runtime.settings.async_concurrency
            self._threads = self._threads or ThreadPoolExecutor(most)
            self._awaiting.add(slot)
            self._threads.submit(self._run_on_a_thread, attempt, slot)
        else:
            self._slot = slot
            self._run(attempt, slot)
        if self._jobs_left <= 0 or (self._max_kilobytes and mem_rss() > self._max_kilobytes):
            self.exit_code = EX_RECYCLE

    def _run_on_a_thread(self, attempt: Attempt, slot: int) -> None:
        try:
            self._run(attempt, slot)
        finally:
            self._awaiting.discard(slot)
            self._poller.wake()

    def _run(self, attempt: Attempt, slot: int) -> None:
        try:
            self._in_place.run(attempt, partial(self._end, slot))
        except SystemExit, KeyboardInterrupt:
            self.exit_code = 1
        if attempt.rules:  # Other jobs may be waiting for what it holds.
            self._claims.try_flush()

    def _end(self, slot: int) -> None:
        if not self._slots.end(slot):
            os._exit(1)  # The main process has ended this job, and its signal is on the way.

    def on_soft_limit(self, number: int, frame: Any) -> None:
        if self._slots.is_overdue(self._slot):  # Or the job ended as the signal was sent.
            raise SoftTimeLimitExceeded


def _runs_alone(task: Any, record: Record) -> bool:
    """True if a neighbour's crash could use up this job's last attempt.

    One that has been through no crash is left to fail on its last attempt beside others, or a
    service that is down would have every job run alone.
    """
    if not is_job(task):
        return task is not None and not task.acks_late
    if task.retry_rule.allows_after(record.attempts + 1):
        return False
    last_error = attempt_errors.last(record.errors)
    return not record.attempts or WorkerLostError.__name__ in last_error[:40]


def main(runtime: Runtime, consumer: Any, slots: SlotTable, pipe: Any) -> None:
    process_initializer(runtime.app, consumer.hostname)
    for number in (signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    gc.freeze()  # Each full collection would walk all of the app that it was forked with.
    child = Child(runtime, consumer, slots, pipe)
    signal.signal(signal.SIGUSR1, child.on_soft_limit)
    code = child.serve()
    process_destructor(os.getpid(), code)
    sys.exit(code)
