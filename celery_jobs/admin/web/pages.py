"""The dashboard's pages. They work without JavaScript, which only keeps them fresh."""

import math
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
from celery_jobs.target import Target

routes = Blueprint("pages", __name__)

ROWS = 50
#: Waiting jobs have no index by name or age, so a page looks at no more than this many.
MAX_LOOKED_AT = 5000
_COUNTS = ("retried", "skipped", "deleted", "cancelled")


def _given(*known: str) -> dict[str, str]:
    """Return the parameters without the empty ones, which a form sends too."""
    return {
        name: text
        for name, text in parameters(*known, *_COUNTS, "shared_by").items()
        if text.strip()
    }


@routes.context_processor
def _report() -> dict[str, Any]:
    """Give each page what the action that redirected to it has done."""
    counts = {name: request.args.get(name, type=int) for name in _COUNTS}
    return {
        "done": {name: count for name, count in counts.items() if count is not None},
        "shared_by": request.args.get("shared_by", type=int),
    }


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
    if chosen.search and (found := full_storage(runtime()).get(chosen.search)):
        return redirect(url_for(".job", key=found.key, id=found.id))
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
    given = _given("key", "id", "reveal")
    reveal = flag(given, "reveal")
    found = display.details(Target.parse(given.get("id"), given.get("key")), runtime(), reveal)
    return render_template("job.html", job=found, revealed=reveal)


@routes.route("/<any(retry, delete, cancel):action>", methods=["GET", "POST"])
def act(action: str) -> Any:
    """GET asks for confirmation, and POST acts."""
    given = _given(*FIELDS, "key", "id", "alone", "until")
    filters: dict[str, Any] = {name: given[name] for name in FIELDS if name in given}
    back = "pages.pending" if action == "cancel" else "pages.failed"
    if request.method != "POST":
        given.pop("until", None)
        return _confirmation(action, given, url_for(back, **filters))
    alone = flag(given, "alone")
    if plan := _plan(action, given):
        done = {actions.PAST_TENSE[action]: plan.apply(alone), "shared_by": plan.shared_by}
    else:
        chosen = replace(selection(given), until=parsing.seconds("until", given.get("until")))
        done = api.apply_to_many(action, chosen, alone)
    report: dict[str, Any] = {
        name: count for name, count in done.items() if count or name == actions.PAST_TENSE[action]
    }
    return redirect(url_for(back, **filters, **report), 303)


def _plan(action: str, given: dict[str, str]) -> actions.Plan | None:
    """Return None unless a key or an id is given. With one, filters only say where to go back."""
    if "key" not in given and "id" not in given:
        return None
    until = parsing.seconds("until", given["until"]) if "until" in given else math.inf
    return actions.Plan.make(
        runtime(), action, Target.parse(given.get("id"), given.get("key")), until
    )


def _confirmation(action: str, given: dict[str, str], back: str) -> str:
    """Ask with a form that cannot reach a later job: it has the job's key, or the present time."""
    chosen, count = selection(given).as_of_now(runtime()), None
    if plan := _plan(action, given):
        if (count := len(plan.jobs)) == 1:
            given = {**given, "key": str(plan.jobs[0].key), "id": plan.jobs[0].id}
    elif action != "cancel":
        count = chosen.count_failed(runtime())
    return render_template(
        "confirm.html",
        action=action,
        given=given,
        until=chosen.until,
        count=count,
        note=plan and plan.note,
        back=back,
    )


@routes.post("/<any(pause, resume):action>")
def pause(action: str) -> Any:
    actions.set_paused(runtime(), _given("queue").get("queue", ""), action == "pause")
    return redirect(url_for(".home"), 303)


@routes.post("/batches/<id>/cancel")
def cancel_batch(id: str) -> Any:
    api.cancel_batch(id)
    return redirect(url_for(".batches"), 303)
