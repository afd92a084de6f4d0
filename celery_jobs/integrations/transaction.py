"""A SQLAlchemy transaction with the jobs that wait for it, and what becomes of them if it never
ends: at the end of a Celery task, on garbage collection, and at exit."""

import atexit
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from celery import signals

from celery_jobs.integrations import caller
from celery_jobs.integrations.statements import tick
from celery_jobs.publish.held import (
    LEFT_OPEN,
    SAVEPOINT_ROLLED_BACK,
    HeldJobs,
    send_all,
    send_from_finalizer,
    send_unattended,
)

Send = Callable[[Iterable[HeldJobs]], None]


class Waiting(NamedTuple):
    jobs: HeldJobs
    tick: int
    celery_task_id: str | None


class Transaction:
    """An outermost transaction. It refers weakly to its holder: the session or connection."""

    def __init__(self, holder: Any, explicit: bool) -> None:
        self.holder = weakref.ref(holder)
        self.explicit = explicit
        self.ended = False
        #: Once it has ended: why its jobs were dropped, or None if they were sent.
        self.drop_reason: str | None = None
        #: Whether another transaction of the same caller committed changes while this was open.
        self.saw_commit = False
        #: The Celery task, or None, in which its holder's previous transaction committed.
        self.follows_commit_in: tuple[str | None] | None = None
        self.used_by: str | None = None
        self.has_rival: Callable[[], bool] = bool
        #: In order of their ticks.
        self.waiting: list[Waiting] = []
        #: The tick at which each savepoint was made.
        self.savepoints: dict[object, int] = {}

    def is_open(self) -> bool:
        return not self.ended and self.holder() is not None

    def needs_commit(self) -> bool:
        """False if nothing would be lost without one, as when it began by itself and only read."""
        raise NotImplementedError

    def follows_commit(self) -> bool:
        """A commit by an earlier Celery task, on a session that outlives it, does not count."""
        return self.follows_commit_in == (caller.celery_task_id(),)

    def hold(self, jobs: HeldJobs) -> None:
        self.add([Waiting(jobs, tick(), caller.celery_task_id())])

    def add(self, waiting: list[Waiting]) -> None:
        if self not in _unsettled and (holder := self.holder()) is not None:
            _watch_celery()
            _unsettled[self] = weakref.finalize(holder, self.abandon, send_from_finalizer)
            _unsettled[self].atexit = False
        self.waiting += waiting
        if self.ended:  # While the jobs were being prepared.
            self.end(self.drop_reason)

    def roll_back_to(self, savepoint_tick: int) -> None:
        while self.waiting and self.waiting[-1].tick > savepoint_tick:
            self.waiting.pop().jobs.drop(SAVEPOINT_ROLLED_BACK)

    def end(self, drop_reason: str | None, send: Send = send_all) -> None:
        self.drop_reason, self.ended = drop_reason, True
        if finalizer := _unsettled.pop(self, None):
            finalizer.detach()
        waiting, self.waiting = self.waiting, []
        if drop_reason:
            for one in waiting:
                one.jobs.drop(drop_reason)
        elif waiting:
            send([one.jobs for one in waiting])

    def abandon(self, send: Send) -> None:
        self.end(LEFT_OPEN if self.needs_commit() else None, send)


def note_commit() -> None:
    """Changes were committed. A job that is dispatched next is presumably about them, so a
    rollback of a transaction that has only read must not drop it."""
    for other in caller.open_transactions(Transaction):
        other.saw_commit = True


#: The transactions that jobs wait for.
_unsettled: dict[Transaction, weakref.finalize[Any, Any]] = {}


@cache
def _watch_celery() -> None:
    """Connect the receivers at first use, not at import: a receiver slows down every task."""
    signals.task_postrun.connect(_after_task, weak=False)
    signals.worker_process_shutdown.connect(_at_exit, weak=False)  # It ends without `atexit`.


def _after_task(task_id: str, **_: Any) -> None:
    for transaction in list(_unsettled):
        ours = [one.jobs for one in transaction.waiting if one.celery_task_id == task_id]
        if ours and not transaction.needs_commit():
            transaction.waiting = [o for o in transaction.waiting if o.celery_task_id != task_id]
            send_unattended(ours)


@atexit.register
def _at_exit(**_: Any) -> None:
    for transaction in list(_unsettled):
        transaction.abandon(send_unattended)
