"""Serializes and encrypts a task's message, and decides whether it goes to the storage."""

from typing import Any

from celery._state import get_current_worker_task
from kombu import compression

from celery_jobs import codec, interruption, parsing, routing, timing
from celery_jobs.definition.arguments.parameters import Call
from celery_jobs.definition.retries import is_job
from celery_jobs.encryption import envelope, serializer
from celery_jobs.errors import ConfigurationError, PayloadTooLarge
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.flow.names import scope_of
from celery_jobs.message import (
    MAX_ATTEMPTS_PROPERTY,
    PRIORITY_PROPERTY,
    RULES_PROPERTY,
    Message,
    unusual_headers,
)
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.publish import buffer
from celery_jobs.publish.outlet import Outlet
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import NewJob, require_full
from celery_jobs.storage.records import MAX_PRIORITY

#: Brokers have limits of their own: RabbitMQ's headers must fit a frame of 128 KiB.
MAX_BROKER_BYTES = 100_000


def encrypts(runtime: Runtime, name: str) -> bool:
    policy, attempt = runtime.encryption, current_attempt.get()
    # A worker that is still in "read" mode must not pass on in clear what came encrypted.
    return (policy.writes or bool(attempt and attempt.secret)) and policy.covers(name)


def serialize(
    runtime: Runtime,
    id: str,
    body: Any,
    headers: dict[str, Any],
    format: str,
    method: str | None,
    secret: bool,
    limited: bool = True,
    sealed: str | None = None,
) -> Message:
    """`sealed` is the copy of the headers for the envelope, where the caller has it ready."""
    settings, name = runtime.settings, headers["task"]
    content_type, encoding, data = codec.dumps(body, format)
    if limited and len(data) > settings.max_payload:
        raise PayloadTooLarge(
            f"The arguments of {name} take {len(data):,} bytes, and jobs_max_payload is "
            f"{settings.max_payload:,}; pass a reference to the data, or raise the setting"
        )
    if method:
        data, method = compression.compress(data, method)
    if secret:
        owner, context = serializer.task_owner(name), sealed or seal_headers(id, headers, body[2])
        label = envelope.Label(owner, id, content_type, encoding, method, context)
        data = serializer.encode(serializer.Plaintext((settings.keyring, label, data)))
        content_type, encoding = CONTENT_TYPE, "binary"
    elif method:
        headers["compression"] = method
    return Message(content_type, encoding, headers, {}, data)


def seal_headers(id: str, headers: dict[str, Any], canvas: Any) -> str | None:
    """The copy of the headers that goes inside the ciphertext, as JSON.

    None for a group member or chain step that is sent by a job whose own message had no such copy.
    It may belong to that job's chord, whose members were never sealed: with a copy, the worker
    would look for the seal, and fail the chord.
    """
    attempt = current_attempt.get()
    if attempt and attempt.unsealed_headers and (headers.get("group") or canvas.get("chain")):
        return None
    return unusual_headers(headers, id)


def send_plain(
    runtime: Runtime, wire: Message, exchange: str, key: str, properties: dict[str, Any]
) -> bool:
    """Return False where the task is to go to the broker as Celery would send it."""
    pile, beside = buffer.current_buffer(), runtime.broker is not Broker.STORAGE
    priority = properties.pop(PRIORITY_PROPERTY, properties.get("priority")) or 0
    priority = parsing.integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
    wire = wire.routed(exchange, key, properties, priority)
    queues = _queues(runtime, exchange, key)
    if beside and not (pile and pile.storage and queues):  # It waits for a commit.
        buffer.put(
            runtime, Outlet.of(runtime), wire.checked_job((queues or [key])[0], 0, runtime.app)
        )
        return True
    for queue in queues:  # A stock broker's priorities are on a scale of its own.
        buffer.put(
            runtime,
            _storage(runtime),
            wire.checked_job(queue, 0 if beside else priority, runtime.app),
        )
    return bool(queues)


def send_job(
    runtime: Runtime,
    task: Any,
    call: Call,
    canvas: dict[str, Any],
    wire: Message,
    exchange: str,
    key: str,
    properties: dict[str, Any],
) -> None:
    _storage(runtime)  # Even a Job that takes the broker needs one.
    priority = properties.pop(PRIORITY_PROPERTY, properties.get("priority")) or 0
    priority = timing.job_priority("priority", priority)
    if not (queues := _queues(runtime, exchange, key)):
        if runtime.broker is Broker.STORAGE or _is_broadcast(runtime, exchange):
            raise routing.unroutable(exchange, key)
        # Only the broker knows where this leads. The worker that gets it will store it.
        wire.headers[PRIORITY_PROPERTY] = priority
        job = wire.routed(exchange, key, properties, 0).checked_job(key or exchange, 0, runtime.app)
        buffer.put(runtime, Outlet.of(runtime), job)
        return
    wire = wire.routed(exchange, key, properties | job_properties(task), priority)
    for queue in queues:
        job = wire.checked_job(queue, priority, runtime.app)
        if not place(runtime, task, job, call, canvas, wire.headers):
            return  # The broker copies it to the other queues.


def job_properties(task: Any) -> dict[str, Any]:
    """What a stored message says of its Job."""
    return {MAX_ATTEMPTS_PROPERTY: task.max_attempts, RULES_PROPERTY: task.flow_rules and True}


def place(runtime: Runtime, task: Any, job: NewJob, call: Call, canvas: Any, headers: Any) -> bool:
    """Return whether it goes to the storage, and not to the broker."""
    storage = _storage(runtime)
    if task.flow_rules:
        job = _under_rules(runtime, task, job, call, canvas, headers)
    elif runtime.broker is Broker.OTHER and _takes_the_broker(runtime, task, job):
        buffer.put(runtime, Outlet.of(runtime), job)
        return False
    buffer.put(runtime, storage, job)
    return True


def _storage(runtime: Runtime) -> Any:
    pile = buffer.current_buffer()
    if pile and pile.storage:
        return runtime.storage if pile.storage is True else pile.storage
    return runtime.lasting_storage


def _queues(runtime: Runtime, exchange: str, key: str) -> list[str]:
    if not exchange:
        return [key]
    saved = runtime.lasting_storage if runtime.broker is Broker.STORAGE else None
    return routing.destinations(exchange, key, runtime.app.amqp.queues.values(), saved)


def _is_broadcast(runtime: Runtime, exchange: str) -> bool:
    declared = (queue.exchange for queue in runtime.app.amqp.queues.values())
    return any(one and one.name == exchange and one.type == "fanout" for one in declared)


def _takes_the_broker(runtime: Runtime, task: Any, job: NewJob) -> bool:
    if job.priority or job.delay or len(job.message) > MAX_BROKER_BYTES:
        return False
    pile, queue = buffer.current_buffer(), runtime.app.amqp.queues.get(job.queue)
    # A broker may deliver twice, and a queue that is not durable goes with its restart.
    return task.max_attempts != 1 and not (pile and pile.storage) and bool(queue and queue.durable)


def _under_rules(
    runtime: Runtime, task: Any, job: NewJob, call: Call, canvas: Any, headers: Any
) -> NewJob:
    rules = task.flow_rules
    require_full(_storage(runtime), f"{task.name}'s {rules.features}")
    followed = any(canvas.get(part) for part in ("chain", "chord", "callbacks"))
    if rules.bulk_size and (followed or canvas.get("errbacks")):
        raise _bulk_has_no_result(task.name)
    scope = scope_of(headers, runtime.settings.scope_headers)
    salt = runtime.flow_salt
    try:
        cells = rules.cells(task, call, salt, scope)
    except Exception as error:  # A key function may raise anything.
        interruption.reraise(error)
        if call.packing is None:
            raise
        return job  # A step of a canvas. Its own worker will meet the same error, and fail it.
    standalone = not (followed or headers.get("group") or _continues_a_canvas(job.id))
    tied: NewJob = rules.apply(job, cells, standalone)
    return tied


def check_chain(runtime: Runtime, steps: Any) -> None:
    """Now, and not once the steps before it have run. Celery lists the last step first."""
    for step in (steps or ())[1:]:
        task: Any = runtime.tasks.get(step["task"])
        if is_job(task) and task.bulk:
            raise _bulk_has_no_result(task.name)


def _bulk_has_no_result(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} is a bulk Job, and has no result of its own to pass on; take it out of the "
        "chain, chord or link, or use a batch"
    )


def _continues_a_canvas(task_id: str) -> bool:
    """Whether the running task is sending its own successor, whose result someone may await."""
    if not (parent := get_current_worker_task()):
        return False
    request = parent.request
    steps = [*(request.chain or ()), *(request.callbacks or ()), *filter(None, [request.chord])]
    return task_id == request.id or any(
        step.get("options", {}).get("task_id") == task_id for step in steps
    )
