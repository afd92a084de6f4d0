"""SQLAlchemy's connections. Importing this module starts watching every `Engine`."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

from sqlalchemy import event
from sqlalchemy.engine import Connection, Engine

from celery_jobs.integrations import caller, statements
from celery_jobs.integrations.transaction import (
    Transaction,
    note_commit,
)
from celery_jobs.publish.held import COMMIT_FAILED, NOT_COMMITTED, ROLLED_BACK
from celery_jobs.publish.transactions import Candidate, Rank

#: How far above a listener SQLAlchemy's method that caused the event can be.
CALLER_FRAMES = 11


class ConnectionTransaction(Transaction):
    def __init__(self, connection: Connection, explicit: bool, of_session: bool = False) -> None:
        super().__init__(connection, explicit)
        #: Whether a session began it, and so will end it.
        self.of_session = of_session
        self.session: ref[Transaction] | None = None
        #: The savepoint that stands for the transaction of a session that has joined it.
        self.session_savepoint: str | None = None
        #: The ticks of its first write that a rollback would undo, and of its last.
        self.first_write: int | None = None
        self.last_write = 0
        self.autocommits = False
        #: Whether a BEGIN statement has switched the driver's autocommit mode off for now.
        self.sent_begin = False
        self.had_error = False
        #: Whether the database will answer its COMMIT with a rollback.
        self.aborted = False
        self.committing = False

    def is_open(self) -> bool:
        connection = self.holder()
        return not self.ended and connection is not None and connection.in_transaction()

    def needs_commit(self) -> bool:
        if self.first_write is not None or (self.explicit and not self.autocommits):
            return True
        return (connection := self.holder()) is not None and connection.in_nested_transaction()

    def note_write(self, connection: Connection) -> None:
        self.last_write = statements.tick()
        if self.first_write is None and not self.check_autocommit(connection):
            self.first_write = self.last_write

    def check_autocommit(self, connection: Connection) -> bool:
        self.autocommits = not self.sent_begin and _autocommits(connection)
        return self.autocommits

    def candidate(self) -> Candidate | None:
        if (connection := self.holder()) is None:
            return None
        self.check_autocommit(connection)
        if self.needs_commit():
            rank = Rank.WRITING
        elif self.autocommits or self.follows_commit():
            return None
        else:
            rank = Rank.READING_CONNECTION
        observe_commits(connection)
        return Candidate(rank, "connection", self.hold, self)

    def roll_back_to(self, savepoint_tick: int) -> None:
        if self.first_write is not None and self.first_write > savepoint_tick:
            self.first_write = None
        super().roll_back_to(savepoint_tick)
        if session := self.session and self.session():
            session.roll_back_to(savepoint_tick)


#: The latest transaction of each connection.
transactions: WeakKeyDictionary[Connection, ConnectionTransaction] = WeakKeyDictionary()
_committing: ContextVar[ConnectionTransaction | None] = ContextVar(
    "celery_jobs.committing", default=None
)


def _connection(holder: Any) -> Any:
    return getattr(holder, "sync_connection", holder)


def owns(holder: Any) -> bool:
    return isinstance(_connection(holder), Connection)


def candidate(holder: Any) -> Candidate | None:
    connection = _connection(holder)
    return transaction_of(connection).candidate() if connection.in_transaction() else None


def candidates() -> list[Candidate]:
    found = caller.open_transactions(ConnectionTransaction)
    return [offer for one in found if (offer := one.candidate())]


def driver_connection(holder: Any) -> Any:
    connection = _connection(holder)
    if not connection.in_transaction():
        connection.begin()  # Or SQLAlchemy would see nothing to commit.
    transaction_of(connection).note_write(connection)
    return connection.connection.driver_connection


def transaction_of(connection: Connection) -> ConnectionTransaction:
    transaction = transactions.get(connection)
    if transaction is None:  # It began before this module was imported, and may have written.
        transaction = transactions[connection] = ConnectionTransaction(connection, explicit=True)
    return transaction


def _autocommits(connection: Connection) -> bool:
    if connection.invalidated or connection.closed:
        return False
    pooled = connection.connection
    if getattr(pooled.driver_connection, "in_transaction", None) is True:  # SQLite's drivers
        return False
    try:
        return bool(connection.dialect.detect_autocommit_setting(pooled.dbapi_connection))  # type: ignore[arg-type]
    except AttributeError, NotImplementedError:  # Before 2.0.43, and in some dialects.
        default = getattr(connection.dialect, "_on_connect_isolation_level", None)
        level: object = connection.get_execution_options().get("isolation_level", default)
        return level == "AUTOCOMMIT"


def called_by(*names: str) -> str | None:
    """The nearest of these methods on the stack. SQLAlchemy has one event for `begin()` and for
    autobegin, and one for `rollback()` and for `close()`."""
    frame = inspect.currentframe()
    for _ in range(CALLER_FRAMES):
        if frame is None:
            break
        if (name := frame.f_code.co_name) in names:
            return name
        frame = frame.f_back
    return None


def observe_commits(connection: Connection) -> None:
    """SQLAlchemy's `commit` event comes before the commit, which may yet fail, and none comes
    after. So wrap the methods of this one engine's dialect that perform it."""
    dialect: Any = connection.dialect
    if not hasattr(dialect, "celery_jobs_observes"):
        dialect.do_commit = _observed(dialect.do_commit)
        dialect.do_commit_twophase = _observed(dialect.do_commit_twophase)
        # Last, in case a time limit lands above. A method that is wrapped twice still works.
        dialect.celery_jobs_observes = True


def _observed(commit: Callable[..., None]) -> Callable[..., None]:
    @wraps(commit)
    def observed(*args: Any, **kwargs: Any) -> None:
        if (transaction := _committing.get()) is None:
            return commit(*args, **kwargs)
        _committing.set(None)
        try:
            commit(*args, **kwargs)
        except BaseException:
            transaction.end(COMMIT_FAILED)
            raise
        return transaction.end(COMMIT_FAILED if transaction.aborted else None)

    return observed


@event.listens_for(Engine, "begin")
@event.listens_for(Engine, "begin_twophase")
def _on_begin(connection: Connection, *_: Any) -> None:
    cause = called_by("_autobegin", "_connection_for_bind")
    begun = ConnectionTransaction(connection, cause is None, cause == "_connection_for_bind")
    previous, transactions[connection] = transactions.get(connection), begun
    if previous:
        if not previous.ended:  # Jobs are left in it only if a listener stopped its commit.
            previous.end(COMMIT_FAILED if previous.waiting else None)
        if previous.committing and not previous.drop_reason:
            begun.follows_commit_in = previous.follows_commit_in
    if not begun.of_session:
        caller.note_use(begun)


@event.listens_for(Engine, "before_cursor_execute", retval=True)
def _on_statement(
    connection: Connection, cursor: Any, statement: str, parameters: Any, *_: Any
) -> tuple[str, Any]:
    transaction = transaction_of(connection)
    if session := transaction.session and transaction.session():
        caller.note_use(session)
    if not transaction.of_session:
        caller.note_use(transaction)
    if statements.only_reads(statement):
        pass
    elif control := statements.control(statement):
        _follow(transaction, *control)
    else:
        transaction.note_write(connection)
    return statement, parameters


def _follow(transaction: ConnectionTransaction, verb: str, savepoint: str) -> None:
    if verb == "begin":
        transaction.sent_begin, transaction.autocommits = True, False
    elif verb == "savepoint":
        transaction.savepoints[savepoint] = statements.tick()
    elif verb == "release":
        transaction.savepoints.pop(savepoint, None)
    elif verb == "rollback":
        transaction.roll_back_to(0)
    elif savepoint != transaction.session_savepoint:
        transaction.roll_back_to(transaction.savepoints.get(savepoint, 0))
    elif transaction.last_write > (made := transaction.savepoints.get(savepoint, 0)):
        # A joined session ends thus even if it has only read, which undoes nothing.
        transaction.roll_back_to(made)
        if session := transaction.session and transaction.session():
            session.roll_back_to(0)


@event.listens_for(Engine, "handle_error")
def _on_error(context: Any) -> None:
    if context.connection is not None and (transaction := transactions.get(context.connection)):
        transaction.had_error = True


@event.listens_for(Engine, "prepare_twophase")
def _check_aborted(connection: Connection, *_: Any) -> None:
    transaction = transaction_of(connection)
    if transaction.had_error and connection.dialect.name == "postgresql":
        session = transaction.session and transaction.session()
        if (transaction.waiting or (session and session.waiting)) and not connection.invalidated:
            transaction.aborted |= statements.is_aborted(connection.connection)


@event.listens_for(Engine, "commit")
@event.listens_for(Engine, "commit_twophase")
def _on_commit(connection: Connection, xid: Any = None, is_prepared: bool = False) -> None:
    transaction = transaction_of(connection)
    if not is_prepared:
        _check_aborted(connection)
    transaction.committing = True
    if transaction.first_write is not None:
        note_commit()
    if not transaction.of_session:
        transaction.follows_commit_in = (caller.celery_task_id(),)
    _committing.set(transaction)


@event.listens_for(Engine, "rollback")
@event.listens_for(Engine, "rollback_twophase")
def _on_rollback(connection: Connection, *_: Any) -> None:
    transaction = transactions.get(connection)
    if transaction is None or transaction.ended:
        return
    if transaction.committing:
        transaction.end(COMMIT_FAILED)
    elif not transaction.of_session and called_by("_do_close", "_do_rollback") == "_do_close":
        transaction.end(NOT_COMMITTED if transaction.needs_commit() else None)
    else:
        harmless = transaction.saw_commit and not transaction.needs_commit()
        transaction.end(None if harmless else ROLLED_BACK)
