"""Jobs that are held back until a transaction ends: sent or dropped, once, and never in silence."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from celery_jobs import interruption

logger = logging.getLogger(__name__)

#: How long the garbage collector waits for jobs that it has set free to be stored.
COLLECTOR_WAIT_SECONDS = 1.0

#: Why a job is dropped.
ROLLED_BACK = "its transaction was rolled back"
SAVEPOINT_ROLLED_BACK = "its savepoint was rolled back"
COMMIT_FAILED = "its transaction failed to commit"
NOT_COMMITTED = "its transaction was closed without a commit"
LEFT_OPEN = "its transaction was left open and never committed"


class HeldJobs:
    """Calling this sends the jobs. `names` has the name and id of each, and is read only to log."""

    def __init__(self, send: Callable[[], object], names: Iterable[tuple[str, str]]) -> None:
        self._unsettled, self._names, self._pid = [send], names, os.getpid()

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def __call__(self) -> None:
        if send := self._take():
            send()

    def drop(self, reason: str) -> None:
        if self._take():
            for name, id in self._names:
                logger.warning("%s[%s] was not sent: %s", name, id, reason)

    def _take(self) -> Callable[[], object] | None:
        try:
            send = self._unsettled.pop()  # Atomic, so only one thread gets it.
        except IndexError:
            return None
        # A forked child has a copy of its parent's jobs, which are the parent's to settle.
        return send if self._pid == os.getpid() else None


def send_all(held: Iterable[Callable[[], None]]) -> None:
    """Send in order. An error is raised only after the rest have been tried."""
    with ExitStack() as stack:
        for jobs in reversed(list(held)):
            stack.callback(jobs)


def send_unattended(held: Iterable[HeldJobs]) -> None:
    """Send where no caller could catch an error, and log it instead."""
    send_all(partial(_send_or_log, jobs) for jobs in held)


def _send_or_log(jobs: HeldJobs) -> None:
    try:
        jobs()
    except Exception as error:
        interruption.reraise(error)
        logger.exception("A job that was held back by after_commit could not be sent")


def send_from_finalizer(held: Iterable[HeldJobs]) -> None:
    """Send on another thread: a finalizer may have interrupted one that holds a storage's lock."""
    sender = threading.Thread(target=send_unattended, args=(held,), daemon=False)
    try:
        sender.start()
    except RuntimeError:  # The interpreter is shutting down.
        send_unattended(held)
    else:
        sender.join(COLLECTOR_WAIT_SECONDS)
