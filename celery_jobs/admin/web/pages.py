"""The dashboard's pages, but for its lists. They work without JavaScript, which refreshes them."""

from flask import Blueprint

from celery_jobs import parsing
from celery_jobs.admin import details, overview
from celery_jobs.admin.web import charts, links
from celery_jobs.admin.web.rendering import render
from celery_jobs.admin.web.requests import filled, flag, runtime
from celery_jobs.listing import Listing
from celery_jobs.target import Target

routes = Blueprint("pages", __name__)

BATCHES = 100


def _hours() -> int:
    return parsing.integer("hours", filled("hours").get("hours", 1), 1, 24)


@routes.get("/")
def home() -> str:
    hours, listing = _hours(), Listing(runtime())
    return render(
        "home.html",
        hours=hours,
        charts=charts.of(overview.timeline(runtime(), hours * 60), hours),
        queues=overview.queues(runtime(), listing),
        workers=overview.workers(runtime(), listing),
    )


@routes.get("/names")
def names() -> str:
    since, rows = overview.by_name(runtime(), hours := _hours())
    return render("names.html", hours=hours, since=since, names=rows)


@routes.get("/batches")
def batches() -> str:
    id = filled("id").get("id")
    if id is None:
        found = overview.recent_batches(runtime(), BATCHES)
    else:
        found = overview.batches_of(runtime(), [parsing.label("id", id)])
    return render("batches.html", batches=found, id=id, limit=BATCHES)


@routes.get("/job")
def job() -> str:
    given = filled("key", "id", "ended", "reveal", "back")
    target, reveal = Target.parse(given.get("id"), given.get("key")), flag(given, "reveal")
    found = details.details(target, runtime(), reveal, given.get("ended"))
    return render(
        "job.html",
        job=found,
        given=given,
        revealed=reveal,
        back=links.checked(given.get("back"), ""),
        parents=details.relatives([found["parent_id"]] if found["parent_id"] else [], runtime()),
        children=details.relatives(found["children"], runtime()),
    )
