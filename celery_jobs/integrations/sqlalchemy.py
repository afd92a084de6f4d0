"""SQLAlchemy's transactions. Importing this module starts watching every `Session`."""

import re
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.orm import session as session_module

from celery_jobs.errors import ConfigurationError
from celery_jobs.publish.transactions import OnCommit

WAITING, COMMITTED, CHANGED = (f"celery_jobs.{key}" for key in ("waiting", "committed", "changed"))

#: The outermost transactions that were begun or used on this thread or asyncio task.
_begun: ContextVar[tuple["weakref.ref[Any]", ...]] = ContextVar("celery_jobs.begun", default=())
#: Those that were open before this module was, on whatever thread.
_unseen = [
    weakref.ref(t) for s in list(session_module._sessions.values()) if (t := s.get_transaction())
]
#: The session that each connection last began a transaction for.
_users: "weakref.WeakKeyDictionary[Connection, weakref.ref[Session]]" = weakref.WeakKeyDictionary()
_READS = re.compile(
    r"[\s(]*(select|show|set|pragma|begin|savepoint|release"
    r"|with(?!.*\b(insert\s+into|update\s+\S+\s+set|delete\s+from|merge\s+into)\b))\b",
    re.IGNORECASE | re.DOTALL,
)


def _session(holder: Any) -> Any:
    holder = holder() if isinstance(holder, scoped_session) else holder
    return getattr(holder, "sync_session", holder)


def owns(holder: Any) -> bool:
    return isinstance(_session(holder), Session | Connection)


def transaction(holder: Any) -> OnCommit:
    session = _session(holder)
    if not isinstance(session, Session):
        raise ConfigurationError("after_commit takes a Session: a Connection reports no commit")

    def on_commit(callback: Callable[[], None]) -> None:
        current = session.get_nested_transaction() or session.get_transaction() or session.begin()
        session.info.setdefault(WAITING, []).append((current, callback))

    return on_commit


def _still_open(references: Any) -> list[Any]:
    transactions = (reference() for reference in references)
    return [one for one in transactions if one and one.session.get_transaction() is one]


def open_transaction() -> OnCommit | None:
    begun = _still_open(_begun.get())
    if len(begun) > 1 or (not begun and _still_open(_unseen)):
        raise ConfigurationError(
            "It is unclear which SQLAlchemy session to wait for; pass after_commit=session"
            + ("" if begun else ", or import sqlalchemy.orm before install()")
        )
    return transaction(begun[0].session) if begun else None


def driver_connection(holder: Any) -> Any:
    found = _session(holder)
    connection = found.connection() if isinstance(found, Session) else found
    if not connection.in_transaction():
        connection.begin()  # Or SQLAlchemy would see nothing to commit.
    return connection.connection.driver_connection


@event.listens_for(Session, "after_transaction_create")
def _note_use(session: Session, *_: Any) -> None:
    """FastAPI, for one, begins a transaction in one context and hands it to another."""
    current, known = session.get_transaction(), _begun.get()
    if current and weakref.ref(current) not in known:
        _begun.set(tuple(map(weakref.ref, {*_still_open(known), current})))


@event.listens_for(Session, "after_begin")
def _note_connection(session: Session, begun: Any, connection: Connection) -> None:
    _users[connection] = weakref.ref(session)


@event.listens_for(Session, "transient_to_pending")
@event.listens_for(Session, "after_flush")
@event.listens_for(Session, "after_rollback")
def _note_change(session: Session, *_: Any) -> None:
    session.info[CHANGED] = True
    _note_use(session)


@event.listens_for(Engine, "before_cursor_execute")
def _note_statement(connection: Connection, cursor: Any, statement: str, *_: Any) -> None:
    user = _users.get(connection)
    if (session := user and user()) and session.in_transaction():
        (_note_use if _READS.match(statement) else _note_change)(session)


@event.listens_for(Session, "after_commit")
def _note_commit(session: Session) -> None:
    if WAITING in session.info and not session.in_nested_transaction():
        session.info[COMMITTED] = True


@event.listens_for(Session, "after_soft_rollback")
def _forget(session: Session, undone: Any) -> None:
    def survives(transaction: Any) -> bool:
        return transaction is None or (transaction is not undone and survives(transaction.parent))

    # A flush that fails rolls back the savepoint around it, which then reports nothing itself.
    while undone.parent is not None and not undone.nested:
        undone = undone.parent
    if WAITING in session.info:
        session.info[WAITING] = [entry for entry in session.info[WAITING] if survives(entry[0])]


@event.listens_for(Session, "after_transaction_end")
def _send(session: Session, ended: Any) -> None:
    if ended.parent is not None:
        return
    changed, committed = (session.info.pop(key, False) for key in (CHANGED, COMMITTED))
    waiting = session.info.pop(WAITING, ())
    # A mere SELECT opens a transaction, and a handler that only reads has no reason to commit.
    if waiting and (committed or not (changed or sys.exc_info()[1])):
        with ExitStack() as each:  # One that raises does not stop the others.
            for _, callback in reversed(waiting):
                each.callback(callback)
