"""Django's transactions."""

from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from celery_jobs.errors import ConfigurationError
from celery_jobs.publish.transactions import OnCommit


def owns(connection: Any) -> bool:
    return isinstance(connection, BaseDatabaseWrapper | ConnectionProxy)


def transaction(connection: Any) -> OnCommit:
    on_commit: OnCommit = connection.on_commit
    return on_commit


def open_transaction() -> OnCommit | None:
    known = connections.all(initialized_only=True) if settings.configured else ()
    # With autocommit off, Django's on_commit raises: nobody would hear of the commit.
    open_ones = [
        one for one in known if one.in_atomic_block or (one.connection and not one.autocommit)
    ]
    chosen = [one for one in open_ones if one.alias == "default"] or open_ones
    if len(chosen) > 1:
        raise ConfigurationError(
            "Transactions are open on several databases; pass after_commit=connections[alias]"
        )
    return transaction(chosen[0]) if chosen else None


def driver_connection(connection: Any) -> Any:
    connection.ensure_connection()
    return connection.connection
