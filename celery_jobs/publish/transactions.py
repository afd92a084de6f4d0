"""Chooses the transaction that `after_commit` waits for.

Neither Django nor SQLAlchemy is imported unless the program has done so.
"""

import asyncio
import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import IntEnum
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from celery_jobs.errors import ConfigurationError
from celery_jobs.publish.held import HeldJobs
from celery_jobs.publish.import_watcher import ImportWatcher

#: Takes jobs, and sends them once the transaction has committed.
OnCommit = Callable[[HeldJobs], None]

_SQLALCHEMY = {
    "sqlalchemy": "celery_jobs.integrations.sqlalchemy_core",
    "sqlalchemy.orm": "celery_jobs.integrations.sqlalchemy_orm",
}
_INTEGRATIONS = {"django.db": "celery_jobs.integrations.django", **_SQLALCHEMY}

#: While `adispatch` runs on a thread: the asyncio task that awaits it.
awaiting_task: ContextVar[asyncio.Task[Any] | None] = ContextVar(
    "celery_jobs.awaiting_task", default=None
)


class Rank(IntEnum):
    """Of several open transactions, `after_commit=True` means the one that ranks highest."""

    READING_CONNECTION = 1
    READING_SESSION = 2
    #: The transaction that Django's `TestCase` puts around a test.
    TEST_CASE = 3
    #: Begun explicitly, or holding changes.
    WRITING = 4


class Candidate(NamedTuple):
    """An open transaction that a job could wait for."""

    rank: Rank
    #: What to pass as `after_commit` to choose it.
    argument: str
    hold: Callable[[HeldJobs], None]
    #: The same for a connection's transaction and for a session that has joined it.
    identity: object


class Integration(Protocol):
    """A module of `celery_jobs.integrations`. A holder is a session or a connection."""

    def owns(self, holder: Any) -> bool: ...
    def candidate(self, holder: Any) -> Candidate | None: ...
    def candidates(self) -> list[Candidate]: ...
    def driver_connection(self, holder: Any) -> Any: ...


def load() -> list[Integration]:
    """The integrations in use. SQLAlchemy's must see each transaction begin, so from the first
    call on they are loaded along with SQLAlchemy."""
    _watcher.start()
    return [found for name in _INTEGRATIONS if name in sys.modules and (found := _load(name))]


def _load(name: str) -> Integration | None:
    if name in _SQLALCHEMY and _has_old_sqlalchemy():
        return None
    return cast(Integration, import_module(_INTEGRATIONS[name]))


def _has_old_sqlalchemy() -> bool:
    return getattr(sys.modules.get("sqlalchemy"), "__version__", "").startswith("1.")


_watcher = ImportWatcher(_SQLALCHEMY.keys(), _load)


def transaction(after_commit: Any) -> OnCommit | None:
    """The transaction that `after_commit=` names, or None if there is nothing to wait for."""
    if _has_old_sqlalchemy() and not _owner(after_commit):
        raise ConfigurationError(
            "after_commit cannot follow the transactions of SQLAlchemy 1; upgrade to SQLAlchemy 2, "
            "pass a Django connection, or dispatch after the commit with after_commit=False"
        )
    if after_commit is True:
        chosen = _choose([one for integration in load() for one in integration.candidates()])
    elif owner := _owner(after_commit):
        chosen = owner.candidate(after_commit)
    else:
        raise ConfigurationError(
            f"after_commit is {after_commit!r}; use True, a SQLAlchemy Session or Connection, or "
            "a Django connection"
        )
    return None if chosen is None else chosen.hold


def _choose(candidates: list[Candidate]) -> Candidate | None:
    highest = max((one.rank for one in candidates), default=None)
    best = list({one.identity: one for one in candidates if one.rank == highest}.values())
    if len(best) > 1:
        fixes = " or ".join(sorted({f"after_commit={one.argument}" for one in best}))
        raise ConfigurationError(
            f"{len(best)} transactions are open, and after_commit=True could mean any; pass {fixes}"
        )
    return best[0] if best else None


def _owner(holder: Any) -> Integration | None:
    return next((integration for integration in load() if integration.owns(holder)), None)


async def off_the_loop[T](call: Callable[[], T]) -> T:
    """Run `call` on a thread from which it finds the caller's transactions."""
    token = awaiting_task.set(asyncio.current_task())
    try:
        if "django.db" in sys.modules:  # Its transactions belong to a thread, which asgiref knows.
            return cast(T, await import_module("asgiref.sync").sync_to_async(call)())
        return await asyncio.to_thread(call)
    finally:
        awaiting_task.reset(token)


def driver_connection(connection: Any) -> Any:
    """The database driver's connection beneath whatever `connection=` was given."""
    owner = _owner(connection)
    return owner.driver_connection(connection) if owner else connection
