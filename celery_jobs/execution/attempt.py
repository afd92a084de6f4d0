"""The attempt that is running on this thread, as the code inside it sees it."""

import logging
import time
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from celery_jobs.definition.arguments.parameters import Call, Packing
from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import NewJob, Record

logger = logging.getLogger(__name__)

T = TypeVar("T")
OUTAGE_PAUSE_SECONDS = 0.5


@dataclass(slots=True, repr=False)
class Attempt:
    id: str
    #: Whether its result, its errors and the tasks it sends are to be encrypted.
    secret: bool = False
    #: The errors of the attempts before it.
    history: str = ""
    #: None for a plain task from a broker, and in eager mode.
    job: Record | None = None
    eager: bool = False
    #: Whether it came in an envelope that holds no copy of its headers.
    unsealed_headers: bool = False
    #: How to read its arguments.
    packing: Packing | None = None

    #: The arguments as they came, once those of the request have been unpacked.
    packed: Call | None = None
    #: Set as a Job's own code begins: its task and Celery's request.
    task: Any = None
    request: Any = None
    #: Its `JobContext`, once someone has asked for it.
    context: Any = None
    #: Whether the Job's own code has returned, and only Celery's follow-up work is left.
    returned: bool = False
    #: What it returned, which Celery passes to the next step of its canvas.
    result: Any = None
    #: The wait before the next attempt, once `Job.retry` has asked for one.
    retry_in: float | None = None
    #: The message for that attempt, where `Job.retry` changed it.
    replacement: NewJob | None = None
    #: Whether that wait comes from `Release`, and so spends no attempt.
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
    #: The jobs that are stored in one write with its outcome.
    follow_ups: list[NewJob] = field(default_factory=list)
    #: For a bulk Job: the ids that its handler says succeeded.
    succeeded: Container[str] = ()

    def is_followed_by(self, task_id: str) -> bool:
        """Whether a job that is being sent now belongs in `follow_ups`."""
        return False


current_attempt: ContextVar[Attempt | None] = ContextVar("celery_jobs.attempt", default=None)


def outlast_outage(operation: Callable[[], T]) -> T:
    """Repeat until the storage answers: its outage is no reason to fail a job."""
    warned = False
    while True:
        try:
            return operation()
        except QueueUnavailable as error:
            if not warned:
                logger.warning("A job is waiting for the storage: %s", error)
                warned = True
            time.sleep(OUTAGE_PAUSE_SECONDS)
