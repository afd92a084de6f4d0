"""Sets a new SQLite connection up, and brings its database to this release's schema."""

import sqlite3
from collections.abc import Iterator

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.sql import queries

SQL = queries.load(__package__, "schema.sql")
#: The first with RETURNING.
MIN_VERSION = (3, 35)
_PRAGMAS = (
    "journal_mode = WAL",
    "foreign_keys = ON",
    "fullfsync = ON",  # Without it, macOS syncs no further than the drive's cache.
    "journal_size_limit = 67108864",
)


def set_up(connection: sqlite3.Connection, where: str) -> None:
    """If this raises, the caller closes the connection, which rolls the migration back."""
    if sqlite3.sqlite_version_info < MIN_VERSION:
        raise ConfigurationError(
            f"Python's SQLite is {sqlite3.sqlite_version}; use a Python with 3.35 or later"
        )
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
    if _missing_versions(connection, where):
        connection.execute("BEGIN IMMEDIATE")
        # Asked again: another process may have won the race for the lock.
        for version in _missing_versions(connection, where):
            for statement in _statements(SQL[f"version_{version}"]):
                connection.execute(statement)
        connection.execute("COMMIT")


def _missing_versions(connection: sqlite3.Connection, where: str) -> range:
    if not connection.execute(SQL["has_schema"]).fetchall():
        return queries.missing_versions(None, where)
    cursor = connection.cursor()
    cursor.row_factory = sqlite3.Row
    [row] = cursor.execute(SQL["version"]).fetchall()
    return queries.missing_versions(dict(row), where)


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit first, and a trigger has semicolons of its own."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""
