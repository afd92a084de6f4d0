"""SQLAlchemy's sessions. Importing this module starts watching every `Session`."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from sqlalchemy import event
from sqlalchemy.engine import Connection
from sqlalchemy.orm import Session
from sqlalchemy.orm import session as session_module
from sqlalchemy.util import ScopedRegistry, ThreadLocalRegistry

from celery_jobs.errors import ConfigurationError
from celery_jobs.integrations import caller
from celery_jobs.integrations import sqlalchemy_core as core
from celery_jobs.integrations.statements import tick
from celery_jobs.integrations.transaction import (
    Transaction,
    Waiting,
)
from celery_jobs.publish.held import COMMIT_FAILED, NOT_COMMITTED, ROLLED_BACK, HeldJobs
from celery_jobs.publish.transactions import Candidate, Rank, awaiting_task

_COLLECTIONS = attrgetter("identity_map", "_new", "_deleted")


class _DropOnly(HeldJobs):
    """Jobs that a session can still drop, though it is an outer transaction that sends them."""

    def __init__(self, jobs: HeldJobs) -> None:
        super().__init__(lambda: None, ())
        self._jobs = jobs

    def drop(self, reason: str) -> None:
        self._jobs.drop(reason)


class SessionTransaction(Transaction):
    def __init__(self, session: Session, explicit: bool) -> None:
        super().__init__(session, explicit)
        self.began = tick()
        #: The transactions that it has begun on connections.
        self.connections: list[core.ConnectionTransaction] = []
        #: A connection's transaction that it has joined, and that its own commit does not end.
        self.outer: core.ConnectionTransaction | None = None
        self.committed = self.rolled_back = False
        #: Whether it had unflushed changes as a job was dispatched, and as it was rolled back.
        self.dispatched_unflushed = self.discarded_unflushed = False
        self.has_unflushed: Callable[[], bool] = bool
        #: Only its replacement shows that the session was closed between two transactions.
        self.identity_map = ref(session.identity_map)

    def needs_commit(self) -> bool:
        if self.committed:
            return False
        if self.savepoints or self.discarded_unflushed or self.has_unflushed():
            return True
        if self.outer:  # What it has flushed is the outer transaction's to commit.
            return self.explicit and self.rolled_back
        if self._autocommits():
            return False
        return (
            self.explicit
            or self.dispatched_unflushed
            or any(one.needs_commit() for one in self.connections)
        )

    def is_session_in_use(self) -> bool:
        return (
            session := self.holder()
        ) is not None and self.identity_map() is session.identity_map

    def _autocommits(self) -> bool:
        return bool(self.connections) and all(one.autocommits for one in self.connections)

    def candidate(self) -> Candidate | None:
        if (session := self.holder()) is None:
            return None
        self.has_unflushed = _unflushed_changes(session)
        for one in self.connections:
            if one.is_open() and (connection := one.holder()) is not None:
                one.check_autocommit(connection)
        if not (self.outer or self.connections) and _is_in_outer_transaction(session):
            self.join(session.bind)
        if self.outer and not self.outer.is_open():
            self.outer = None
        outer = self.outer and self.outer.candidate()
        if self.needs_commit() or (outer and (self.explicit or outer.rank is Rank.WRITING)):
            rank = Rank.WRITING
        elif self._autocommits() or self.follows_commit():
            return None
        else:
            rank = Rank.READING_SESSION
        return Candidate(rank, "session", self.hold, self.outer or self)

    def join(self, connection: Connection) -> None:
        outer = core.transaction_of(connection)
        if outer is not self.outer and not outer.check_autocommit(connection):
            core.observe_commits(connection)
            self.outer, outer.session = outer, ref(self)
            if self.waiting:
                waiting, self.waiting = self.waiting, []
                self.add(waiting)
                outer.waiting.sort(key=lambda one: one.tick)

    def add(self, waiting: list[Waiting]) -> None:
        self.dispatched_unflushed |= not self.savepoints and self.has_unflushed()
        if self.outer:
            self.outer.add(waiting)
            waiting = [one._replace(jobs=_DropOnly(one.jobs)) for one in waiting]
        super().add(waiting)

    def finish(self) -> None:
        if any(one.aborted or (one.committing and not self.committed) for one in self.connections):
            reason = COMMIT_FAILED
        elif self.needs_commit():
            reason = ROLLED_BACK if self.rolled_back else NOT_COMMITTED
        elif self.rolled_back and not (self.saw_commit or self.outer or self._autocommits()):
            reason = ROLLED_BACK
        else:
            reason = None
        self.has_unflushed = bool  # Lets go of the session's objects.
        self.end(reason)


def _unflushed_changes(session: Session) -> Callable[[], bool]:
    """`close()` swaps these collections for empty ones before any event, and `delete()` has no
    event at all. The old collections still show what was discarded."""
    identity_map, new, deleted = _COLLECTIONS(session)
    return lambda: bool(new or deleted or any(map(_has_net_changes, identity_map._modified)))


def _has_net_changes(state: Any) -> bool:
    """An attribute that was set to the value that it had leaves nothing to flush."""
    return any(attribute.history.has_changes() for attribute in state.attrs)


def _is_in_outer_transaction(session: Session) -> bool:
    return isinstance(session.bind, Connection) and session.bind.in_transaction()


#: The latest outermost transaction of each session.
_transactions: WeakKeyDictionary[Session, SessionTransaction] = WeakKeyDictionary(
    (session, SessionTransaction(session, explicit=True))  # It may have written.
    for session in list(session_module._sessions.values())
    if session.in_transaction()
)
#: Those that were open before this module was, on whatever thread.
_unseen = list(_transactions.values())


def _session(holder: Any) -> Any:
    if isinstance(getattr(holder, "registry", None), ScopedRegistry):
        holder = _scoped_for_adispatch(holder) if awaiting_task.get() else holder()
    return getattr(holder, "sync_session", holder)


def _scoped_for_adispatch(scoped: Any) -> Any:
    if not isinstance(scoped.registry, ThreadLocalRegistry):
        with suppress(RuntimeError):  # Raised by a scope that is the current asyncio task.
            return scoped()
    raise ConfigurationError(
        "adispatch runs on another thread, outside this scoped session's scope; pass the session "
        "itself, as in after_commit=Session()"
    )


def owns(holder: Any) -> bool:
    return isinstance(_session(holder), Session)


def candidate(holder: Any) -> Candidate | None:
    session = _session(holder)
    if not session.in_transaction():
        previous = _transactions.get(session)
        if previous and previous.committed and previous.follows_commit():
            return core.candidate(session.bind) if _is_in_outer_transaction(session) else None
        session.begin()  # Or its rollback() and close() would have no event.
        _transactions[session].explicit = False
    return _transactions[session].candidate()


def candidates() -> list[Candidate]:
    if any(one.is_open() for one in _unseen) and not caller.open_transactions(Transaction):
        raise ConfigurationError(
            "A SQLAlchemy transaction began before install(), so it is unclear whose it is; pass "
            "after_commit=session, or call install() earlier"
        )
    rivalled = (one for one in caller.open_transactions(SessionTransaction) if one.has_rival())
    if any((offer := one.candidate()) and offer.rank is Rank.WRITING for one in rivalled):
        raise ConfigurationError(
            "One session has just committed while another transaction is open, and "
            "after_commit=True could mean either; pass after_commit=session"
        )
    found = caller.open_transactions(SessionTransaction)
    return [offer for one in found if (offer := one.candidate())]


def driver_connection(holder: Any) -> Any:
    return core.driver_connection(_session(holder).connection())


@event.listens_for(Session, "after_transaction_create", insert=True)
def _on_create(session: Session, created: Any) -> None:
    transaction = _transactions.get(session)
    if created.parent is None or transaction is None:
        previous = transaction
        # A savepoint that has to begin a transaction around itself also reports BEGIN.
        explicit = created.origin.name != "AUTOBEGIN" and not core.called_by("begin_nested")
        transaction = SessionTransaction(session, explicit)
        _transactions[session] = transaction
        if previous and previous.committed and previous.identity_map() is session.identity_map:
            transaction.follows_commit_in = previous.follows_commit_in
    if created.nested:  # It sends no SAVEPOINT until it needs a connection.
        transaction.savepoints[id(created)] = tick()
    caller.note_use(transaction)


@event.listens_for(Session, "after_begin", insert=True)
def _on_connect(session: Session, begun: Any, connection: Connection) -> None:
    if begun.parent is not None or (transaction := _transactions.get(session)) is None:
        return
    theirs = core.transaction_of(connection)
    theirs.session = ref(transaction)
    if theirs.of_session or theirs.check_autocommit(connection):
        transaction.connections.append(theirs)
        return
    transaction.join(connection)
    name, made = next(reversed(theirs.savepoints.items()), (None, 0))
    theirs.session_savepoint = str(name) if made > transaction.began else None


@event.listens_for(Session, "transient_to_pending")
def _on_add(session: Session, instance: Any) -> None:
    if transaction := _transactions.get(session):
        caller.note_use(transaction)


@event.listens_for(Session, "after_commit", insert=True)
def _on_commit(session: Session) -> None:
    if (transaction := _transactions.get(session)) is None:
        return
    if savepoint := session.get_nested_transaction():
        transaction.savepoints.pop(id(savepoint), None)
    else:
        transaction.committed = True
        transaction.follows_commit_in = (caller.celery_task_id(),)
        if any(one.first_write is not None for one in transaction.connections):
            for other in set(caller.open_transactions(SessionTransaction)) - {transaction}:
                other.has_rival = transaction.is_session_in_use


@event.listens_for(Session, "after_rollback", insert=True)
def _on_rollback(session: Session) -> None:
    if (transaction := _transactions.get(session)) and not session.in_nested_transaction():
        transaction.rolled_back = True
        transaction.discarded_unflushed = _unflushed_changes(session)()


@event.listens_for(Session, "after_transaction_end", insert=True)
def _on_end(session: Session, ended: Any) -> None:
    if (transaction := _transactions.get(session)) is None:
        return
    if ended.parent is None:
        transaction.finish()
    elif made := transaction.savepoints.pop(id(ended), None):
        transaction.roll_back_to(made)
