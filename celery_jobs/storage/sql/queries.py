"""Loads named statements from `.sql` files.

In those files, `{name}` stands for what differs between databases, such as a table's name, and
`$name` is a parameter. `$now` is the storage's clock.
"""

from importlib.resources import files
from typing import Any, NamedTuple

from celery_jobs.storage.base import check_version
from celery_jobs.storage.records import Record

SCHEMA_VERSION = 2
#: A statement's name, and its values.
Statement = tuple[str, dict[str, Any]]
_HEADER = "-- name: "

to_record = Record._make


class Written(NamedTuple):
    """What one statement did."""

    changed: int
    rows: list[Any]


def load(package: str, *filenames: str, **names: object) -> dict[str, str]:
    """Each statement under its `-- name:` line, with `{placeholders}` filled in."""
    statements: dict[str, str] = {}
    for filename in filenames:
        _, *parts = files(package).joinpath(filename).read_text("utf-8").split(_HEADER)
        for part in parts:
            name, *lines = part.splitlines()
            sql = "\n".join(line for line in lines if not line.lstrip().startswith("--"))
            statements[name] = sql.format(**names).strip()
    return statements


def load_shared(**names: object) -> dict[str, str]:
    """The statements that every SQL storage runs."""
    names |= load(__package__, "fragments.sql", **names)
    filenames = "jobs.sql", "failures.sql", "history.sql", "values.sql", "wait_queues.sql"
    return load(__package__, *filenames, **names)


def record_columns(empty_bytes: str) -> dict[str, str]:
    """The placeholders that select a `Record`."""
    body = {"errors": "''", "message": empty_bytes}
    return {
        "record": ", ".join(Record._fields),
        "record_without_body": ", ".join(body.get(name, name) for name in Record._fields),
    }


def missing_versions(row: dict[str, Any] | None, where: str) -> range:
    """The migrations that a database lacks, given the row of its version table.

    `version` is the oldest schema that a process must know, and `applied` is the schema that is
    there. So a process can use a later schema that has only added to the one that it knows.
    """
    if row is None:
        return range(1, SCHEMA_VERSION + 1)
    check_version(row["version"], SCHEMA_VERSION, where)
    return range(row.get("applied", 1) + 1, SCHEMA_VERSION + 1)
