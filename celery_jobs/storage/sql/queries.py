"""Loads named statements from `.sql` files."""

import re
from importlib.resources import files
from typing import Any

from celery_jobs.storage.base import check_version
from celery_jobs.storage.records import Record

SCHEMA_VERSION = 1
#: A statement's name, and its values.
Statement = tuple[str, dict[str, Any]]


def load(package: str, filename: str, **names: str) -> dict[str, str]:
    """Each statement under its `-- name:` line, with `{placeholders}` filled in."""
    text = files(package).joinpath(filename).read_text("utf-8")
    parts = re.split(r"(?m)^-- name: (\w+)\n", text)[1:]
    return {
        name: re.sub(r"(?m)^ *--.*\n", "", sql)
        .format(record=", ".join(Record._fields), **names)
        .strip()
        for name, sql in zip(parts[::2], parts[1::2], strict=True)
    }


def migrations(schema: dict[str, str], version: int, where: str) -> list[str]:
    """The scripts that bring a database from `version` to this release's."""
    check_version(version, SCHEMA_VERSION, where)
    return [schema[f"version_{n}"] for n in range(version + 1, SCHEMA_VERSION + 1)]
