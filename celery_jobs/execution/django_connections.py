"""Looks after Django's database connections around a job, in a project that uses Django."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

lazy from django.db import Error, connections


def is_in_use() -> bool:
    conf = sys.modules.get("django.conf")
    return bool(conf and conf.settings.configured)


def of_this_thread() -> list[Any]:
    return connections.all() if is_in_use() else []


def close(*, unusable_only: bool) -> None:
    """Close this thread's connections, except those that are in a transaction."""
    for connection in of_this_thread():
        is_free = connection.connection and connection.autocommit and not connection.in_atomic_block
        if is_free and not (unusable_only and connection.is_usable()):
            with suppress(Error):
                connection.close()


def close_pools() -> None:
    """For a forked child, whose pools have lost their threads. Celery does so only for prefork."""
    for connection in of_this_thread():
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close_pool()


def cancel_queries(of_the_job: Sequence[Any]) -> None:
    """Cancelling a coroutine does not stop its query. Any thread may call this."""
    for driver in (connection.connection for connection in of_the_job):
        with suppress(Exception):  # The driver has no such method, or the server is out of reach.
            if hasattr(driver, "cancel_safe"):  # psycopg 3
                driver.cancel_safe(timeout=1)
            else:  # psycopg2 and oracledb, or sqlite3
                (getattr(driver, "cancel", None) or driver.interrupt)()


@contextmanager
def shared(of_the_job: list[Any]) -> Iterator[None]:
    """Let a job's coroutine see the state of its thread's connections, such as their tenant."""
    for connection in of_the_job:
        connections[connection.alias] = connection  # On a loop, Django keeps them by context.
        connection.inc_thread_sharing()
    try:
        yield
    finally:
        for connection in of_the_job:
            connection.dec_thread_sharing()
