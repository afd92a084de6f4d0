"""A child of the pool: it claims jobs for itself, and runs them through the usual steps."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from billiard.common import terminate_handler_fired
from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE, MAXMEM_USED_FMT
from celery.worker import state

from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution import greenlets, time_limits
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import refuse
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Record
from celery_jobs.worker import announce
from celery_jobs.worker.batch_size import MAX_CLAIM, BatchSize
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Budget, Fetcher
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.outcome_buffer import Finished
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool.async_jobs import AsyncJobs
from celery_jobs.worker.pool.blame import runs_alone
from celery_jobs.worker.pool.read_ahead import ReadAhead
from celery_jobs.worker.pool.relay import Relay
from celery_jobs.worker.pool.slots import AWAITING, CLAIMED, SLOTS, SlotTable
from celery_jobs.worker.quarantine import Quarantine

logger = logging.getLogger(__name__)

#: While one job has blocked the event loop for this long, the child takes no other.
BLOCKED_SECONDS = 0.1
#: While the event loop has a whole claim yet to start, the child looks again this often.
BEHIND_SECONDS = 0.005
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
    def __init__(
        self,
        runtime: Runtime,
        consumer: Any,
        slots: SlotTable,
        pipe: Any,
        relay: Relay,
        exit: Callable[[int], NoReturn],
    ) -> None:
        self._runtime, self._consumer, self._slots, self._pipe = runtime, consumer, slots, pipe
        self._exit = exit
        self._claims = claims = SharedClaims(runtime.lasting_storage, runtime.settings)
        claims.slots = slots
        self._poller = Poller(claims.storage, claims.health)
        self._poller.sources.append(self)
        self._fetcher = Fetcher(claims, self._take_on, self._poller.wake)
        self._fetcher.budget, self._fetcher.on_empty = self, runtime.event_publisher.queue_empty
        self._poller.watch, relay.queues = lambda: relay, lambda: self._fetcher.queues
        self._quarantine = Quarantine(consumer.pool.quarantine_lock)
        self._completer = Completer(runtime, claims, consumer.hostname, self._quarantine)
        self._in_place = InPlace(consumer.hostname, consumer)
        self._ahead = ReadAhead(runtime, claims, self._completer, slots, self._in_place, exit)
        self._jobs_left = consumer.pool.options.get("maxtasksperchild") or math.inf
        self._max_kilobytes = consumer.pool.options.get("max_memory_per_child")
        self._batch_size, self._started = BatchSize(), 0
        #: The slot of the sync job that runs, or ran last.
        self._slot = -1
        self._async_jobs: AsyncJobs | None = None
        #: Those of `_async_jobs`, each with its slot.
        self._awaiting: dict[Attempt, int] = {}
        #: Whether it takes no job until those have ended, because one has to run alone.
        self._is_clearing = False
        #: Whether it takes no job until the event loop has caught up.
        self._is_behind = False
        self._counts: Counter[str] = Counter()
        self._reported = self.next_tick = 0.0
        self.exit_code: int | None = None

    # The loop

    def serve(self) -> int:
        self._poller.listen(self._pipe.fileno(), self._read_orders)
        self._read_orders()
        while self.exit_code is None or self._awaiting:
            self._poller.wait(REPORT_SECONDS if self._counts else 1.0)
            if self._counts and time.monotonic() - self._reported > REPORT_SECONDS:
                self._report()
        self._report()
        with suppress(QueueUnavailable):  # The main process then stores what the table shows.
            self._claims.close()
        self._poller.close()
        return self.exit_code

    def tick(self, notified: set[str], is_poll: bool) -> bool:
        self._is_behind = False
        delivered = self._fetcher.tick(notified, is_poll)
        self._quarantine.release_finished()
        self.next_tick = 0.0 if delivered else self._fetcher.next_tick
        if self._is_behind:
            self.next_tick = min(self.next_tick, time.monotonic() + BEHIND_SECONDS)
        return delivered or (self.exit_code is not None and not self._awaiting)

    def stop(self) -> None:
        """Take no more jobs, and exit once those that are running have ended."""
        self.exit_code = self.exit_code or 0
        self._poller.wake()

    def _report(self) -> None:
        counts, self._counts, self._reported = self._counts, Counter(), time.monotonic()
        with suppress(OSError):
            self._pipe.send(counts)

    def _read_orders(self) -> None:
        try:
            while self._pipe.poll():
                self._obey(self._pipe.recv())
        except EOFError, OSError:  # The main process has died.
            self._exit(1)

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
            self.stop()

    # Its budget

    def room(self) -> int:
        return SLOTS  # It runs each job as it is delivered, or gives it back.

    def wanted(self) -> int:
        limit = min(
            self._batch_size.next(self._started, self._claims.seconds_each), self._jobs_left
        )
        self._is_clearing &= bool(self._awaiting)
        if self._awaiting:
            self._is_behind = self._slots.count(CLAIMED) >= MAX_CLAIM
            limit = 0 if self._is_behind else min(limit, self._async_room())
        return int(limit) if self.exit_code is None else 0

    def _async_room(self) -> int:
        most = self._runtime.settings.async_concurrency
        is_held_up = self._is_clearing or self._slots.loop.blocker(BLOCKED_SECONDS)
        return 0 if is_held_up else most - len(self._awaiting)

    def is_hungry(self) -> bool:
        return False  # The loop ticks after each delivery, and each async job wakes it as it ends.

    def note_claim(self, jobs: list[Record]) -> None:
        self._ahead.prepare(jobs)
        self._batch_size.restart(self._started)

    # One job

    def _take_on(self, record: Record) -> None:
        claim = record.claim
        slot = self._slots.slots[claim]
        if self._awaiting:
            self._is_clearing |= runs_alone(self._runtime.tasks.get(record.name), record)
        if self.exit_code is not None or (self._awaiting and self._async_room() <= 0):
            self._claims.give_back(record)
            self._fetcher.may_have_jobs = True
        elif not self._slots.start(slot):
            self._claims.forget(claim)
            self._fetcher.may_have_jobs = True
        elif attempt := self._prepare(record, claim, slot):
            self._start(attempt, record, slot)

    def _prepare(self, record: Record, claim: Claim, slot: int) -> Attempt | None:
        self._started += 1
        attempt, self._claims.leader = self._ahead.attempt_at(record, claim), slot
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
        if not (attempt.is_job and attempt.task.is_async) or runs_alone(attempt.task, record):
            self._slot, attempt.alarms = slot, "soft"
            try:
                self._run(attempt, slot)
            except SystemExit, KeyboardInterrupt:
                self.exit_code = 1
        elif self._slots.queue(slot):
            self._hand_to_loop(attempt, slot)
        else:
            self._exit(1)
        if self._jobs_left <= 0:
            self.exit_code = EX_RECYCLE
        elif self._max_kilobytes and (used := mem_rss()) > self._max_kilobytes:
            logger.warning("%s", MAXMEM_USED_FMT.format(used, self._max_kilobytes))
            self.exit_code = EX_RECYCLE

    def _hand_to_loop(self, attempt: Attempt, slot: int) -> None:
        if self._async_jobs is None:
            self._async_jobs = AsyncJobs(
                self._runtime, self._slots.loop, self._run_async, self._poller.wake
            )
            self._awaiting = self._async_jobs.attempts
        self._async_jobs.add(attempt, slot)

    def _run_async(self, attempt: Attempt, slot: int) -> None:
        if self._slots.start(slot, AWAITING):
            with suppress(SystemExit, KeyboardInterrupt):  # On record as this job's crash.
                self._run(attempt, slot)
            return
        self._claims.forget(attempt.claim)
        for member in attempt.members:
            assert member.record
            self._claims.give_back(member.record)
        attempt.is_finished = self._fetcher.may_have_jobs = True

    def _run(self, attempt: Attempt, slot: int) -> None:
        self._in_place.run(attempt, partial(self._end, slot))
        # Other jobs may be waiting for the place that it alone holds.
        if attempt.rules and attempt.task.concurrency and not attempt.is_admitted:
            greenlets.off_loop(self._claims.try_flush)

    def _end(self, slot: int) -> None:
        """If a signal has stopped the job, or is about to, its outcome is the main process's."""
        if (slot == self._slot and terminate_handler_fired()) or not self._slots.end(slot):
            self._exit(1)

    def on_soft_limit(self, number: int, frame: Any) -> None:
        overdue = set(self._slots.take_overdue())
        for attempt, slot in self._awaiting.copy().items():
            if slot in overdue:
                overdue.remove(slot)
                if time_out := attempt.time_out:
                    time_out()
        if self._slot in overdue:
            time_limits.interrupt_current()
