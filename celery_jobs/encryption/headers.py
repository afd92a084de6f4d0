"""Which of a message's headers a worker believes in "require" mode.

Celery makes every header an attribute of the request, so one named `chain` is a chain. An encrypted
message therefore holds a copy of its headers, and the worker goes by that copy.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from celery import Celery, Task
from celery.app.amqp import AMQP
from celery.app.task import X_DEATH_HEADERS, Context

#: These change on the way, or need no key to be changed. They can only end a job or describe it.
UNSEALED = frozenset(
    {"expires", "jobs_errors", "redelivered", "x-delivery-count", *X_DEATH_HEADERS}
)

_SENT_BY_CELERY = {
    *("id", "root_id", "parent_id", "shadow", "eta", "expires", "group", "group_index", "retries"),
    *("timelimit", "origin", "ignore_result", "replaced_task_nesting", "stamped_headers", "stamps"),
}
_REQUEST_FIELDS = frozenset(dir(Context)) - _SENT_BY_CELERY
#: A retry passes each stamp on as an option of the same name.
_OPTIONS = frozenset(
    name
    for function in (Task.apply_async, Celery.send_task, AMQP.as_task_v2)
    for name in inspect.signature(function).parameters
) | {"headers", "serializer", "compression", "task_type", "task_id", "type", "app", "after_commit"}


def vouched_for(headers: Mapping[str, Any], sealed: dict[str, Any]) -> dict[str, Any]:
    """Add to the headers that the sender sealed those of the others that decide nothing."""
    for name in UNSEALED.intersection(headers):
        sealed[name] = headers[name]
    return sealed


def disarmed(headers: Mapping[str, Any]) -> dict[str, Any]:
    """For a message with no sealed copy: without whatever Celery would take for an instruction."""
    kept = {name: value for name, value in headers.items() if name not in _REQUEST_FIELDS}
    if isinstance(stamps := kept.get("stamps"), dict):
        kept["stamps"] = {
            name: value
            for name, value in stamps.items()
            if name not in _OPTIONS and name[:1] != "_"
        }
    return kept
