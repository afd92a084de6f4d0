"""One message in a worker's hands, and where its ending goes."""

from typing import Any

from celery_jobs.job import Job
from celery_jobs.lifecycle import history
from celery_jobs.lifecycle.finish import Ending, outcome_of
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim
from celery_jobs.transport.message import StoredMessage


class Delivery:
    """A message that the storage does not hold. Celery acknowledges it by its own rules."""

    #: Whether its result and errors are to be encrypted.
    secret = False
    #: Whether Celery has made a request of it.
    accepted = False
    ended = False
    #: Whether Celery asked to have it back in the queue.
    requeue = False
    #: Whether its last attempt began and was never heard of again.
    interrupted = False
    history = ""
    attempts = 0
    eta: str | None = None
    task: Any = None

    def __init__(self, message: Any, runtime: Runtime) -> None:
        self.runtime = runtime
        headers = message.headers if isinstance(message.headers, dict) else {}
        self.id: Any = headers.get("id")
        self.name: Any = headers.get("task")

    @staticmethod
    def of(message: Any, runtime: Runtime) -> "Delivery":
        kind = StoredDelivery if isinstance(message, StoredMessage) else Delivery
        return kind(message, runtime)

    def acknowledgers(self, ack: Any, reject: Any) -> tuple[Any, Any]:
        """What Celery's request is to call in place of these."""
        return ack, reject

    def error(self, exc: BaseException, trace: str | None = None) -> str:
        keyring = self.runtime.settings.keyring if self.secret else None
        return history.entry(exc, str(self.id), keyring, trace)

    def hand_over(self) -> Claim | None:
        """Called as it goes to the pool. Returns a claim whose start must be on record first."""
        return None

    def note_start(self) -> None:
        pass

    def hold(self) -> None:
        """Keep back the acknowledgement until `end` has stored the failure."""

    def end(self, ending: Ending) -> None:
        self.ended = True


class StoredDelivery(Delivery):
    """A claimed job. It stays in the storage until its ending is known."""

    def __init__(self, message: StoredMessage, runtime: Runtime) -> None:
        self.runtime, self.job, self.claims = runtime, message.job, message.claims
        job = self.job
        self.id, self.name, self.attempts = job.id, job.name, job.attempts
        self.history, self.interrupted = job.errors, job.started
        self._on_record = False

    def acknowledgers(self, ack: Any, reject: Any) -> tuple[Any, Any]:
        return self._ack, self._reject

    def _ack(self, *_: Any) -> None:
        pass

    def _reject(self, logger: Any, errors: Any, requeue: bool = False) -> None:
        self.requeue = requeue

    @property
    def is_open(self) -> bool:
        return self.job.claim in self.claims.open

    @property
    def _once(self) -> bool:
        return isinstance(self.task, Job) and self.task.max_attempts == 1

    def hand_over(self) -> Claim | None:
        """A write before every start would halve the speed, so a worker's death spends no attempt
        the first time that it hits a job: nobody knows which of its jobs had begun. From then on
        that job's starts are on record, as are all those of a job that may start only once."""
        claim, task = self.job.claim, self.task
        self.claims.pinned.add(claim)
        counted = isinstance(task, Job) or not task.acks_late
        self._on_record = self._once or (counted and self.job.lost > 0)
        return claim if self._on_record or self.claims.is_doubtful(claim) else None

    def note_start(self) -> None:
        # A plain task that is acknowledged early is never run twice; if its worker dies, it fails.
        if not (self.task.acks_late or self._on_record):
            self.claims.note_start(self.job.claim)

    def end(self, ending: Ending) -> None:
        self.ended = True
        plain = not isinstance(self.task, Job)
        once = self._once or (plain and self.task is not None and not self.task.acks_late)
        outcome = outcome_of(self.job, ending, once=once, plain=plain)
        # With its start on record, a job that ended well would count as crashed if we died now.
        self.claims.settle(outcome, urgent=self._on_record)
