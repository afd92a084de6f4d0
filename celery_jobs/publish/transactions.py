"""Transactions of Django and SQLAlchemy. Neither is imported unless the program has done so."""

import asyncio
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from celery_jobs.errors import ConfigurationError

#: Takes a function, and calls it once the transaction has committed.
OnCommit = Callable[[Callable[[], None]], None]
T = TypeVar("T")

_MODULES = {"django.db": "django", "sqlalchemy.orm": "sqlalchemy"}


def load() -> list[Any]:
    return [
        import_module(f"celery_jobs.integrations.{ours}")
        for theirs, ours in _MODULES.items()
        if theirs in sys.modules
    ]


def transaction(after_commit: Any) -> OnCommit | None:
    """The transaction that `after_commit=` names. For True, the open one, if there is one."""
    for integration in load():
        if after_commit is not True and integration.owns(after_commit):
            return integration.transaction(after_commit)  # type: ignore[no-any-return]
        if after_commit is True and (found := integration.open_transaction()):
            return found  # type: ignore[no-any-return]
    if after_commit is True:
        return None
    raise ConfigurationError(
        f"after_commit is {after_commit!r}; use True, a SQLAlchemy Session or a Django connection"
    )


async def off_the_loop(call: Callable[[], T]) -> T:
    """Django's transactions belong to a thread, which asgiref knows."""
    if "django.db" in sys.modules:
        return await import_module("asgiref.sync").sync_to_async(call)()  # type: ignore[no-any-return]
    return await asyncio.to_thread(call)


def driver_connection(connection: Any) -> Any:
    """The database driver's connection beneath whatever `connection=` was given."""
    owner = next((integration for integration in load() if integration.owns(connection)), None)
    return owner.driver_connection(connection) if owner else connection
