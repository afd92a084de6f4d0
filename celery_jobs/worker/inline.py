"""`process()`: the worker's intake, request and finishing step, on the calling thread."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.exceptions import TaskRevokedError
from celery.utils.nodenames import anon_nodename
from celery.worker.strategy import hybrid_to_proto2

from celery_jobs import events
from celery_jobs.broker.poller import BrokerPoller
from celery_jobs.execution import decode
from celery_jobs.execution.outcome import COMPLETED
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import Record, require_full
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker import request, startup
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import Delivery, StoredDelivery
from celery_jobs.worker.gather import gate_lines
from celery_jobs.worker.reception import Reception
from celery_jobs.worker.strays import Strays


def process(
    runtime: Runtime,
    limit: int,
    queues: Iterable[str] | None,
    max_seconds: float | None,
    force: bool,
) -> int:
    deadline, ran = time.monotonic() + (math.inf if max_seconds is None else max_seconds), 0
    with Inline(runtime, queues, force) as inline:
        while ran < limit and time.monotonic() < deadline:
            if (count := inline.step(limit - ran)) is None:
                break
            ran += count
    return ran


class Inline:
    """Claims one job at a time, so that the rest stay free for workers, and in priority order."""

    def __init__(self, runtime: Runtime, queues: Iterable[str] | None, force: bool = False) -> None:
        self._runtime, self._given, self._force = runtime, queues, force
        settings = runtime.settings
        self.claims = Claims.configured(runtime.storage, settings)
        self.queues: deque[str] = deque()
        self._reception = Reception(runtime.tasks)
        self._strays = Strays(runtime, self.claims)
        self._nearby: deque[Record] = deque()
        self._forced = self._force_gates() if force else iter(())
        self._fresh = True
        self._brokers_turn = False
        beside = runtime.broker is not Broker.STORAGE and not runtime.is_eager
        self._pull = BrokerPoller(runtime, self.claims, self._strays) if beside else None

    def __enter__(self) -> "Inline":
        return self

    def __exit__(self, *exc_info: object) -> None:
        with ExitStack() as steps:
            if self._pull:
                steps.callback(self._pull.close)
            self.claims.close()
            self._report_empty()

    def _find_queues(self) -> None:
        names = self._given
        if names is None:
            names = self._strays.find_queues()
        self.queues = deque(dict.fromkeys(names))

    def step(self, limit: int | None = None) -> int | None:
        """Run the next job or bulk call. Return how many jobs ran, or None if nothing was due."""
        if self._fresh:
            self._find_queues()
        found = self._next()
        if found is None:
            self._fresh = True
            self._strays.put_back()
            self._report_empty(True)
            return None
        message, delivery = found
        self._strays.put_back()  # Not to keep them from their own workers while this job runs.
        ran = run_inline(message, delivery, self._reception, self._nearby, limit)
        self._progress = ran > 0
        return ran

    def _next(self) -> tuple[Any, Delivery] | None:
        pull = self._pull
        if self._nearby:
            return self._stored(self._nearby.popleft())
        if not pull:
            return self._claim(-MAX_PRIORITY) or self._claim_forced()
        # As a worker would: ahead of the broker above 0, in turn with it at 0, and after it below.
        self._brokers_turn = not self._brokers_turn
        if found := self._claim(1 if self._brokers_turn else 0):
            return found
        while (message := pull.get(self.queues)) is not None:
            if isinstance(message, tuple):
                return message
            if found := self._claim(0):
                return found
        return self._claim(-MAX_PRIORITY) or self._claim_forced()

    def _claim(self, min_priority: int) -> tuple[Any, Delivery] | None:
        self.queues.rotate(-1)
        while jobs := self.claims.take(list(self.queues), 1, min_priority, reap=self._fresh):
            self._fresh = False
            if not self._strays.passes_over(jobs[0]):
                return self._stored(jobs[0])
            if self._strays.has_seen_enough(jobs[0].queue):
                self.queues.remove(jobs[0].queue)
        self._fresh = False
        return None

    def _stored(self, job: Record) -> tuple[Any, Delivery]:
        message = StoredMessage(job, self.claims)
        delivery = StoredDelivery(message.job, message.claims, self._runtime)
        delivery.forced = self._force
        return message, delivery

    def _claim_forced(self) -> tuple[Any, Delivery] | None:
        job = next(self._forced, None)
        return job and self._stored(job)

    def _force_gates(self) -> Iterator[Record]:
        jobs = startup.own_jobs(self._runtime.app)
        if not (gated := {job.name for job in jobs if job.flow_rules and job.flow_rules.gate}):
            return
        storage = require_full(self.claims.storage, "A gate")
        for queue in set(self.queues) - storage.paused():
            for line in gate_lines(self._runtime, gated, queue):
                self._progress = True  # Until another rule holds the line back.
                while self._progress and (
                    claimed := storage.claim_wait_queue(line, queue, 1, self.claims.lease)
                ):
                    self.claims.hold(claimed)
                    yield claimed[0]

    def _report_empty(self, drained: bool = False) -> None:
        claims, event_publisher = self.claims, self._runtime.event_publisher
        claims.flush()
        for queue in list(claims.processed):
            # Counting a long queue is slow, and of no use if nobody would hear.
            if drained or (
                event_publisher.wants(events.queue_empty) and not claims.storage.count(queue)
            ):
                event_publisher.queue_empty(queue, claims.processed.pop(queue))


def run_inline(
    message: Any, delivery: Delivery, reception: Reception, nearby: deque[Record], limit: int | None
) -> int:
    """Return how many jobs ran: one that is cancelled, held back or unreadable does not."""
    try:
        if not reception.clears(message, delivery, nearby, limit):
            return 0
        job = make_request(message, delivery, anon_nodename())
    except Exception as error:
        decode.refuse(message, delivery, error)
        return 0
    pool = ThisThread()
    try:
        job.execute_using_pool(pool)
    except TaskRevokedError:
        return 0
    return pool.ran


def make_request(message: Any, delivery: Delivery, hostname: str, **options: Any) -> Any:
    request.prepare(delivery.task, delivery.runtime)
    if isinstance(message.payload, dict):
        converted = hybrid_to_proto2(message, message.payload)
        options |= zip(("body", "headers", "decoded", "utc"), converted, strict=True)
    answers = {"on_ack": message.ack_log_error, "on_reject": message.reject_log_error}
    return delivery.task.Request(
        message, app=delivery.runtime.app, hostname=hostname, **answers, **options
    )


class ThisThread:
    """A pool that is no pool."""

    #: How many jobs it has run.
    ran = 0

    def apply_async(
        self,
        target: Any,
        args: Any,
        accept_callback: Any,
        callback: Any,
        error_callback: Any,
        **_: Any,
    ) -> None:
        accept_callback(os.getpid(), time.monotonic())
        try:
            report = target(*args)
        except BaseException as error:
            self.ran = 1
            error_callback(ExceptionInfo())
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        else:
            traced, ending = report
            members = ending.members.values() if ending and ending.members else [COMPLETED]
            if isinstance(traced, tuple):
                self.ran = sum(one.kind not in ("skipped", "parked") for one in members)
            callback(report)
