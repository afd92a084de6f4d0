"""One call of a bulk Job's handler: the mapping that it gets, and an outcome for each job in it."""

import logging
import traceback
from typing import Any

from celery.exceptions import Ignore, Retry

from celery_jobs import timing
from celery_jobs.errors import WrongArguments
from celery_jobs.execution import chronicle, hooks, limits, logs
from celery_jobs.execution.attempt import Attempt, Cause, current_attempt
from celery_jobs.execution.decode import decode
from celery_jobs.execution.outcome import decide, with_writes
from celery_jobs.execution.verdicts import Abort, JobFailed
from celery_jobs.storage import Outcome

logger = logging.getLogger(__name__)

#: Each job of a call gets the call's log, cut to its share of the limit but no shorter than this.
MIN_LOG_CHARACTERS = 500


class BulkCall:
    def __init__(self, leader: Attempt) -> None:
        """Decode and admit the leader's jobs. Those that may start end up in `running`."""
        self._jobs = [leader, *leader.members]
        self._outcomes: dict[Attempt, Outcome] = {}
        self.running: list[Attempt] = []
        self.payloads: dict[str, Any] = {}
        #: What the handler sees as its attempt. Each job has an attempt of its own besides.
        self.attempt = Attempt(
            leader.id, leader.name, leader.record, leader.past_errors, leader.runtime
        )
        self.attempt.assign(leader.task)
        self.attempt.secret, self.attempt.is_running = leader.secret, True
        self.attempt.claim, self.attempt.stack_key = leader.claim, leader.stack_key
        self.attempt.keeps_contents = leader.keeps_contents
        self.attempt.alarms, leader.time_out = leader.alarms, self._time_out
        decode_members(leader)
        limits.admit([job for job in self._jobs if not job.stop])
        for job in sorted(self._jobs, key=_place_in_queue):
            if job.stop:
                self._end(job, job.stop)
                continue
            chronicle.keep_arguments(job)
            try:
                [self.payloads[job.id]] = job.task.arguments.unpack(job.call).args
                self.running.append(job)
            except (WrongArguments, ValueError) as error:
                self._end(job, Cause.RAN, Abort(f"Its payload does not fit the handler: {error}"))

    def conclude(self, error: BaseException | None) -> None:
        """Give each job its share of how the handler ended, and call the handler's callback."""
        call = self.attempt
        if call.error is None and not (call.released or isinstance(error, Ignore)):
            call.error = error
        trace = "".join(traceback.format_exception(call.error)) if call.error is not None else ""
        share = max(MIN_LOG_CHARACTERS, logs.MAX_CHARACTERS // len(self.running))
        log = call.log and logs.Log(call.log.text(share))
        for job in self.running:
            job.log, job.progress = log if job.secret == call.secret else None, call.progress
            job.released, job.expired = call.released, call.expired
            job.retry_in, job.max_retries = call.retry_in, call.max_retries
            job.error, job.began = call.error, call.began
            job.unhandled = error is not None and not (call.reported or isinstance(error, Retry))
            if call.error is None and error is None and job.id not in call.succeeded:
                self._end(job, Cause.RAN, JobFailed("The handler did not return its id"))
            else:
                self._end(job, Cause.RAN, error if call.error is None else call.error, trace)
        if call.context:
            reasons = {self._outcomes[job].reason for job in self.running}
            call.context._fire(next(filter(reasons.__contains__, _WORST_FIRST), ""))

    def _time_out(self) -> None:
        if time_out := self.attempt.time_out:
            time_out()

    def outcomes(self) -> list[Outcome]:
        self._jobs[0].time_out = None
        return [self._outcomes[job] for job in self._jobs]

    def _end(
        self, job: Attempt, cause: Cause, error: BaseException | None = None, trace: str = ""
    ) -> None:
        self._outcomes[job] = end_member(job, cause, error, trace)


_WORST_FIRST = ("failed", "retry", "completed")


def _place_in_queue(job: Attempt) -> tuple[int, int]:
    assert job.record
    return -job.record.priority, job.record.key


def decode_members(leader: Attempt) -> None:
    """A member that cannot join the call goes back, and is dealt with when it comes on its own."""
    for member in leader.members:
        if member.payload is None and not member.stop:
            try:
                decode(member, leader.runtime.tasks)
                fits = (member.name, member.scope) == (leader.name, leader.scope)
                fits &= member.secret <= leader.secret
                fits &= not timing.has_expired(member.message.headers)
            except Exception:
                fits = False
            member.stop = None if fits else Cause.SKIPPED


def end_member(job: Attempt, cause: Cause, error: BaseException | None, trace: str) -> Outcome:
    """Celery's tracer knows only of the call, so each job's result is recorded here."""
    outcome = decide(job, cause, error, trace)
    token = current_attempt.set(job)
    try:
        _record_result(job, outcome, error)
    except Exception:
        logger.exception("The result backend did not take the result of %s", job.id)
    finally:
        current_attempt.reset(token)
    if outcome.reason == "failed":
        hooks.call_failed(job, outcome)
    return with_writes(job, outcome)


def _record_result(job: Attempt, outcome: Outcome, error: BaseException | None) -> None:
    task, reason = job.task, outcome.reason
    if reason in ("retry", "failed"):
        if not job.ignores_result or task.store_errors_even_if_ignored:
            mark = task.backend.mark_as_retry if reason == "retry" else task.backend.mark_as_failure
            mark(job.id, job.error)
    elif job.ignores_result:
        return
    elif reason == "completed" and error is None:
        task.backend.mark_as_done(job.id, None)
    elif reason == "dropped" and job.stop:
        task.backend.mark_as_revoked(job.id, limits.REVOKED_AS[job.stop])
