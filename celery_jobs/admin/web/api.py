"""The HTTP API. Listings are JSON arrays, and an error is `{"error": "…"}`."""

import json
import threading
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

from flask import Blueprint, Response, abort

from celery_jobs import parsing
from celery_jobs.admin import actions, confirmations, display, overview
from celery_jobs.admin.details import details
from celery_jobs.admin.plans import Plan
from celery_jobs.admin.selection import FIELDS, Scan, full_storage
from celery_jobs.admin.web import metrics
from celery_jobs.admin.web.requests import flag, jobs, parameters, runtime, selection, window
from celery_jobs.errors import ConfigurationError
from celery_jobs.listing import Listing
from celery_jobs.target import Target

routes = Blueprint("api", __name__)

ACTIONS = '<any(retry, delete, cancel, "run-now"):action>'
ROWS = 100
MAX_WORK_JOBS = 10_000
MAX_WORK_SECONDS = 300
#: Each stream holds one of the server's threads.
MAX_STREAMS = 8
KEEPALIVE_SECONDS = 2
_streams = threading.BoundedSemaphore(MAX_STREAMS)


@routes.get("/api/status")
def status() -> Any:
    listing = Listing(runtime())
    return {
        "queues": overview.queues(runtime(), listing),
        "workers": overview.workers(runtime(), listing),
    }


@routes.get("/api/<any(pending, running, failed, history, search):which>")
def listing(which: str) -> Any:
    given = parameters(*FIELDS, *["id"] * (which == "history"), "offset", "limit", "reveal")
    scan, reveal = Scan(runtime(), selection(given)), flag(given, "reveal")
    found = islice(filter(None, scan.find(which, given.get("id"))), *window(given, ROWS))
    rows = [display.summary(job, scan.listing, reveal) for job in found]
    unread = scan.search and scan.search.unread
    return rows, {"X-Searched-In-Part": str(unread)} if unread else {}


@routes.get("/api/failures")
def failures() -> Any:
    scan = Scan(runtime(), selection(parameters("queue", "name", "error", "search")))
    text = (scan.chosen.search or "").strip().casefold()
    return [
        group._asdict() | {"latest": display.iso(group.latest), "first": display.iso(group.first)}
        for group in scan.groups
        if text in f"{group.queue}\n{group.name}\n{group.error}".casefold()
    ]


@routes.get("/api/names")
def names() -> Any:
    hours = parsing.integer("hours", parameters("hours").get("hours", 1), 1, 24)
    since, rows = overview.by_name(runtime(), hours)
    return {"since": since, "names": rows}


@routes.get("/api/batches")
def batches() -> Any:
    return overview.recent_batches(runtime(), window(parameters("limit"), ROWS)[1])


@routes.get("/api/jobs")
@routes.get("/api/jobs/<path:id>")
def job(id: str | None = None) -> Any:
    given = parameters("key", "reveal")
    return details(Target.parse(id, given.get("key")), runtime(), flag(given, "reveal"))


@routes.post(f"/api/{ACTIONS}")
@routes.post(f"/api/{ACTIONS}/<path:id>")
def act(action: str, id: str | None = None) -> Any:
    choosers = () if id else (*FIELDS, "all", "plan")
    given = parameters(*choosers, "key", "alone", "terminate", "dry_run")
    plan, is_dry = _plan(action, id, given), flag(given, "dry_run")
    apply = partial(
        plan.apply, runtime(), alone=flag(given, "alone"), stop=flag(given, "terminate")
    )
    if is_dry:
        token = confirmations.save(full_storage(runtime()), plan)
        return {"plan": token, "jobs": plan.count, "running": plan.running, "names": plan.names}
    if "plan" in given:
        return confirmations.once(full_storage(runtime()), given["plan"], apply)
    if plan.note:
        return {**apply(), "keys": [key for page in plan.keys for key in page], "note": plan.note}
    return apply()


def _plan(action: str, id: str | None, given: dict[str, str]) -> Plan:
    chosen, is_named = selection(given), bool(id) or "key" in given
    if is_named + bool(chosen) + flag(given, "all") + ("plan" in given) != 1:
        raise ConfigurationError(
            "Say which jobs in one way: by key, by filters, with all=1, or with a plan"
        )
    if is_named:
        return Plan.of_target(runtime(), action, Target.parse(id, given.get("key")))
    if "plan" in given:
        return confirmations.load(full_storage(runtime()), given["plan"], action)
    return Plan.of_selection(Scan(runtime(), chosen), action)


@routes.post("/api/<any(pause, resume):action>/<path:queue>")
def pause(action: str, queue: str) -> Any:
    parameters()
    paused = action == "pause"
    return {"queue": actions.set_paused(runtime(), queue, paused), "paused": paused}


@routes.post("/api/batches/<id>/cancel")
def cancel_batch(id: str) -> Any:
    parameters()
    actions.cancel_batch(runtime(), id)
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
