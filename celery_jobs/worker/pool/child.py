"""A child of the pool: it claims jobs, and runs them through the same steps as any worker."""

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
from typing import Any

from billiard.compat import mem_rss
from billiard.einfo import ExceptionInfo
from celery.app.trace import fast_trace_task, trace_task_ret
from celery.concurrency.prefork import process_destructor, process_initializer
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, WorkerLostError
from celery.worker import state

from celery_jobs import attempt_errors
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution import decode, executor
from celery_jobs.execution.outcome import COMPLETED
from celery_jobs.execution.request_stack import NO_HEADERS
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.job import Job
from celery_jobs.message import usual_headers
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, Outcome, Record
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker import announce
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import StoredDelivery
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.inline import ThisThread, make_request
from celery_jobs.worker.order import plan_for
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.pool import slots as status
from celery_jobs.worker.pool.slots import SlotTable
from celery_jobs.worker.quarantine import Quarantine
from celery_jobs.worker.reception import Reception
from celery_jobs.worker.request import Request

REPORT_SECONDS = 0.2
RECYCLE = 155
_CELERYS_HEADERS = {*usual_headers(""), "task", "origin", "ignore_result"}


class SharedClaims(Claims):
    """Mirrors the claims on the board."""

    board: SlotTable
    #: The slot of the job that is being received, and may be gathering others.
    leader = -1

    def hold(self, jobs: Sequence[Record]) -> None:
        self.board.add([job.claim for job in jobs], self.leader)
        super().hold(jobs)

    def forget(self, claim: Claim) -> None:
        super().forget(claim)
        self.board.remove([claim])

    def _stored(self, outcomes: list[Outcome]) -> None:
        super()._stored(outcomes)
        self.board.remove([outcome.claim for outcome in outcomes])


class Child(Fetcher):
    def __init__(
        self, runtime: Runtime, consumer: Any, board: SlotTable, pipe: Any, limits: tuple[Any, Any]
    ) -> None:
        settings = runtime.settings
        claims = SharedClaims.configured(runtime.lasting_storage, settings)
        claims.board, self._shared = board, claims
        super().__init__(Poller(claims), self._take_on)
        claims.on_change = self._on_change
        self.on_empty = runtime.event_publisher.queue_empty
        self._runtime, self._consumer, self._board, self._pipe = runtime, consumer, board, pipe
        self._quarantine = Quarantine(consumer.pool.quarantine_lock)
        self._reception = Reception(runtime.tasks, self._quarantine)
        self._trace = fast_trace_task if runtime.app.use_fast_trace_task else trace_task_ret
        self._jobs_left, self._max_kilobytes = limits[0] or math.inf, limits[1]
        self._ran = 0
        self._slot = -1
        self._eventer: Any = None
        self._threads: ThreadPoolExecutor | None = None
        self._awaiting: set[int] = set()
        #: Whether it takes no job until those have ended, as one has to run alone.
        self._clearing = False
        self._counts: Counter[str] = Counter()
        self._reported = 0.0
        self._main_thread = threading.get_ident()
        self.exit_code: int | None = None

    # The loop

    def serve(self) -> int:
        self.poller.listen(self._pipe.fileno(), self._obey)
        self._obey()
        while self.exit_code is None:
            self.poller.wait(REPORT_SECONDS if self._counts else 1.0)
            if self._counts and time.monotonic() - self._reported > REPORT_SECONDS:
                self._report()
        self.claimed.clear()
        if self._threads:
            self._threads.shutdown()
        self._report()
        with suppress(QueueUnavailable):  # The main process then settles what the board shows.
            self.claims.close()
        self.poller.close()
        return self.exit_code

    def _report(self) -> None:
        counts, self._counts, self._reported = self._counts, Counter(), time.monotonic()
        with suppress(OSError):
            self._pipe.send(counts)

    def _obey(self) -> None:
        try:
            while self._pipe.poll():
                self._apply(**self._pipe.recv())
        except (EOFError, OSError):
            self.exit_code = 0

    def _apply(self, queues: list[str], events: bool, stamps: dict[str, Any], stop: bool) -> None:
        self.queues.clear()
        self.queues += queues
        self.may_have_jobs = True
        state.revoked_stamps.update(stamps)
        if events != bool(self._eventer):
            app, hostname = self._runtime.app, self._consumer.hostname
            self._eventer = events and app.events.Dispatcher(app.connection_for_write(), hostname)
        if stop:
            self.exit_code = 0

    def _on_change(self) -> None:
        if threading.get_ident() != self._main_thread:
            self.poller.wake()

    def _refill(self, now: float) -> None:
        if self.claimed:
            return
        self.batch_size.measure(self._ran)
        limit = min(self.batch_size.size, self._jobs_left)
        self._clearing &= bool(self._awaiting)
        if self._awaiting:
            room = self._runtime.settings.async_concurrency - len(self._awaiting)
            limit = 0 if self._clearing else min(limit, room)
        if self.may_have_jobs and self.queues and limit > 0 and self.exit_code is None:
            self._claim(int(limit), -MAX_PRIORITY)
            self.batch_size.restart(self._ran)
        else:
            self.claims.flush()

    def turn(self, news: set[str], poll: bool) -> bool:
        delivered = super().turn(news, poll)
        self._quarantine.tidy()
        if delivered:
            self.next_turn = 0.0
        return delivered or self.exit_code is not None

    # One job

    def _take_on(self, job: Record) -> None:
        claims, board = self.claims, self._board
        slot = board.slots[job.claim]
        full = self._awaiting and not self._has_room_beside(job)
        if self.exit_code is not None or self._jobs_left <= 0 or full:
            claims.settle(Outcome(job.claim, "release"))
            self.may_have_jobs = True
            return
        if not board.start(slot):
            claims.forget(job.claim)
            self.may_have_jobs = True
            return
        self._ran += 1
        message = StoredMessage(job, claims)
        delivery = StoredDelivery(message.job, message.claims, self._runtime)
        self._shared.leader = slot
        try:
            runs = self._reception.clears(message, delivery, self.claimed)
        except Exception as error:
            board.stop(slot, status.ENDED)
            decode.refuse(message, delivery, error)
            announce.refusal(self._consumer, self._eventer, message, delivery, error)
            return
        finally:
            self._shared.leader = -1
        if not runs:
            if job.claim in board.slots:
                board.stop(slot, status.ENDED)
            return
        if delivery.followers:
            self._seat(delivery, slot)
        self._counts[job.name] += 1
        self._jobs_left -= 1
        if delivery.is_job and delivery.task.is_async and not _runs_alone(delivery.task, job):
            self._threads = self._threads or ThreadPoolExecutor(
                self._runtime.settings.async_concurrency
            )
            self._awaiting.add(slot)
            self._threads.submit(self._run_on_a_thread, message, delivery, slot)
        else:
            self._slot = slot
            self._run(message, delivery, slot)
        if self._jobs_left <= 0 or (self._max_kilobytes and mem_rss() > self._max_kilobytes):
            self.exit_code = RECYCLE

    def _has_room_beside(self, job: Record) -> bool:
        """Beside the async jobs that are running."""
        self._clearing |= _runs_alone(self._runtime.tasks.get(job.name), job)
        return not self._clearing and len(self._awaiting) < self._runtime.settings.async_concurrency

    def _seat(self, leader: StoredDelivery, slot: int) -> None:
        seated = [one for one in leader.followers if self._board.ride(one.job.claim, slot)]
        if len(seated) < len(leader.followers):
            for one in set(leader.followers).difference(seated):
                self.claims.forget(one.job.claim)
        leader.followers = seated

    def _run_on_a_thread(self, message: Any, delivery: StoredDelivery, slot: int) -> None:
        try:
            self._run(message, delivery, slot)
        except (SystemExit, KeyboardInterrupt):
            self.exit_code = 1
        finally:
            self._awaiting.discard(slot)
            self.poller.wake()

    def _run(self, message: Any, delivery: StoredDelivery, slot: int) -> None:
        headers, task = message.headers, delivery.task
        if (
            self._eventer
            or announce.is_observed()
            or task.Request is not Request
            or headers.get("expires")
            or headers.get("stamps")
            or "task" not in headers
        ):
            self._run_with_request(message, delivery, slot)
            return
        # Nothing can tell that there is no request object, unless the job ends badly.
        route, properties = message.delivery_info, message.properties
        route["priority"] = properties.get("priority")
        request = {
            **headers,
            "eta": delivery.eta,
            "properties": properties,
            "reply_to": properties.get("reply_to"),
            "correlation_id": properties.get("correlation_id"),
            "delivery_info": route,
        }
        if delivery.is_job and headers.keys() <= _CELERYS_HEADERS:
            request["headers"] = NO_HEADERS
        delivery.note_start()
        try:
            report = executor.run(self._runtime, plan_for(delivery, self._trace, request))
        except BaseException as error:
            self._leave(slot, status.ENDED)
            self._request(message, delivery)._errored(ExceptionInfo())
            self.exit_code = 1 if isinstance(error, SystemExit | KeyboardInterrupt) else None
            return
        traced, ending = report
        if ending is None and type(traced) is tuple:
            simple = not delivery.rules  # Others may be waiting for what it holds.
            self._leave(slot, status.COMPLETED if simple else status.ENDED)
            del message.delivery
            delivery.end(COMPLETED, traced[2])
            if simple:
                return
        else:
            self._leave(slot, status.ENDED)
            self._request(message, delivery)._returned(report)
        self.claims.try_flush()  # The board cannot say how it ended, should this child die now.

    def _request(self, message: Any, delivery: StoredDelivery) -> Any:
        return make_request(
            message, delivery, self._consumer.hostname, eventer=self._eventer or None
        )

    def _run_with_request(self, message: Any, delivery: StoredDelivery, slot: int) -> None:
        try:
            request = self._request(message, delivery)
        except Exception as error:
            self._leave(slot, status.ENDED)
            decode.refuse(message, delivery, error)
            return
        announce.receipt(self._consumer, self._eventer, request)
        try:
            request.execute_using_pool(_Supervised(lambda: self._leave(slot, status.ENDED)))
        except TaskRevokedError:
            self._leave(slot, status.ENDED)
        except (SystemExit, KeyboardInterrupt):
            self.exit_code = 1
        self.claims.try_flush()

    def _leave(self, slot: int, to: int) -> None:
        if not self._board.stop(slot, to):
            os._exit(1)  # The main process has ended this job, and its signal is on the way.

    def on_soft_limit(self, number: int, frame: Any) -> None:
        if self._board.is_overdue(self._slot):  # Or the job ended as the signal was sent.
            raise SoftTimeLimitExceeded


def _runs_alone(task: Any, job: Record) -> bool:
    """Whether the death of this child, over some other job, could put it among the failed jobs.

    One that has been through no crash is left to fail on its last attempt beside others, or a
    service that is down would have every job run alone.
    """
    if not isinstance(task, Job):
        return task is not None and not task.acks_late
    if task.retry_rule.allows_after(job.attempts + 1):
        return False
    return not job.attempts or WorkerLostError.__name__ in attempt_errors.last(job.errors)[:40]


class _Supervised(ThisThread):
    def __init__(self, leave: Any) -> None:
        self._leave = leave

    def apply_async(self, target: Any, args: Any, *rest: Any, **callbacks: Any) -> None:
        def work(order: Any) -> Any:
            try:
                return target(order)
            finally:
                self._leave()

        super().apply_async(work, args, *rest, **callbacks)


def main(
    runtime: Runtime, consumer: Any, board: SlotTable, pipe: Any, limits: tuple[Any, Any]
) -> None:
    process_initializer(runtime.app, consumer.hostname)
    for name in ("SIGQUIT", "SIGTERM"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    gc.freeze()  # Each full collection would walk all of the app that it was forked with.
    child = Child(runtime, consumer, board, pipe, limits)
    signal.signal(signal.SIGUSR1, child.on_soft_limit)
    code = child.serve()
    process_destructor(os.getpid(), code)
    sys.exit(code)
