"""The dashboard's pages. They work without JavaScript, which only keeps them fresh."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from flask import Blueprint, redirect, render_template, request, url_for

from celery_jobs import parsing
from celery_jobs.admin import actions, display, overview
from celery_jobs.admin.selection import FIELDS, STATES, full_storage
from celery_jobs.admin.web import api
from celery_jobs.admin.web.requests import flag, parameters, runtime, selection, window
from celery_jobs.storage import Record

routes = Blueprint("pages", __name__)

ROWS = 50
#: Waiting jobs have no index by name or age, so a page looks at no more than this many.
MAX_LOOKED_AT = 5000
_COUNTS = ("retried", "skipped", "deleted", "cancelled")


def _given(*known: str) -> dict[str, str]:
    """A form sends its empty fields too."""
    return {name: text for name, text in parameters(*known, *_COUNTS).items() if text.strip()}


@routes.context_processor
def _report() -> dict[str, Any]:
    counts = {name: request.args.get(name, type=int) for name in _COUNTS}
    return {"done": {name: count for name, count in counts.items() if count is not None}}


@routes.get("/")
def home() -> str:
    hours = parsing.integer("hours", _given("hours").get("hours", 1), 1, 24)
    return render_template(
        "home.html",
        hours=hours,
        timeline=overview.timeline(runtime(), hours * 60),
        queues=overview.queues(runtime()),
        workers=overview.workers(runtime()),
    )


def _listing(template: str, given: dict[str, str], jobs: Iterable[Record], **values: Any) -> str:
    first, end = window(given, ROWS)
    rows = [display.summary(job, runtime()) for job in islice(jobs, first, end + 1)]
    return render_template(
        template,
        jobs=rows[:ROWS],
        filters={name: given[name] for name in FIELDS if name in given},
        earlier=max(0, first - ROWS) if first else None,
        later=end if len(rows) > ROWS else None,
        **values,
    )


@routes.get("/failed")
def failed() -> Any:
    given = _given(*FIELDS, "offset")
    chosen = selection(given)
    if chosen.search and full_storage(runtime()).get(chosen.search):
        return redirect(url_for(".job", id=chosen.search))
    groups = chosen.groups(runtime())
    shown = [one._asdict() | {"latest": overview.instant(one.latest)} for one in groups[:ROWS]]
    total = None if chosen.has_age else sum(group.jobs for group in groups)
    jobs = chosen.failed(runtime(), groups if chosen else None)
    return _listing("failed.html", given, jobs, groups=shown, total=total)


@routes.get("/pending")
def pending() -> str:
    given = _given(*FIELDS, "offset")
    look_at = window(given, ROWS)[1] + MAX_LOOKED_AT
    jobs = selection(given).unfinished(runtime(), look_at)
    return _listing("pending.html", given, jobs, states=STATES, look_at=look_at)


@routes.get("/batches")
def batches() -> str:
    return render_template("batches.html", batches=overview.recent_batches(runtime(), 2 * ROWS))


@routes.get("/job")
def job() -> str:
    given = _given("id", "reveal")
    reveal = flag(given, "reveal")
    found = display.details(given.get("id", ""), runtime(), reveal)
    return render_template("job.html", job=found, revealed=reveal)


@routes.route("/<any(retry, delete, cancel):action>", methods=["GET", "POST"])
def act(action: str) -> Any:
    """GET asks for confirmation, and POST acts."""
    given = _given(*FIELDS, "id", "alone", "until")
    filters: dict[str, Any] = {name: given[name] for name in FIELDS if name in given}
    back, chosen = "pages.pending" if action == "cancel" else "pages.failed", selection(given)
    if request.method != "POST":
        given.pop("until", None)
        counted = action != "cancel" and "id" not in given
        return render_template(
            "confirm.html",
            action=action,
            given=given,
            until=chosen.as_of_now(runtime()).until,
            count=chosen.count_failed(runtime()) if counted else None,
            back=url_for(back, **filters),
        )
    if "id" in given:
        done = api.apply_to_one(action, given["id"], flag(given, "alone"))
    else:
        chosen = replace(chosen, until=parsing.seconds("until", given.get("until")))
        done = api.apply_to_many(action, chosen, flag(given, "alone"))
    report: dict[str, Any] = {name: n for name, n in done.items() if n or name != "skipped"}
    return redirect(url_for(back, **filters, **report), 303)


@routes.post("/<any(pause, resume):action>")
def pause(action: str) -> Any:
    actions.set_paused(runtime(), _given("queue").get("queue", ""), action == "pause")
    return redirect(url_for(".home"), 303)


@routes.post("/batches/<id>/cancel")
def cancel_batch(id: str) -> Any:
    api.cancel_batch(id)
    return redirect(url_for(".batches"), 303)
