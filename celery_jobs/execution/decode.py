"""Decrypts and checks an attempt's message before Celery sees it, and refuses what cannot run."""

import logging
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

from celery.exceptions import NotRegistered

from celery_jobs import parsing, timing
from celery_jobs.definition.arguments.parameters import LOOSE, PACKING
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.errors import ConfigurationError, UnknownTask, UnreadableMessage
from celery_jobs.execution import authentication
from celery_jobs.execution.attempt import Attempt, Cause, current_attempt
from celery_jobs.execution.outcome import conclude
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.flow.names import scope_of
from celery_jobs.message import (
    ALONE_PROPERTY,
    MAX_ATTEMPTS,
    MAX_ATTEMPTS_PROPERTY,
    RULES_PROPERTY,
    split_payload,
    take_errors,
)
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.runtime import Broker
from celery_jobs.storage import Record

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


def decode(attempt: Attempt, known: Container[str]) -> None:
    """Fill the attempt in from its message, or raise the reason why it cannot run.

    `known` has the names of the tasks that this process can run.
    """
    runtime, record = attempt.runtime, attempt.record
    if attempt.message is None:
        assert record
        attempt.message = StoredMessage(record)
    message, policy = attempt.message, runtime.encryption
    if record and message.damage:
        raise message.damage
    if message.errors:
        raise UnreadableMessage("The body cannot be decompressed")
    is_encrypted = message.content_type == CONTENT_TYPE
    is_untrusted = not is_encrypted and authentication.is_required(runtime)
    fields, message.accept = message.headers, runtime.accept
    if is_untrusted:
        authentication.restrict(message, runtime)
    if "task" not in fields and not is_encrypted:
        fields = _protocol_1_fields(message)
    name, id = fields.get("task"), fields.get("id")
    if not (isinstance(name, str) and id and isinstance(id, str | int)):
        raise UnreadableMessage("The message is not a Celery task: it has no task name or no id")
    attempt.name, attempt.id = name, attempt.id or id
    if is_encrypted:
        authentication.decrypt(attempt, str(id))
    headers = message.headers
    if name not in known:
        raise NotRegistered(name)
    attempt.assign(runtime.tasks[name])
    _check_headers(headers)
    attempt.secret = is_encrypted or (policy.writes and policy.covers(name))
    args, kwargs, canvas = split_payload(payload := message.decode())
    if canvas is payload or is_untrusted:
        canvas = _canvas_only(canvas)
    if is_untrusted:
        authentication.check_clear(attempt, canvas)
    if attempt.is_job and PACKING not in canvas and _may_be_flattened(attempt):
        canvas = {**canvas, PACKING: LOOSE}
    if attempt.secret:
        headers["argsrepr"] = headers["kwargsrepr"] = HIDDEN
    if message.properties.get(ALONE_PROPERTY):
        _leave_chord(canvas)
    attempt.payload, attempt.size = (args, kwargs, canvas), len(message.body)
    keeps, ignores = runtime.settings.history_payloads, headers.get("ignore_result")
    attempt.keeps_contents = attempt.secret if keeps is None else keeps
    attempt.ignores_result = bool(attempt.task.ignore_result if ignores is None else ignores)
    if (parent := headers.get("parent_id")) and parent != id and parsing.is_label(parent):
        attempt.parent_id = parent
    if record:
        _apply_stored_state(attempt, record)
    else:
        attempt.past_errors = take_errors(headers)
        attempt.retries = min(max(headers.get("retries") or 0, 0), MAX_ATTEMPTS)


def _apply_stored_state(attempt: Attempt, record: Record) -> None:
    headers = attempt.message.headers
    if "task" in headers:
        # The wait is over. Even a past eta would send the job through the worker's timer.
        attempt.eta, headers["eta"], headers["retries"] = headers.get("eta"), None, record.attempts
    if attempt.rules:
        canvas = attempt.payload[2]
        is_first = not (record.attempts or record.errors)
        is_alone = not (headers.get("group") or any(canvas.get(part) for part in _CANVAS))
        attempt.is_late = (
            is_first and is_alone and not attempt.message.properties.get(RULES_PROPERTY)
        )
        attempt.scope = scope_of(headers, attempt.runtime.settings.scope_headers)


def _canvas_only(body: dict[str, Any]) -> dict[str, Any]:
    return {part: body[part] for part in (*_CANVAS, "errbacks", PACKING) if part in body}


def _may_be_flattened(attempt: Attempt) -> bool:
    """Whether a sender that knew the Job may have stored its records with no packing, as version
    0.1 did. A plain task's message must reach the handler as it is, whatever the annotations."""
    task = attempt.task
    if not task.arguments.could_be_converted:
        return False
    is_unmarked = task.typed or task.max_attempts is None or attempt.runtime.broker is Broker.OTHER
    return is_unmarked or MAX_ATTEMPTS_PROPERTY in attempt.message.properties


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
    if (expires := headers.get("expires")) is not None:
        try:
            timing.seconds_until(expires, None)
        except ConfigurationError:
            raise UnreadableMessage("The expires header is not a time") from None
    match headers.get("timelimit"):
        case None | [None | int() | float(), None | int() | float()]:
            return
    raise UnreadableMessage("The timelimit header is not a pair of numbers")


def _leave_chord(canvas: dict[str, Any]) -> None:
    canvas["chord"] = None
    for step in canvas.get("chain") or ():
        (step.get("options") or {}).pop("chord", None)


def refuse(attempt: Attempt, error: Exception) -> None:
    """Put a message that cannot run among the failed jobs, as it arrived."""
    runtime, name, reason = attempt.runtime, attempt.name, error
    if isinstance(error, NotRegistered):
        error = NotRegistered(name)
        reason = UnknownTask(
            f"The worker has no task {name!r}; deploy or import its code, then retry"
        )
    may_quote_payload = runtime.settings.keyring and not isinstance(reason, UnreadableMessage)
    logger.error(
        "Task %r[%r] cannot be run, and goes to the failed jobs: %s",
        name,
        attempt.id,
        type(reason).__name__ if may_quote_payload else reason,
    )
    if attempt.task is None and isinstance(name, str):
        attempt.assign(runtime.tasks.get(name))
    if attempt.id and isinstance(attempt.id, str):
        # Its chord is not told, so that a retry can still complete it.
        reply = {key: attempt.message.properties.get(key) for key in ("correlation_id", "reply_to")}
        record_failure(attempt, error, SimpleNamespace(chord=None, errbacks=None, **reply))
    attempt.finish([conclude(attempt, Cause.UNREADABLE, reason, trace="")])


def record_failure(attempt: Attempt, error: Exception, request: Any) -> None:
    """Tell the result backend of a failure that the tracer has not seen, so that nobody waits."""
    token = current_attempt.set(attempt)
    try:
        backend = (attempt.task or attempt.runtime.app).backend
        backend.mark_as_failure(attempt.id, error, request=request)
    except Exception:
        logger.exception("The result backend did not take the failure of %r", attempt.id)
    finally:
        current_attempt.reset(token)
