"""Decrypts and checks a message before Celery sees it, and keeps the ones that cannot be run."""

import logging
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

from celery.exceptions import NotRegistered
from celery.worker import state

from celery_jobs.definition.arguments.parameters import LOOSE, PACKING
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.errors import UnknownTask, UnreadableMessage
from celery_jobs.execution import authentication
from celery_jobs.execution.context import call_failed_hook
from celery_jobs.execution.outcome import Ending
from celery_jobs.flow.names import scope_of
from celery_jobs.job import Job
from celery_jobs.message import (
    ALONE_PROPERTY,
    MAX_ATTEMPTS_PROPERTY,
    RULES_PROPERTY,
    split_payload,
    take_history,
)
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.runtime import Broker
from celery_jobs.worker.delivery import Delivery, StoredDelivery

logger = logging.getLogger(__name__)

_NONE = type(None)
_CANVAS = ("chain", "chord", "callbacks")
#: Celery uses these after it has taken the message on, where an error would stop the worker.
_HEADER_TYPES = {
    "retries": (int, _NONE),
    "shadow": (str, _NONE),
    "stamped_headers": (list, tuple, _NONE),
    "stamps": (dict, _NONE),
}


def admit(message: Any, delivery: Delivery, known: Container[str]) -> None:
    """Make the message ready for Celery's strategy, or raise the reason why it cannot run."""
    if damage := getattr(message, "damage", None):
        raise damage
    if message.errors:
        raise UnreadableMessage("The body cannot be decompressed")
    runtime, fields = delivery.runtime, message.headers
    policy, encrypted = runtime.encryption, message.content_type == CONTENT_TYPE
    suspect = not encrypted and authentication.is_required(runtime)
    message.accept = runtime.accept
    if suspect:
        authentication.restrict(message, runtime)
    if "task" not in fields and not encrypted:
        fields = _protocol_1_fields(message)
    name, id = fields.get("task"), fields.get("id")
    if not (isinstance(name, str) and id and isinstance(id, str | int)):
        raise UnreadableMessage("The message is not a Celery task: it has no task name or no id")
    delivery.name = name
    delivery.id = delivery.id or id
    if encrypted:
        authentication.decrypt(message, delivery, str(id))
    headers = message.headers
    if name not in known:
        raise NotRegistered(name)
    delivery.assign(runtime.tasks[name])
    _check_headers(headers)
    delivery.secret = encrypted or (policy.writes and policy.covers(name))
    args, kwargs, canvas = split_payload(payload := message.decode())
    canvas = _canvas_only(canvas) if canvas is payload or suspect else canvas
    if suspect:
        authentication.check_clear(delivery, canvas)
    if delivery.is_job and PACKING not in canvas and _may_be_flattened(message, delivery):
        canvas = {**canvas, PACKING: LOOSE}
    delivery.payload = args, kwargs, canvas
    if delivery.secret:
        headers["argsrepr"] = headers["kwargsrepr"] = HIDDEN
    if message.properties.get(ALONE_PROPERTY):
        _leave_chord(delivery.payload[2])
    if isinstance(delivery, StoredDelivery):
        _apply_stored_state(headers, delivery)
        if delivery.rules:
            first_time = not (delivery.job.attempts or delivery.job.errors)
            alone = not (headers.get("group") or any(canvas.get(part) for part in _CANVAS))
            delivery.late = first_time and alone and not message.properties.get(RULES_PROPERTY)
            delivery.ignores_result = headers.get("ignore_result")
            delivery.scope = scope_of(headers, runtime.settings.scope_headers)
    else:
        delivery.history = take_history(headers)
    message.delivery = delivery


def _canvas_only(body: dict[str, Any]) -> dict[str, Any]:
    return {part: body[part] for part in (*_CANVAS, "errbacks", PACKING) if part in body}


def _may_be_flattened(message: Any, delivery: Delivery) -> bool:
    """Whether a sender that knew the Job may have stored its records with no packing, as version
    0.1 did. A plain task's message must reach the handler as it is, whatever the annotations."""
    task = delivery.task
    unmarked = task.typed or task.max_attempts is None or delivery.runtime.broker is Broker.OTHER
    return task.arguments.could_be_converted and (
        unmarked or MAX_ATTEMPTS_PROPERTY in message.properties
    )


def _protocol_1_fields(message: Any) -> dict[str, Any]:
    body = message.payload
    if not isinstance(body, dict):
        return {}
    body.setdefault("args", [])
    return body


def _check_headers(headers: dict[str, Any]) -> None:
    for name, types in _HEADER_TYPES.items():
        if not isinstance(headers.get(name), types):
            raise UnreadableMessage(f"The {name} header has the wrong type")
    if (names := headers.get("stamped_headers")) and not all(isinstance(n, str) for n in names):
        raise UnreadableMessage("The stamped_headers header is not a list of names")
    match headers.get("timelimit"):
        case None | [None | int() | float(), None | int() | float()]:
            return
    raise UnreadableMessage("The timelimit header is not a pair of numbers")


def _leave_chord(canvas: dict[str, Any]) -> None:
    canvas["chord"] = None
    for step in canvas.get("chain") or ():
        (step.get("options") or {}).pop("chord", None)


def _apply_stored_state(headers: dict[str, Any], delivery: StoredDelivery) -> None:
    job = delivery.job
    if "task" in headers:
        # The wait is over. Even a past eta would send it through the worker's timer.
        delivery.eta, headers["eta"], headers["retries"] = headers.get("eta"), None, job.attempts
    if job.cancelled:
        state.revoked.add(job.id)
    elif job.errors and not job.attempts:  # Retried by hand, which outranks an older revoke.
        state.revoked.discard(job.id)


def refuse(message: Any, delivery: Delivery, error: Exception) -> None:
    """Keep the message among the failed jobs, as it arrived."""
    runtime = delivery.runtime
    if isinstance(error, NotRegistered):
        error = NotRegistered(delivery.name)
        reason: Exception = UnknownTask(
            f"The worker has no task {delivery.name!r}; deploy or import its code, then retry"
        )
    else:
        reason = error
    # Our own reasons quote no payload, and stay readable for whoever lacks the key.
    ours = isinstance(reason, UnreadableMessage)
    delivery.secret = not ours and bool(runtime.settings.keyring)
    logger.error(
        "Task %r[%r] cannot be run, and goes to the failed jobs: %s",
        delivery.name,
        delivery.id,
        type(reason).__name__ if delivery.secret else reason,
    )
    if delivery.id and isinstance(delivery.id, str):
        _mark_failed(message, delivery, error)
    line = delivery.error(reason, trace="")
    task = runtime.tasks.get(delivery.name) if isinstance(delivery.name, str) else None
    if delivery.job and isinstance(task, Job):
        # The hook may act on the arguments, so it gets none that a stranger could have written.
        unread = delivery.payload is None and authentication.is_required(runtime)
        job = delivery.job._replace(message=b"") if unread else delivery.job
        call_failed_hook(task, job, line, reason, None, None)
    delivery.end(Ending("refused", line))


def _mark_failed(message: Any, delivery: Delivery, error: Exception) -> None:
    """So that nobody waits for its result. Its chord is not told: a retry can still complete it."""
    reply = {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
    backend = (delivery.task or delivery.runtime.app).backend
    try:
        backend.mark_as_failure(
            delivery.id, error, request=SimpleNamespace(chord=None, errbacks=None, **reply)
        )
    except Exception:
        logger.exception("The result backend did not take the failure of %r", delivery.id)
