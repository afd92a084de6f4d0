"""How a job says that it is to end."""

from datetime import timedelta
from enum import Enum

from celery_jobs import parsing


class JobResult(Enum):
    """Return one of these. Any other value is the job's result."""

    SUCCESS = "success"
    #: Spend the attempt, and retry if any is left.
    FAILED = "failed"
    #: Join the failed jobs now.
    ABORT = "abort"
    #: Drop the job, with no callback.
    EXPIRED = "expired"


class Abort(Exception):
    """Raise it to join the failed jobs now, whatever attempts are left."""


class Release(Exception):
    """Raise it to go back in the queue for `delay` seconds, with no attempt spent."""

    def __init__(self, delay: float | timedelta = 0) -> None:
        self.delay = parsing.seconds("Release's delay", delay)
        super().__init__(self.delay)


class JobFailed(Exception):
    """Stands in the history for a failure that the job reported without raising."""
