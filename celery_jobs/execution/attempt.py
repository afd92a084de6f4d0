"""`Attempt`: the one object for a claimed job, from its claim to its outcome."""

import logging
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, Protocol
from uuid import uuid4

from celery import current_task
from msgspec import Struct

from celery_jobs.attempt_errors import Progress
from celery_jobs.definition.arguments.parameters import PACKING, Call, Packing
from celery_jobs.definition.retries import is_job
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import Contention, QueueUnavailable
from celery_jobs.execution.logs import Log
from celery_jobs.flow import engine
from celery_jobs.flow.names import Scope
from celery_jobs.runtime import current_runtime
from celery_jobs.storage import Change, Claim, FullStorage, NewJob, Outcome, Record, Storage, Value

logger = logging.getLogger(__name__)

OUTAGE_PAUSE_SECONDS = 0.5
RECEIPT_SECONDS = 3600
NO_CLAIM = Claim(0, "")


class Cause(Enum):
    """What ended an attempt. `outcome.decide` turns it into the job's outcome."""

    #: Celery's tracer ran the task, which returned or raised.
    RAN = auto()
    #: Its process died, a hard time limit passed, or an exception escaped the tracer.
    CRASHED = auto()
    #: Its message cannot be decoded, or names no task that the worker has.
    UNREADABLE = auto()
    #: The storage refused the write of its outcome.
    UNSTORABLE = auto()
    CANCELLED = auto()
    DUPLICATE = auto()
    EXPIRED = auto()
    #: It was stopped through no fault of its own, as by a cold shutdown.
    INTERRUPTED = auto()
    #: It goes back unstarted: its queue is paused, say, or its claim was lost.
    SKIPPED = auto()
    #: A flow rule has put it back in the storage to wait.
    BLOCKED = auto()


class Holder(Protocol):
    """The part of the worker that an attempt belongs to, and that takes its outcome."""

    def before_start(self, attempt: Attempt) -> None:
        """Set `attempt.stop` if the job must not start after all."""

    def note_start(self, attempt: Attempt) -> None: ...

    def recover_reports(self, attempt: Attempt) -> None:
        """Give it the log and the progress that it has shared from another process."""

    def finish(self, attempt: Attempt, outcomes: Sequence[Outcome]) -> None:
        """Take the outcome of the attempt, and those of its `members`."""


class Attempt(Struct, eq=False):
    id: Any
    name: Any = None
    #: None for a plain task from a stock broker, and in eager mode.
    record: Record | None = None
    #: The errors of the attempts before it.
    past_errors: str = ""
    runtime: Any = None
    #: These two are None in a prefork child, which gets a copy of the attempt.
    holder: Holder | None = None
    message: Any = None
    claim: Claim = NO_CLAIM
    #: The worker's name, and how far the storage's clock is ahead of the worker's.
    worker: str = ""
    clock_offset: float = 0.0
    #: Whether it gets an entry in history if it ends its job.
    keeps_history: bool = False
    #: For a task from a stock broker, which has no record to say so.
    queue: str = ""
    retries: int = 0

    # From its message

    task: Any = None
    #: Whether that task is a Job, and its flow rules.
    is_job: bool = False
    rules: Any = None
    #: True for a Job of one attempt, and for a plain task that is acknowledged early.
    runs_once: bool = False
    is_bulk: bool = False
    #: Its args, kwargs and canvas. None until the message has been decoded.
    payload: Any = None
    #: Whether its result, its errors and the tasks that it sends are to be encrypted.
    secret: bool = False
    #: Whether its arguments, its result and its log are kept.
    keeps_contents: bool = False
    #: The bytes of its arguments and canvas, and the id of the task that sent it.
    size: int = 0
    parent_id: str = ""
    #: Whether it came in an envelope that holds no copy of its headers.
    unsealed_headers: bool = False
    eta: str | None = None
    scope: Scope = ()
    ignores_result: bool = False
    #: Whether its sender did not know its flow rules, so that the worker has to apply them.
    is_late: bool = False

    # Before it starts

    #: The other jobs of the bulk call that this one leads.
    members: Sequence[Attempt] = ()
    #: Set by `process(force=True)`.
    is_forced: bool = False
    #: Celery's `Request`, from the announcement of its arrival until it starts.
    celery_request: Any = None
    #: Whether its places under its limits were taken in advance.
    is_admitted: bool = False
    #: Whether the storage has to record its start first.
    records_start: bool = False
    #: A prefork child that gets it later than this, by the monotonic clock, checks the claim.
    start_by: float = 0.0
    #: The time limits for which it sets an alarm. A pool's signal is late while the storage stalls.
    alarms: Literal["none", "soft", "both"] = "none"
    #: Why it does not run.
    stop: Cause | None = None

    # While it runs

    eager: bool = False
    is_running: bool = False
    #: When the tracer was called, by the monotonic clock.
    began: float = 0.0
    #: While it runs: the key under which Celery keeps its `current_task`.
    stack_key: object = None
    #: Whether the soft time limit has been raised in it.
    is_overdue: bool = False
    #: Cancels the job's coroutine at its soft time limit. Any thread may call it.
    time_out: Callable[[], object] | None = None
    #: Runs calls on the thread that is waiting for the job's coroutine, if there is one.
    own_thread: Executor | None = None
    #: Whether the tracer has called the task.
    is_called: bool = False
    #: Celery's `self.request`. It is set as a Job's own code begins.
    request: Any = None
    #: Its `JobContext`, once someone has asked for it.
    context: Any = None
    #: How to read its arguments, and those arguments as they came.
    packing: Packing | None = None
    packed: Call | None = None
    #: What a Job returned, which Celery passes to the next step of its canvas.
    result: Any = None
    #: Its arguments as history keeps them, and what its task returned.
    arguments: bytes = b""
    returned: Any = None
    #: The results of the tasks that it has sent.
    children: Sequence[Any] = ()
    #: Its log once it has a line, its progress, and what of these `live` has last shared.
    log: Log | None = None
    progress: Progress | None = None
    shared: object = None
    #: The wait before the next attempt, once `Job.retry` or `Release` has asked for one.
    retry_in: float | None = None
    #: The `max_retries` that a bulk handler passed to `Job.retry`.
    max_retries: int | None = None
    #: The message for the next attempt, where `Job.retry` changed it.
    replacement: NewJob | None = None
    #: Whether it asked to go back in the queue with no attempt spent.
    released: bool = False
    expired: bool = False
    #: What ended it, as raised: Celery swaps an exception that it cannot pickle for another.
    error: BaseException | None = None
    #: Whether the job's code let that error escape, which is what `max_exceptions` counts.
    unhandled: bool = False
    #: Whether the job reported its failure by a return value, so that `error` is made up.
    reported: bool = False
    #: An exception that `Job.retry` has given up on, and that autoretry must not try again.
    given_up: BaseException | None = None
    #: Called with the tracer's state and value, ahead of the receivers of `task_postrun`.
    before_postrun: Callable[[str | None, Any], None] | None = None
    #: For a bulk Job: the ids that its handler says succeeded.
    succeeded: Container[str] = ()

    # As it ends

    #: True while Celery sends what follows the task and records its result.
    is_ending: bool = False
    #: What is stored in one write with the outcome. Values are by name.
    follow_ups: list[NewJob] = []
    values: dict[str, Value] = {}
    #: Whether it has stored a state of its own while running, as `update_state` does.
    has_stored_state: bool = False
    has_joined_chord: bool = False
    #: Whether Celery made up for a plain task's crash: it sent the task again, or found its result.
    is_recovered: bool = False
    is_finished: bool = False

    @classmethod
    def of(cls, record: Record, runtime: Any = None, holder: Holder | None = None) -> Attempt:
        return cls(
            record.id, record.name, record, record.errors, runtime, holder, None, record.claim
        )

    def assign(self, task: Any) -> None:
        self.task = task
        if is_job(task):
            self.is_job, self.rules, self.runs_once = True, task.flow_rules, task.max_attempts == 1
            self.is_bulk = bool(self.rules and self.rules.bulk_size) and not self.eager
        elif task is not None:
            self.runs_once = not task.acks_late

    @property
    def attempts(self) -> int:
        """How many attempts have ended before this one."""
        if self.record:
            return self.record.attempts
        return int(self.request.retries) if self.request else self.retries

    @property
    def keyring(self) -> Keyring | None:
        """What to encrypt its traces with."""
        return self.runtime.settings.keyring if self.secret and self.runtime else None

    @property
    def call(self) -> Call:
        args, kwargs, canvas = self.payload
        return Call(args, kwargs, canvas.get(PACKING))

    def is_followed_by(self, task_id: str) -> bool:
        """Whether a job that is being sent now is this one's successor: a chain's next step, a
        callback, a chord's body, or a plain task's retry."""
        if self.eager or self.is_finished or not (self.record or self.is_running):
            return False
        if self.is_ending:  # An errback that Celery calls in place is the user's own code.
            return not (current_task and current_task.request.called_directly)
        return task_id == self.id and not self.is_job

    def add_follow_up(self, job: NewJob) -> None:
        if self.record:
            self.follow_ups.append(job)
        else:  # A plain task from a stock broker has no claim to store it under.
            outlast_outage(partial(_store_once, self.runtime.storage, job, f"sent:{uuid4()}"))

    @property
    def takes_values(self) -> bool:
        """Whether what the result backend writes now is stored with the outcome."""
        return self.is_ending and self.record is not None and not self.is_finished

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        """Hand the outcomes to the holder. Only the first call counts."""
        if self.holder and not self.is_finished:
            self.is_finished = True
            self.holder.finish(self, outcomes)

    def __repr__(self) -> str:
        return f"<{self.name}[{self.id}]>"

    def __reduce__(self) -> tuple[Any, ...]:
        """For a prefork child. If it gets the decoded payload, it does not need the message."""
        record = self.record
        if record and self.payload:
            record = record._replace(message=b"")
        fields = {name: value for name in _COPIED if (value := getattr(self, name))}
        return _copy_in_child, (self.id, self.name, record, fields)


_COPIED = (
    *("past_errors", "payload", "secret", "unsealed_headers", "scope", "ignores_result", "is_late"),
    *("members", "is_forced", "records_start", "start_by", "stop"),
    *("worker", "clock_offset", "keeps_history", "queue", "retries", "keeps_contents", "size"),
    "parent_id",
)


def _copy_in_child(id: Any, name: str, record: Record | None, fields: dict[str, Any]) -> Attempt:
    attempt = Attempt(id, name, record, runtime=current_runtime(), **fields)
    attempt.claim = record.claim if record else NO_CLAIM
    attempt.alarms = "soft"
    attempt.records_start |= 0 < attempt.start_by < time.monotonic()
    attempt.assign(attempt.runtime.tasks.get(name))
    return attempt


def _store_once(storage: Storage, job: NewJob, receipt: str) -> None:
    """Safe to repeat after a write that timed out, and may have been applied."""
    if not isinstance(storage, FullStorage):
        storage.push([job])
    elif job.locks:  # A unique or debounced job, which its rule keeps from being stored twice.
        engine.store(storage, [job])
    else:
        storage.commit(
            Change({receipt: None}, values={receipt: (b"1", RECEIPT_SECONDS)}, jobs=[job])
        )


current_attempt: ContextVar[Attempt | None] = ContextVar("celery_jobs.attempt", default=None)


def outlast_outage[T](operation: Callable[[], T]) -> T:
    """Repeat until the storage answers: its outage is no reason to fail a job."""
    warned = False
    while True:
        try:
            return operation()
        except Contention:
            pass
        except QueueUnavailable as error:
            if not warned:
                logger.warning("A job is waiting for the storage: %s", error)
                warned = True
            time.sleep(OUTAGE_PAUSE_SECONDS)


def wait_if_running[T](operation: Callable[[], T]) -> T:
    """A running job waits for the storage. A web request or a worker's event loop must not."""
    attempt = current_attempt.get()
    return outlast_outage(operation) if attempt and attempt.is_running else operation()
