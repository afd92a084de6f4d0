"""Reads what the pages and the API are asked for."""

from typing import Any

from flask import current_app, request

from celery_jobs import parsing
from celery_jobs.admin.selection import FIELDS, Selection
from celery_jobs.errors import ConfigurationError
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Runtime

MAX_ROWS = 1000
MAX_OFFSET = 100_000


def runtime() -> Runtime:
    return current_app.config["RUNTIME"]  # type: ignore[no-any-return]


def jobs() -> JobQueue:
    return JobQueue.of(runtime().app)


def parameters(*known: str) -> dict[str, str]:
    """Read the query, a form or a JSON object.

    An unknown name is an error, or a misspelt filter would select everything.
    """
    body = request.get_json() if request.data else {}  # A form leaves no data.
    if not isinstance(body, dict) or not all(isinstance(v, str | int) for v in body.values()):
        raise ConfigurationError("The body is not a JSON object of text and whole numbers")
    pairs = [*request.args.items(multi=True), *request.form.items(multi=True), *body.items()]
    if len(given := {name: str(value) for name, value in pairs}) < len(pairs):
        raise ConfigurationError("A parameter is given twice; give each once")
    for name in given.keys() - known:
        raise ConfigurationError(
            f"There is no parameter {name!r}; use {', '.join(known) or 'none'}"
        )
    return given


def selection(given: dict[str, str]) -> Selection:
    return Selection.parse(**{name: given.get(name) for name in FIELDS})


def filled(*known: str) -> dict[str, str]:
    """The parameters without the empty ones, which a form sends too."""
    return {name: text for name, text in parameters(*known).items() if text.strip()}


def flag(given: dict[str, str], name: str) -> bool:
    return parsing.flag(name, given.get(name, "0"))


def window(given: dict[str, Any], rows: int) -> tuple[int, int]:
    """Return the start and end of the rows asked for. `rows` is the default limit."""
    offset = parsing.integer("offset", given.get("offset", 0), 0, MAX_OFFSET)
    return offset, offset + parsing.integer("limit", given.get("limit", rows), 1, MAX_ROWS)
