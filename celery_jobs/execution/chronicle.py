"""Puts down what an attempt has done: for its error's line, or as the job's entry in history."""

import time
from itertools import islice
from typing import Any

from celery_jobs import attempt_errors, entries, parsing
from celery_jobs.attempt_errors import Run
from celery_jobs.execution.attempt import Attempt
from celery_jobs.flow import membership
from celery_jobs.storage import HistoryEntry

MAX_CHILDREN = 100
#: An entry drops its oldest errors beyond this size.
MAX_ERRORS_BYTES = 128 * 1024


def started_at(attempt: Attempt) -> float:
    """By the storage's clock, or 0 if it has not started."""
    return attempt.began and time.time() + attempt.clock_offset - time.monotonic() + attempt.began


def run_of(attempt: Attempt) -> Run:
    return Run(
        attempt.worker if attempt.began else "",
        started_at(attempt),
        time.time() + attempt.clock_offset,
        _child_ids(attempt) if attempt.children else [],
        attempt.progress,
        attempt.log.text() if attempt.log else "",
    )


def _child_ids(attempt: Attempt) -> list[str]:
    results = (one for child in attempt.children for one in getattr(child, "results", [child]))
    ids = (one.id for one in results if one.id != attempt.id and parsing.is_label(one.id))
    return list(islice(ids, MAX_CHILDREN))


def keep_arguments(attempt: Attempt) -> None:
    """Call it before the job runs, as the job may change them."""
    if attempt.keeps_history and attempt.keeps_contents and attempt.payload:
        args, kwargs, _ = attempt.payload
        may_fit = attempt.size < 4 * entries.MAX_VALUE_BYTES
        as_json = may_fit and entries.as_json([list(args), kwargs])
        attempt.arguments = as_json or entries.describe(args, kwargs)


def entry_of(attempt: Attempt, run: Run, state: Any) -> HistoryEntry | None:
    record, room = attempt.record, attempt.runtime.settings.retention_bytes
    id, errors = record.id if record else str(attempt.id), attempt.past_errors
    if getattr(attempt.task, "is_internal", False) or not (record or parsing.is_label(id)):
        return None
    if errors:
        errors = attempt_errors.extend(errors, "", MAX_ERRORS_BYTES)
        if not (attempt.secret or attempt.keeps_contents):
            errors = attempt_errors.without_text(errors)
    contents = _contents(attempt, id, run) if attempt.keeps_contents else b""
    entry = entries.Entry(
        version=1,
        key=record.key if record else 0,
        id=id,
        name=attempt.name,
        queue=record.queue if record else attempt.queue,
        priority=record.priority if record else 0,
        state=state,
        attempts=attempt.attempts + bool(attempt.began),
        created_at=record.created_at if record else 0.0,
        available_at=record.available_at if record else 0.0,
        started_at=run.started_at,
        finished_at=run.finished_at,
        worker=run.worker,
        batch=(record and record.locks and membership.batch_id_of(record)) or "",
        parent=attempt.parent_id,
        children=run.children,
        progress=run.progress,
        errors=errors,
        is_sealed=bool(attempt.keyring),
        contents=contents,
    )
    data = entries.encode(entry)
    return HistoryEntry(id, data, room) if len(data) < room else None


def _contents(attempt: Attempt, id: str, run: Run) -> bytes:
    if not attempt.arguments:
        keep_arguments(attempt)
    contents = entries.Contents(attempt.arguments or b'""', logs=run.logs)
    if (value := attempt.returned) is not None and not attempt.ignores_result:
        contents.result = entries.as_json(value) or entries.describe([value], {})
    return entries.pack_contents(contents, id, attempt.keyring)
