"""The HTTP API. Listings are JSON arrays, and an error is `{"error": "…"}`."""

import json
import threading
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from flask import Blueprint, Response, abort

from celery_jobs import parsing
from celery_jobs.admin import actions, display, overview
from celery_jobs.admin.selection import FIELDS, Selection
from celery_jobs.admin.web import metrics
from celery_jobs.admin.web.requests import flag, jobs, parameters, runtime, selection, window
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.target import Target

routes = Blueprint("api", __name__)

ROWS = 100
MAX_WORK_JOBS = 10_000
MAX_WORK_SECONDS = 300
#: Each stream holds one of the server's threads.
MAX_STREAMS = 8
KEEPALIVE_SECONDS = 2
_streams = threading.BoundedSemaphore(MAX_STREAMS)


@routes.get("/api/status")
def status() -> Any:
    return {"queues": overview.queues(runtime()), "workers": overview.workers(runtime())}


@routes.get("/api/<any(pending, failed):which>")
def listing(which: str) -> Any:
    given = parameters(*FIELDS, "offset", "limit", "reveal")
    chosen, reveal = selection(given), flag(given, "reveal")
    found = chosen.failed(runtime()) if which == "failed" else chosen.unfinished(runtime())
    return [display.summary(job, runtime(), reveal) for job in islice(found, *window(given, ROWS))]


@routes.get("/api/failures")
def failures() -> Any:
    return [
        group._asdict() | {"latest": overview.instant(group.latest)}
        for group in selection(parameters("queue", "name", "error", "search")).groups(runtime())
    ]


@routes.get("/api/batches")
def batches() -> Any:
    return overview.recent_batches(runtime(), window(parameters("limit"), ROWS)[1])


@routes.get("/api/jobs")
@routes.get("/api/jobs/<path:id>")
def job(id: str | None = None) -> Any:
    given = parameters("key", "reveal")
    return display.details(Target.parse(id, given.get("key")), runtime(), flag(given, "reveal"))


@routes.post("/api/<any(retry, delete, cancel):action>/<path:id>")
def act_on_id(action: str, id: str) -> Any:
    return _act_on_target(action, id, parameters("key", "alone"))


@routes.post("/api/<any(retry, delete, cancel):action>")
def act(action: str) -> Any:
    given = parameters(*FIELDS, "key", "all", "alone")
    chosen = selection(given)
    if ("key" in given) + bool(chosen) + flag(given, "all") != 1:
        raise ConfigurationError("Say which jobs in one way: by key, by filters, or with all=1")
    if "key" in given:
        return _act_on_target(action, None, given)
    return apply_to_many(action, chosen, flag(given, "alone"))


def _act_on_target(action: str, id: str | None, given: dict[str, str]) -> dict[str, Any]:
    plan = actions.Plan.make(runtime(), action, Target.parse(id, given.get("key")))
    counts = {actions.PAST_TENSE[action]: plan.apply(flag(given, "alone"))}
    if plan.note:
        return {**counts, "keys": [job.key for job in plan.jobs], "note": plan.note}
    return counts


def apply_to_many(action: str, chosen: Selection, alone: bool) -> dict[str, int]:
    if action == "retry":
        return chosen.retry(runtime(), alone)
    return chosen.delete(runtime()) if action == "delete" else chosen.cancel(runtime())


@routes.post("/api/<any(pause, resume):action>/<path:queue>")
def pause(action: str, queue: str) -> Any:
    paused = action == "pause"
    return {"queue": actions.set_paused(runtime(), queue, paused), "paused": paused}


@routes.post("/api/batches/<id>/cancel")
def cancel_batch(id: str) -> Any:
    if (batch := jobs().get_batch(id)) is None:
        raise JobNotFound(f"No batch has the id {id!r}")
    batch.cancel()
    return {"cancelled": 1}


@routes.post("/api/work")
def work() -> Any:
    given = parameters("limit", "max_seconds", "queues")
    limit = parsing.integer("limit", given.get("limit", 10), 1, MAX_WORK_JOBS)
    seconds = parsing.integer("max_seconds", given.get("max_seconds", 25), 1, MAX_WORK_SECONDS)
    return {"ran": jobs().process(limit, given.get("queues"), max_seconds=seconds)}


@routes.get("/api/events")
def events() -> Response:
    reveal = flag(parameters("reveal"), "reveal") or not runtime().settings.keyring
    listener = jobs().listen()
    if not _streams.acquire(blocking=False):
        listener.close()
        abort(429, f"{MAX_STREAMS} event streams are open; close one")

    def stream() -> Iterator[str]:
        yield ": listening\n\n"
        while True:
            if (event := listener.get(KEEPALIVE_SECONDS)) is None:
                yield ":\n\n"  # A write is the only way to learn that the client has gone.
                continue
            fields = {name: value for name, value in asdict(event).items() if value is not None}
            if event.error and not reveal:
                fields["error"] = event.error.partition(":")[0]
            yield f"event: {event.type}\ndata: {json.dumps(fields)}\n\n"

    response = Response(stream(), mimetype="text/event-stream")
    response.call_on_close(listener.close)
    response.call_on_close(_streams.release)
    return response


@routes.get("/metrics")
def prometheus() -> Response:
    return Response(metrics.render(runtime()), content_type=metrics.CONTENT_TYPE)
