"""The attempt that is running on this thread, as the code inside it sees it."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import NewJob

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
    eager: bool = False

    #: Whether the Job's own code has returned, and only Celery's follow-up work is left.
    returned: bool = False
    #: The wait before the next attempt, once `Job.retry` has asked for one.
    retry_in: float | None = None
    #: The message for that attempt, where `Job.retry` changed it.
    replacement: NewJob | None = None
    #: What ended it, as raised: Celery swaps an exception that it cannot pickle for another.
    error: BaseException | None = None
    #: An exception that `Job.retry` has given up on, and that autoretry must not try again.
    given_up: BaseException | None = None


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
