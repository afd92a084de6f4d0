"""Turns a task that is being sent into the job that is stored.

Every way of sending ends in `store`: a Job's template (template.py) and Celery's own publish step
(amqp.py) only gather the `Draft`.
"""

import hashlib
from contextlib import suppress
from typing import Any

from kombu import compression

from celery_jobs import codec, interruption, parsing
from celery_jobs.definition.arguments import steps
from celery_jobs.definition.arguments.annotations import SCALARS
from celery_jobs.definition.arguments.conversion import to_plain
from celery_jobs.definition.arguments.parameters import PACKING, Call, can_write
from celery_jobs.definition.retries import is_job
from celery_jobs.encryption import envelope, serializer
from celery_jobs.errors import ConfigurationError, PayloadTooLarge
from celery_jobs.execution.attempt import current_attempt, wait_if_running
from celery_jobs.flow.names import scope_of
from celery_jobs.message import (
    Message,
    headers_to_seal,
)
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.publish import buffer
from celery_jobs.publish.draft import Draft, Route
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob, Storage, require_full


def store(runtime: Runtime, task: Any, draft: Draft, route: Route) -> None:
    """Store the task in each queue of its route. `task` is None if this app does not have it."""
    message = serialize(runtime, draft, pack_body(runtime, task, draft), route)
    storage, rules = _storage(runtime), getattr(task, "flow_rules", None)
    for queue in route.queues:
        job = new_job(runtime, message, queue, route.priority, draft)
        buffer.put(runtime, storage, _apply_rules(runtime, task, job, draft) if rules else job)


def new_job(
    runtime: Runtime, message: Message, queue: str, priority: int, draft: Draft | None = None
) -> NewJob:
    """The job that stores a message. One that was serialized elsewhere has no `draft`."""
    names, scope = runtime.settings.scope_headers, ""
    if not message.headers.keys().isdisjoint(names):
        scope = ", ".join(map("=".join, scope_of(message.headers, names)))
        if scope and not parsing.is_label(scope):
            scope = hashlib.sha256(ascii(scope).encode()).hexdigest()[:32]
    return message.job(queue, priority, runtime.app, scope, draft)


def _storage(runtime: Runtime) -> Storage:
    held = buffer.current_buffer()
    if held and held.storage:
        return runtime.storage if held.storage is True else held.storage
    return runtime.lasting_storage


# The body


def pack_body(runtime: Runtime, task: Any, draft: Draft) -> tuple[Any, Any, dict[str, Any]]:
    """The args, kwargs and canvas, with each Job's arguments in a form that can be serialized."""
    call, canvas, format, is_a_job = draft.call, draft.canvas, draft.serializer, is_job(task)
    if (canvas or not is_a_job) and steps.has_any(name := draft.headers["task"], canvas):
        body = call.args, call.kwargs, canvas
        args, kwargs, canvas = steps.pack(runtime.tasks, name, body, format)
        call = Call(args, kwargs, call.packing)
    if is_a_job and task.arguments.annotated:
        call = task.arguments.pack(call, format, check=call.packing is None)
    args = call.args
    if starts_with_result(args) and not can_write(args[0], format):
        with suppress(TypeError):  # A record that this step cannot take whole.
            args = [to_plain(args[0], format), *args[1:]]
    return args, call.kwargs, canvas if call.packing is None else {**canvas, PACKING: call.packing}


def starts_with_result(args: Any) -> bool:
    """Whether the first argument is what the running Job has returned, and may be a record."""
    attempt = current_attempt.get()
    return bool(attempt and args and args[0] is attempt.result) and type(args[0]) not in SCALARS


def encrypts(runtime: Runtime, name: str) -> bool:
    policy, attempt = runtime.encryption, current_attempt.get()
    # A worker that is still in "read" mode must not pass on in clear what came encrypted.
    return (policy.writes or bool(attempt and attempt.secret)) and policy.covers(name)


def serialize(runtime: Runtime, draft: Draft, body: Any, route: Route | None) -> Message:
    """Serialize, compress and encrypt. A message for a broker has no `route`, and no limit."""
    settings, headers, method = runtime.settings, draft.headers, draft.compression
    name, (args, kwargs, canvas) = headers["task"], body
    if draft.serializer == "json":  # Lists are quicker to write. Other formats keep a tuple.
        body = [list(args), kwargs, canvas]
    content_type, encoding, data = codec.dumps(body, draft.serializer)
    if route and len(data) > settings.max_payload:
        raise PayloadTooLarge(
            f"The arguments of {name} take {len(data):,} bytes, and jobs_max_payload is "
            f"{settings.max_payload:,}; pass a reference to the data, or raise the setting"
        )
    if method:
        data, method = compression.compress(data, method)
    if draft.secret:
        owner, sealed = serializer.task_owner(name), seal_headers(draft)
        label = envelope.Label(owner, draft.id, content_type, encoding, method, sealed)
        data = envelope.seal(settings.keyring, label, data)
        content_type, encoding = CONTENT_TYPE, "binary"
    elif method:
        headers["compression"] = method
    properties = route.properties | draft.properties if route else {}
    return Message(content_type, encoding, headers, properties, data)


def seal_headers(draft: Draft) -> str | None:
    """The copy of the headers that goes inside the ciphertext, as JSON.

    None for a group member or chain step that is sent by a job whose own message had no such copy.
    It may belong to that job's chord, whose members were never sealed: with a copy, the worker
    would look for the seal, and fail the chord.
    """
    attempt, headers, canvas = current_attempt.get(), draft.headers, draft.canvas
    if attempt and attempt.unsealed_headers and (headers.get("group") or canvas.get("chain")):
        return None
    return draft.sealed_headers or headers_to_seal(headers, draft.is_plain)


# Flow rules


def _apply_rules(runtime: Runtime, task: Any, job: NewJob, draft: Draft) -> NewJob:
    rules, canvas = task.flow_rules, draft.canvas
    require_full(_storage(runtime), f"{task.name}'s {rules.features}")
    followed = any(canvas.get(part) for part in ("chain", "chord", "callbacks"))
    if rules.bulk_size and (followed or canvas.get("errbacks")):
        raise _bulk_has_no_result(task.name)
    scope = scope_of(draft.headers, runtime.settings.scope_headers)
    salt = wait_if_running(lambda: runtime.flow_salt)
    try:
        keys = rules.keys(task, draft.call, salt, scope)
    except Exception as error:  # A key function may raise anything.
        interruption.reraise(error)
        if draft.call.packing is None:
            raise
        return job  # A step of a canvas. Its own worker will meet the same error, and fail it.
    standalone = not (followed or draft.headers.get("group") or _continues_a_canvas(runtime, job))
    if task.debounce and (held := buffer.current_buffer()):
        held.min_delays[job.name] = rules.apply(job._replace(delay=0.0), keys, standalone).delay
    locked: NewJob = rules.apply(job, keys, standalone)
    return locked


def _continues_a_canvas(runtime: Runtime, job: NewJob) -> bool:
    """Whether the running task is sending its own successor, whose result someone may await."""
    if not (parent := runtime.app.current_worker_task):
        return False
    request = parent.request
    steps = [*(request.chain or ()), *(request.callbacks or ()), *filter(None, [request.chord])]
    return job.id == request.id or any(
        step.get("options", {}).get("task_id") == job.id for step in steps
    )


def check_canvas(runtime: Runtime, name: str, canvas: dict[str, Any], tasks: Any) -> None:
    """Refuse a bulk Job in the middle of a chain, before the steps ahead of it have run, and a task
    in clear that would carry an encrypted one's arguments."""
    for step in (canvas.get("chain") or ())[1:]:  # Celery lists the last step first.
        task: Any = runtime.tasks.get(step["task"])
        if is_job(task) and task.bulk:
            raise _bulk_has_no_result(task.name)
    if runtime.encryption.writes:
        runtime.encryption.check(name, canvas, tasks)


def _bulk_has_no_result(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} is a bulk Job, and has no result of its own to pass on; take it out of the "
        "chain, chord or link, or use a batch"
    )
