"""One message in a worker's hands, and where its ending goes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from celery_jobs import attempt_errors, events
from celery_jobs.execution.outcome import DEFERRED, SKIPPED, Ending, as_failed, outcome_of
from celery_jobs.flow.engine import Finished
from celery_jobs.flow.names import Scope
from celery_jobs.flow.rules import Rules
from celery_jobs.job import Job
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob, Record
from celery_jobs.worker.claims import Claims


class Delivery:
    #: Whether its result and errors are to be encrypted.
    secret = False
    #: Whether it came in an envelope that holds no copy of its headers.
    unsealed_headers = False
    #: Whether Celery has made a request of it.
    accepted = False
    ended = False
    #: Whether Celery asked to have it back in the queue.
    requeue = False
    history = ""
    eta: str | None = None
    task: Any = None
    #: Whether that task is a Job, and its flow rules.
    is_job = False
    rules: Rules | None = None
    #: Whether it may never start twice: a Job of one attempt, or a task that is acknowledged early.
    runs_once = False
    #: Its args, kwargs and canvas, once the intake has read them.
    payload: Any = None
    #: The values of its `jobs_scope_headers`. Set for a Job with flow rules.
    scope: Scope = ()
    #: None where the storage does not hold it.
    job: Record | None = None

    runtime: Runtime
    id: Any
    name: Any

    def assign(self, task: Any) -> None:
        self.task, self.is_job = task, isinstance(task, Job)
        if self.is_job:
            self.rules, self.runs_once = task.flow_rules, task.max_attempts == 1
        else:
            self.runs_once = not task.acks_late

    def acknowledgers(self, ack: Any, reject: Any) -> tuple[Any, Any]:
        """What Celery's request is to call in place of these."""
        raise NotImplementedError

    def error(self, exc: BaseException, trace: str | None = None, unhandled: bool = False) -> str:
        keyring = self.runtime.settings.keyring if self.secret else None
        return attempt_errors.entry(exc, str(self.id), keyring, trace, unhandled=unhandled)

    def hand_over(self) -> None:
        """It is going to the pool."""

    def note_start(self) -> None:
        """The pool has taken it on."""

    def hold(self) -> None:
        """Keep back its acknowledgement until `end`."""

    def end(self, ending: Ending, seconds: float | None = None) -> None:
        raise NotImplementedError


class BrokerDelivery(Delivery):
    """A plain task from a stock broker. Celery acknowledges it by its own rules."""

    _holding = False
    _held: Any = None

    def __init__(self, message: Any, runtime: Runtime, keeper: Any) -> None:
        """`keeper` stores what comes from the broker. It is None where there is no storage."""
        self.runtime, self._message, self.keeper = runtime, message, keeper
        self._arrived = message.content_type, message.content_encoding, message.body
        headers = message.headers if isinstance(message.headers, dict) else {}
        self.id, self.name = headers.get("id"), headers.get("task")

    def new_job(self) -> Any:
        """The message as it arrived, for the storage."""
        kind, encoding, body = self._arrived
        wire = Message.of(self._message, body)._replace(
            content_type=kind, content_encoding=encoding
        )
        job = self.keeper.job_for(wire, self._message, self.id, self.name)
        return job._replace(errors=self.history or job.errors)

    def acknowledgers(self, ack: Any, reject: Any) -> tuple[Any, Any]:
        return partial(self._answer, ack), partial(self._answer, reject)

    def _answer(self, answer: Any, logger: Any, errors: Any, *requeue: bool) -> None:
        self.requeue = any(requeue)
        if self._holding:
            self._held = partial(answer, logger, errors, *requeue)
        else:
            answer(logger, errors, *requeue)

    def hold(self) -> None:
        self._holding = True

    def end(self, ending: Ending, seconds: float | None = None) -> None:
        self.ended = True
        try:
            if self.keeper and ending.kind in ("failed", "refused"):
                job, ran = self.new_job(), ending.kind == "failed"
                errors = attempt_errors.extend(job.errors, ending.error)
                failed = as_failed(job, job.attempts + ran, errors, prunable=ran)
                if ran:
                    self.keeper.keep_failure(failed)
                else:
                    self.keeper.adopt(self._message, failed)
        finally:
            held, self._held, self._holding = self._held, None, False
            if held:
                held()
        if self.keeper:
            self.keeper.on_broker_end()


class StoredDelivery(Delivery):
    """A claimed job. It stays in the storage until its ending is known."""

    job: Record
    #: The other jobs of the bulk call that this one leads.
    followers: Sequence["StoredDelivery"] = ()
    #: Set by `process(force=True)`.
    forced = False
    #: Whether its sender did not know its flow rules.
    late = False
    ignores_result: bool | None = None

    def __init__(self, job: Record, claims: Claims, runtime: Runtime) -> None:
        self.job, self.claims, self.runtime = job, claims, runtime
        self.id, self.name, self.history, self.claim = job.id, job.name, job.errors, job.claim

    def acknowledgers(self, ack: Any, reject: Any) -> tuple[Any, Any]:
        return self._ack, self._reject

    def _ack(self, *_: Any) -> None:
        pass

    def _reject(self, logger: Any, errors: Any, requeue: bool = False) -> None:
        self.requeue = requeue

    @property
    def is_open(self) -> bool:
        return self.claim in self.claims.open

    @property
    def start_goes_on_record(self) -> bool:
        """A write before every start would halve the speed, so a worker's death spends no attempt
        the first time that it hits a job: nobody knows which of its jobs had begun. From then on
        that job's starts are on record, as are all those of a job that may start only once."""
        if self.job.lost:
            return self.is_job or self.runs_once
        return self.is_job and self.runs_once

    def hand_over(self) -> None:
        self.claims.pinned.add(self.claim)
        for follower in self.followers:
            follower.hand_over()

    def note_start(self) -> None:
        if self.job.line:
            self.claims.fronts.pop(self.claim, None)
        # A plain task that is acknowledged early is never run twice; if its worker dies, it fails.
        if not self.task.acks_late:
            self.claims.note_start(self.claim)

    def end(self, ending: Ending, seconds: float | None = None) -> None:
        members = ending.members or {}
        for follower in self.followers:
            default = DEFERRED if ending.kind == "deferred" else SKIPPED
            follower._settle(members.get(follower.job.key, default))
        self._settle(members.get(self.job.key, ending))
        # With its start on record, a job that ended well would count as crashed if we died now.
        if self.start_goes_on_record and ending.kind != "deferred":
            self.claims.try_flush()
        event_publisher = self.runtime.event_publisher
        if not (self.claims.down or ending.kind in ("deferred", "skipped")) and (
            events.job_completed.receivers
            or events.job_failed.receivers
            or event_publisher.is_listening()
        ):
            for one in (self, *self.followers):
                one._announce(members.get(one.job.key, ending if one is self else SKIPPED), seconds)

    def _settle(self, ending: Ending) -> None:
        self.ended = True
        job, claims, kind = self.job, self.claims, ending.kind
        if kind == "parked":
            claims.forget(self.claim)
            return
        if kind == "released" and not self.is_job:
            # As a broker would, say that it has been here before.
            message = Message.unpack(job.message).redelivered().pack()
            ending = ending._replace(replacement=NewJob(*job[1:5], message))
        outcome = outcome_of(job, ending, once=self.runs_once, plain=not self.is_job)
        tied, admitted = None, kind == "completed"
        may_hold = self.rules and self.rules.takes_locks  # Since it was claimed.
        if job.ties or may_hold or (job.line and not admitted):
            tied = Finished(job, outcome, ending.fate, admitted)
        if kind not in ("skipped", "deferred"):
            claims.stats.ended(job.queue, kind)
            claims.processed[job.queue] += 1
        claims.settle(outcome, tied)

    def _announce(self, ending: Ending, seconds: float | None) -> None:
        job, event_publisher = self.job, self.runtime.event_publisher
        fields: dict[str, Any] = {"id": job.id, "name": job.name, "queue": job.queue}
        if ending.kind == "completed":
            signal, fields["duration_ms"] = events.job_completed, round((seconds or 0) * 1000, 3)
        elif ending.kind in ("retry", "failed", "refused"):
            signal, attempts = events.job_failed, job.attempts + (ending.kind != "refused")
            fields |= {
                "error": ending.error,
                "will_retry": ending.kind == "retry",
                "attempts": attempts,
            }
        else:
            return
        if (self.task is None or self.is_job) and event_publisher.wants(signal):
            self.claims.try_flush()  # Whoever hears of it may look the job up at once.
            event_publisher.send(
                signal, self.task, lambda: {**fields, "pending": event_publisher.pending(job.queue)}
            )
