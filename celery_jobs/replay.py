"""Puts a failed job back in its queue."""

from collections.abc import Iterator
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_jobs.errors import ChordFailed, DecryptionError, UnreadableMessage
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record
from celery_jobs.transport.wire import ALONE_PROPERTY, Wire


def replay(record: Record, runtime: Runtime, alone: bool) -> bool:
    """Return False if someone else has retried or deleted it meanwhile."""
    try:
        wire = Wire.unpack(record.message)
    except UnreadableMessage:  # Perhaps a newer release wrote it, and a newer worker can run it.
        return bool(runtime.storage.retry([record]))
    job = QueuedJob.of(record, runtime)
    canvas = job._payload[2] if job._payload else {}
    task = runtime.app.tasks.get(record.name)
    backend = task.backend if task else runtime.app.backend
    if alone:
        wire.properties[ALONE_PROPERTY] = True
    elif not wire.properties.get(ALONE_PROPERTY) and _chord_has_failed(job, wire, canvas, backend):
        raise ChordFailed(
            f"Job {record.id} belongs to a chord that has already failed, and whose body will not "
            "run; dispatch the chord again, or pass alone=True to run just this job"
        )
    # First, or a quick worker's new result could be the one that is cleared.
    for task_id in (record.id, *_later_ids(canvas.get("chain") or ())):
        if _has_failed(backend, task_id):
            backend.forget(task_id)
    wire.headers["expires"] = None
    return bool(runtime.storage.retry([record._replace(message=wire.pack())]))


def _chord_has_failed(job: QueuedJob, wire: Wire, canvas: dict[str, Any], backend: Any) -> bool:
    # A message that was refused never ran, so its chord has not heard of it.
    ran = job.attempts > 0
    if job._payload is None:
        return ran and bool(wire.headers.get("group"))
    steps = [canvas, *(step.get("options") or {} for step in canvas.get("chain") or ())]
    body = next((step["chord"] for step in steps if step.get("chord")), None)
    return body is not None and (ran or _has_failed(backend, body["options"].get("task_id")))


def _later_ids(steps: Any) -> Iterator[str]:
    """Celery marks the rest of a chain as failed too."""
    for step in steps:
        if task_id := (step.get("options") or {}).get("task_id"):
            yield task_id
        if step.get("subtask_type") == "chord":
            yield from _later_ids([step["kwargs"]["body"]])


def _has_failed(backend: Any, task_id: str | None) -> bool:
    if not task_id or isinstance(backend, DisabledBackend | RPCBackend):
        return False
    try:
        meta = backend._get_task_meta_for(task_id)
    except DecryptionError:
        return False
    return meta["status"] in states.EXCEPTION_STATES
