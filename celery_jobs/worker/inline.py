"""`process()`: claims and runs jobs one by one, on the calling thread."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count

from celery.utils.nodenames import anon_nodename

from celery_jobs import events
from celery_jobs.broker.poller import BrokerPoller
from celery_jobs.errors import Contention
from celery_jobs.execution import django_connections
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import decode, refuse
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import Record, require_full
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker import request, startup
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.completer import Completer
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.gather import gate_wait_queues
from celery_jobs.worker.heartbeat import LOOK_SECONDS, Heartbeat, Started
from celery_jobs.worker.in_place import InPlace
from celery_jobs.worker.maintenance import Maintenance
from celery_jobs.worker.strays import Strays

#: While it is busy, it looks for new queues this often.
FIND_QUEUES_SECONDS = 1.0
#: Tells the heartbeats of one process apart.
_numbers = count()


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
            try:
                inline.maintenance.run_if_due()
                jobs = inline.step(limit - ran)
            except Contention:
                if inline.claims.health.is_down:
                    raise
                continue
            if jobs is None:
                break
            ran += jobs
    return ran


class Inline:
    """Claims one job at a time, so that the rest stay free for workers, and in priority order."""

    def __init__(self, runtime: Runtime, queues: Iterable[str] | None, force: bool = False) -> None:
        self._runtime, self._given, self._force = runtime, queues, force
        self.claims = claims = Claims(runtime.storage, runtime.settings)
        self.fetcher = Fetcher(claims)
        self.maintenance, name = Maintenance(lambda: claims, runtime.tasks), anon_nodename()
        self._completer, self._in_place = Completer(runtime, claims, name), InPlace(name)
        #: The attempt that is running, with its start.
        self._running: list[tuple[Attempt, float]] = []
        self._heartbeat = Heartbeat(
            lambda: claims, f"{name}#{next(_numbers) % 100}", self._started, lambda: {"name": name}
        )
        self._strays = Strays(runtime, claims)
        self._forced = self._force_gates() if force else iter(())
        self._find_queues_at = 0.0
        self._is_brokers_turn = self._has_run = False
        is_beside = runtime.broker is not Broker.STORAGE and not runtime.is_eager
        self._broker = BrokerPoller(runtime, claims, self._strays.is_stray) if is_beside else None

    def __enter__(self) -> Inline:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with ExitStack() as steps:
            if self._broker:
                steps.callback(self._broker.close)
            steps.callback(self._heartbeat.leave)
            self.claims.close()
            self._report_empty(is_drained=False)

    def step(self, limit: int | None = None) -> int | None:
        """Run the next job or bulk call. Return how many jobs ran, or None if nothing was due."""
        if time.monotonic() >= self._find_queues_at:
            self.fetcher.set_queues(
                self._strays.find_queues() if self._given is None else self._given
            )
            self._find_queues_at = time.monotonic() + FIND_QUEUES_SECONDS
        self.claims.leases.last_tick = time.monotonic()
        attempt = self._next()
        self._strays.put_back()  # Not to keep them from their own workers while this job runs.
        if attempt is None:
            self._find_queues_at = 0.0
            self._report_empty(is_drained=True)
            return None
        ran = self._run(attempt, limit)
        self._has_run = ran > 0
        return ran

    def _run(self, attempt: Attempt, limit: int | None) -> int:
        """Return how many jobs ran: one that is cancelled, held back or unreadable does not."""
        tasks = self._runtime.tasks
        try:
            if attempt.record is None:
                decode(attempt, tasks)
            elif not self._completer.prepare(attempt, tasks, self.fetcher.claimed, limit):
                return 0
            request.prepare(attempt.task, self._runtime)
        except Exception as error:
            refuse(attempt, error)
            return 0
        attempt.alarms = "both"
        # A caller of `process()` may hold a lock or a cursor on a connection that is sound.
        django_connections.close(unusable_only=True)
        self._running = [(attempt, time.monotonic())]
        self._heartbeat.start(LOOK_SECONDS)
        try:
            report = self._in_place.run(attempt)
        finally:
            self._running = []
        if report.traced:
            return sum(not one.stop for one in (attempt, *attempt.members))
        return int(bool(report.crash) and not (attempt.record and attempt.record.started))

    def _started(self) -> Started:
        return Started.of(self._running)

    def _next(self) -> Attempt | None:
        if self.fetcher.claimed:  # A bulk call has left it out.
            return self._attempt_at(self.fetcher.claimed.popleft())
        return (
            (self._broker and self._next_beside(self._broker))
            or self._claim(-MAX_PRIORITY)
            or (self.maintenance.wake_blocked_jobs() and self._claim(-MAX_PRIORITY))
            or self._attempt_at(next(self._forced, None))
        )

    def _next_beside(self, broker: BrokerPoller) -> Attempt | None:
        """As in a worker: jobs above priority 0 go first, and those at 0 take turns."""
        self._is_brokers_turn = not self._is_brokers_turn
        if attempt := self._claim(1 if self._is_brokers_turn else 0):
            return attempt
        while found := broker.get(self.fetcher.queues):
            if attempt := found if isinstance(found, Attempt) else self._claim(0):
                return attempt
        return None

    def _claim(self, min_priority: int) -> Attempt | None:
        while self.fetcher.queues and (jobs := self.fetcher.fetch(1, min_priority)):
            if not self._strays.passes_over(jobs[0]):
                return self._attempt_at(jobs[0])
            if self._strays.has_seen_enough(jobs[0].queue):
                self.fetcher.queues.remove(jobs[0].queue)
        return None

    def _attempt_at(self, record: Record | None) -> Attempt | None:
        if attempt := record and self._completer.attempt_at(record):
            attempt.is_forced = self._force
        return attempt

    def _force_gates(self) -> Iterator[Record]:
        jobs = startup.own_jobs(self._runtime.app)
        if not (gated := {job.name for job in jobs if job.flow_rules and job.flow_rules.gate}):
            return
        storage, lease = require_full(self.claims.storage, "A gate"), self.claims.leases.seconds
        for queue in set(self.fetcher.queues) - storage.paused():
            for name in gate_wait_queues(self._runtime, gated, queue):
                self._has_run = True  # Until another rule holds these jobs back.
                while self._has_run and (
                    claimed := storage.claim_wait_queue(name, queue, 1, lease)
                ):
                    self.claims.hold(claimed)
                    yield claimed[0]

    def _report_empty(self, is_drained: bool) -> None:
        claims, publisher = self.claims, self._runtime.event_publisher
        claims.flush()
        for queue in list(claims.processed):
            # Counting a long queue is slow, and of no use if nobody would hear.
            if is_drained or (
                publisher.wants(events.queue_empty) and not claims.storage.count(queue)
            ):
                publisher.queue_empty(queue, claims.processed.pop(queue))
