"""Puts a failed job back in its queue."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_jobs.backend.chords import StorageBackend
from celery_jobs.errors import ChordFailed, DecryptionError, UnreadableMessage
from celery_jobs.interruption import reraise
from celery_jobs.message import ALONE_PROPERTY, Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record


class Replayed(NamedTuple):
    """A job that someone else has retried or deleted meanwhile is in neither count."""

    retried: int
    #: Members of a chord that has failed.
    skipped: int


def replay(
    records: Sequence[Record], runtime: Runtime, alone: bool, *, skip_chords: bool = False
) -> Replayed:
    """Retry these failed jobs, and clear the results that their failures stored.

    A member of a failed chord raises `ChordFailed`, unless `alone` runs it without the chord or
    `skip_chords` leaves it failed.
    """
    fresh = []
    results: defaultdict[Any, list[str]] = defaultdict(list)
    for record in records:
        task = runtime.tasks.get(record.name)
        backend = task.backend if task else runtime.app.backend
        try:
            message, ids = _prepare_retry(record, runtime, backend, alone)
        except ChordFailed:
            if not skip_chords:
                raise
        else:
            fresh.append(record._replace(message=message))
            results[backend] += ids
    # Clear results before the retry, or a quick worker's new result could be the one cleared.
    for backend, ids in results.items():
        _forget_failures(backend, ids)
    retried = runtime.storage.retry(fresh) if fresh else 0
    runtime.wake_runners()
    return Replayed(retried, len(records) - len(fresh))


def _prepare_retry(
    record: Record, runtime: Runtime, backend: Any, alone: bool
) -> tuple[bytes, list[str]]:
    """Return the message to retry with, and the ids of the results that the failure stored."""
    try:
        unpacked = Message.unpack(record.message)
    except UnreadableMessage:  # Perhaps a newer release wrote it, and a newer worker can run it.
        return record.message, [record.id]
    try:
        canvas = unpacked.payload(runtime.encryption, runtime.accept)[2]
    except Exception as error:  # A serializer may raise anything.
        reraise(error)
        canvas = None
    if alone:
        unpacked.properties[ALONE_PROPERTY] = True
    elif not unpacked.properties.get(ALONE_PROPERTY) and _chord_has_failed(
        record, unpacked, canvas, backend
    ):
        raise ChordFailed(
            f"Job {record.id} belongs to a chord that has already failed, and whose body will not "
            "run; dispatch the chord again, or pass alone=True to run just this job"
        )
    changed = alone or unpacked.headers.pop("expires", None)
    unpacked.headers["expires"] = None
    later = _later_ids((canvas or {}).get("chain") or ())
    return unpacked.pack() if changed else record.message, [record.id, *later]


def _forget_failures(backend: Any, ids: list[str]) -> None:
    if isinstance(backend, StorageBackend):
        backend.forget_failures(ids)
    else:
        for task_id in ids:
            if _has_failed(backend, task_id):
                backend.forget(task_id)


def _chord_has_failed(
    job: Record, unpacked: Message, canvas: dict[str, Any] | None, backend: Any
) -> bool:
    # A message that was refused never ran, so it has not failed its chord.
    ran = job.attempts > 0
    if canvas is None:
        return ran and bool(unpacked.headers.get("group"))
    steps = [canvas, *(step.get("options") or {} for step in canvas.get("chain") or ())]
    body = next((step["chord"] for step in steps if step.get("chord")), None)
    return body is not None and (ran or _has_failed(backend, body["options"].get("task_id")))


def _later_ids(steps: Any) -> Iterator[str]:
    """Yield the ids of a chain's remaining steps, which Celery marks as failed too."""
    for step in steps:
        if task_id := (step.get("options") or {}).get("task_id"):
            yield task_id
        if step.get("subtask_type") == "chord":
            yield from _later_ids([step["kwargs"]["body"]])


def _has_failed(backend: Any, task_id: str | None) -> bool:
    if not task_id or isinstance(backend, DisabledBackend | RPCBackend):
        return False
    try:
        meta = backend.get_task_meta(task_id, cache=False)
    except DecryptionError:
        return False
    return meta["status"] in states.EXCEPTION_STATES
