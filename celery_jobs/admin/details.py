"""All that is known of one job, whether it waits, runs, has failed or is in history."""

from contextlib import suppress
from itertools import islice
from typing import Any

from celery_jobs import attempt_errors, entries, parsing, search
from celery_jobs.admin import display
from celery_jobs.admin.selection import full_storage
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.entries import Entry
from celery_jobs.errors import JobNotFound, UnreadableMessage
from celery_jobs.listing import Listing
from celery_jobs.message import Message
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.queued_job import QueuedJob
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record
from celery_jobs.target import Target

MAX_ARGUMENT_CHARACTERS = 20_000
#: How many past jobs with the same id are named, and how many relatives are looked up.
MAX_NAMESAKES, MAX_RELATIVES = 50, 20


def details(
    target: Target, runtime: Runtime, reveal: bool, finished_at: str | None = None
) -> dict[str, Any]:
    """`finished_at` tells apart past tasks that came over a stock broker, and so have no key."""
    listing = Listing(runtime)
    if not full_storage(runtime).knows_the_time:
        listing.storage.read_clock()
    if (source := _find(target, listing, finished_at)) is None:
        why = "history does not have it" if runtime.settings.history else "jobs_history is 0"
        raise JobNotFound(f"No stored job has {target}, and {why}")
    job, facts = listing.view_live(source), _facts(source, listing)
    is_hidden = facts["encrypted"] and not reveal
    errors = list(attempt_errors.read(source.errors, job.id, display.keyring(runtime, reveal)))
    children = [id for error in errors for id in error.children] + facts.pop("children")
    return {
        **display.summary(source, listing, reveal),
        **facts,
        "arguments": HIDDEN if is_hidden else _arguments(source, runtime),
        **_output(job, source, is_hidden),
        "errors": [
            {**vars(error), "time": display.iso(error.time), **_times(error)} for error in errors
        ],
        "children": list(dict.fromkeys(children)),
        "other_keys": _other_keys(source, listing),
    }


def _find(
    target: Target, listing: Listing, finished_at: str | None = None
) -> Record | Entry | None:
    """A job leaves the queue and enters history in one write, so in this order it is not missed."""
    if not finished_at:
        if job := target.latest(listing.storage):
            return job
        for task in target.running_tasks(listing.fleet) if target.key is None else ():
            return task
    for entry in listing.history(target.id):
        if target.key in (None, entry.key) and finished_at in (
            None,
            display.iso(entry.finished_at),
        ):
            return entry
    return None


def relatives(ids: list[str], runtime: Runtime) -> list[dict[str, Any]]:
    """Each id, and for the first few the summary of the latest job that has it."""
    listing, rows = Listing(runtime), [{"id": id} for id in ids]
    for row in rows[:MAX_RELATIVES]:
        if parsing.is_label(row["id"]) and (job := _find(Target(row["id"]), listing)):
            row |= display.summary(job, listing)
    return rows


def _other_keys(job: Record | Entry, listing: Listing) -> list[int]:
    stored = {other.key for other in listing.storage.find([job.id])}
    past = {other.key for other in islice(listing.history(job.id), MAX_NAMESAKES)}
    return sorted((stored | past) - {0, job.key})


def _facts(job: Record | Entry, listing: Listing) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "encrypted": False,
        "in_group": False,
        "parent_id": None,
        "children": [],
    }
    if isinstance(job, Entry):
        known = {"encrypted": job.is_sealed, "children": job.children}
        return facts | known | {"parent_id": job.parent or None}
    start = listing.start_of(job)
    facts["encrypted"] = '"sealed"' in job.errors or bool(start and start.live.is_sealed)
    with suppress(UnreadableMessage):
        message = Message.unpack(job.message)
        parent = message.headers.get("parent_id")
        facts["encrypted"] = facts["encrypted"] or message.content_type == CONTENT_TYPE
        facts["in_group"] = bool(message.headers.get("group"))
        facts["parent_id"] = parent if parsing.is_label(parent) and parent != job.id else None
    return facts


def _arguments(job: Record | Entry, runtime: Runtime) -> str | None:
    """None where they are not kept."""
    if not (job.contents if isinstance(job, Entry) else job.key):
        return None
    try:
        text = search.written(search.read_call(job, runtime))
    except UnreadableMessage as error:
        text = f"<unreadable: {error}>"
    except Exception:  # A serializer may raise anything.
        text = "<not shown: it is damaged, or in a format that could run code, such as pickle>"
    return entries.storable(attempt_errors.shorten(text, MAX_ARGUMENT_CHARACTERS))


def _output(job: QueuedJob, source: Record | Entry, is_hidden: bool) -> dict[str, str | None]:
    """The result, and the log of the attempt that is running or that ended the job."""
    has_result = isinstance(source, Entry) and source.contents and job.state == "completed"
    has_log = job.state == "running" or (isinstance(source, Entry) and source.contents)
    if is_hidden:
        return {"result": HIDDEN if has_result else None, "logs": HIDDEN if has_log else None}
    own_logs = job.logs[len(job.errors) :] if has_log else ()
    return {"result": repr(job.result) if has_result else None, "logs": next(iter(own_logs), None)}


def _times(error: attempt_errors.AttemptError) -> dict[str, Any]:
    ran = error.started_at and round((error.time - error.started_at).total_seconds(), 4)
    return {"started_at": display.iso(error.started_at), "run_seconds": ran}
