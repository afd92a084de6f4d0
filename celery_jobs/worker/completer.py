"""Holds the attempts of claimed jobs: clears each to start, and has its outcome stored."""

import logging
import time
from collections import deque
from collections.abc import Container, Sequence
from contextlib import suppress

from celery.app.task import Context

from celery_jobs import entries, events, fleet
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution import greenlets
from celery_jobs.execution.attempt import Attempt, Cause
from celery_jobs.execution.decode import decode, record_failure
from celery_jobs.execution.logs import Log
from celery_jobs.execution.outcome import conclude, decide, with_writes
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage, NewJob, Outcome, Record
from celery_jobs.worker import announce
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.gather import gather
from celery_jobs.worker.outcome_buffer import Finished
from celery_jobs.worker.quarantine import Quarantine
from celery_jobs.worker.revocation import reason_to_stop

logger = logging.getLogger(__name__)

QUARANTINE_SECONDS = 1.0


class Completer:
    def __init__(
        self,
        runtime: Runtime,
        claims: Claims,
        worker_name: str,
        quarantine: Quarantine | None = None,
    ) -> None:
        self._runtime, self._claims, claims.worker_name = runtime, claims, worker_name
        self._quarantine = quarantine or Quarantine()
        claims.on_stored, claims.outcomes.on_refused = self._announce, self._fail_unstorable

    def attempt_at(self, record: Record) -> Attempt:
        return self._claims.introduce(Attempt.of(record, self._runtime, self))

    def prepare(
        self,
        attempt: Attempt,
        known: Container[str],
        nearby: deque[Record],
        limit: int | None = None,
    ) -> bool:
        """Return whether the job is to run now. Raises the reason if it can never run as it is.

        A bulk Job takes up to `limit` members, first from the undelivered jobs in `nearby`.
        """
        if attempt.payload is None:
            decode(attempt, known)
        assert attempt.record
        if attempt.record.lost > 1 and not self._quarantine.admit(attempt):
            attempt.finish([decide(attempt, Cause.SKIPPED)._replace(delay=QUARANTINE_SECONDS)])
            return False
        return not attempt.is_bulk or gather(attempt, self._claims, nearby, limit)

    # What an attempt asks of its holder

    def before_start(self, attempt: Attempt) -> None:
        claims = self._claims
        is_doubtful = claims.leases.is_doubtful(attempt.claim)
        start_by = time.monotonic() + claims.leases.seconds / 4
        for one in (attempt, *attempt.members):
            assert one.record
            claims.pinned.add(one.claim)
            one.start_by = start_by
            one.stop = one.stop or reason_to_stop(one, claims)
            one.records_start = is_doubtful or _start_goes_on_record(one, one.record)

    def note_start(self, attempt: Attempt) -> None:
        if process := self._claims.leases.process:
            process.add(one.claim for one in (attempt, *attempt.members))
        # A plain task that is acknowledged early is never run twice; if its worker dies, it fails.
        if attempt.record and not attempt.task.acks_late:
            self._claims.record_start_soon(attempt.claim)

    def recover_reports(self, attempt: Attempt) -> None:
        storage, health = self._claims.storage, self._claims.health
        if attempt.log or health.is_down or not isinstance(storage, FullStorage):
            return
        with suppress(QueueUnavailable), health.contact():
            [live] = fleet.read_live(storage, [attempt.claim])
            contents = entries.unpack_contents(live.contents, attempt.id, attempt.keyring)
            attempt.progress, attempt.log = live.progress, Log(contents.logs) if contents else None

    def finish(self, attempt: Attempt, outcomes: Sequence[Outcome]) -> None:
        claims, is_on_record = self._claims, False
        for one, outcome in zip((attempt, *attempt.members), outcomes, strict=True):
            record, reason = one.record, outcome.reason
            assert record
            if reason == "blocked":
                claims.forget(one.claim)
                continue
            if reason == "released" and not one.is_job:
                outcome = outcome._replace(replacement=_marked_as_redelivered(record))
            is_on_record |= one.records_start and reason != "interrupted"
            claims.finish(
                record, with_writes(one, outcome), bool(one.rules and one.rules.takes_locks)
            )
        if is_on_record:  # If this process died now, a job that has ended would count as crashed.
            greenlets.off_loop(claims.try_flush)

    # After the write

    def _announce(self, stored: Sequence[Finished]) -> None:
        publisher = self._runtime.event_publisher
        if stored and (publisher.wants(events.job_completed) or publisher.wants(events.job_failed)):
            for one in stored:
                if job := one.record:
                    announce.outcome(self._runtime, job.id, job.name, job.queue, one.outcome)

    def _fail_unstorable(self, record: Record, error: Exception) -> Outcome:
        """The storage has refused the job's outcome, its result or a follow-up."""
        logger.error(
            "The storage refuses the outcome of %s[%s], which fails", record.name, record.id
        )
        attempt = self._claims.introduce(Attempt.of(record, self._runtime))
        attempt.secret = bool(self._runtime.settings.keyring)
        with suppress(Exception):
            decode(attempt, self._runtime.tasks)
        if attempt.payload:
            fields = {**attempt.message.headers, **attempt.payload[2], "id": record.id}
            record_failure(attempt, error, Context(fields, delivery_info={}))
        return with_writes(attempt, conclude(attempt, Cause.UNSTORABLE, error, trace=""))


def _start_goes_on_record(attempt: Attempt, record: Record) -> bool:
    """A write before every start would halve the speed. So the first time that a job's worker
    dies, nobody knows whether the job had begun, and it spends no attempt. From then on its starts
    are recorded, as are all those of a Job that may start only once."""
    if record.lost:
        return attempt.is_job or attempt.runs_once
    return attempt.is_job and attempt.runs_once


def _marked_as_redelivered(record: Record) -> NewJob:
    """As a broker would mark a task that has been put back."""
    message = Message.unpack(record.message).redelivered().pack()
    return NewJob(record.id, record.name, record.queue, record.priority, message)
