"""The pages that list jobs."""

from typing import Any

from flask import Blueprint, Response

from celery_jobs import parsing
from celery_jobs.admin import overview
from celery_jobs.admin.selection import FIELDS, Scan, Selection, full_storage
from celery_jobs.admin.web import rendering
from celery_jobs.admin.web.paging import Page
from celery_jobs.admin.web.requests import filled, flag, runtime, selection
from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.records import WAITING

routes = Blueprint("lists", __name__)

#: How many kinds of failure are shown until all are asked for.
KINDS = 10
MAX_PAGE = 100_000


@routes.get("/<any(pending, running, failed, history, search):which>")
def jobs(which: str) -> Any:
    given = filled(*FIELDS, "page", *["sort", "all_kinds"] * (which == "failed"))
    filters = {name: given[name] for name in FIELDS if name in given}
    template = f"{which}.html"
    values: dict[str, Any] = {"filters": filters, "given": given, "settings": runtime().settings}
    if which == "search" and not filters:
        return rendering.render(template, **values)
    try:
        scan = Scan(runtime(), selection(given))
        number = parsing.integer("page", given.get("page", 1), 1, MAX_PAGE)
        counted = _count(scan, which, values)
        values["page"] = page = Page(scan, scan.find(which), number, counted)
        if which == "failed":
            values |= _kinds(scan, given)
    except ConfigurationError as error:  # The form stays, with what was typed.
        return rendering.render(template, filters=filters, problem=str(error)), 400
    if page.is_complete:
        return rendering.render(template, **values)
    # The header asks nginx to pass each part on as it comes.
    return Response(rendering.stream(template, **values), headers={"X-Accel-Buffering": "no"})


def _count(scan: Scan, which: str, values: dict[str, Any]) -> int | None:
    """Return the number of matches if counts give it. Put in `values` what else they tell."""
    chosen, storage = scan.chosen, full_storage(runtime())
    if which == "failed":
        values["among"] = sum(group.jobs for group in scan.groups)
        return values["among"] if chosen.is_by_labels else None
    if which == "history":
        values["among"] = storage.count_history()
        return None if chosen else values["among"]
    if which != "pending" or chosen.state not in (None, *WAITING):
        return None
    rows = overview.queues(runtime(), scan.listing)
    queues = [row for row in rows if chosen.queue in (None, row["queue"])]
    values["in_broker"] = sum(row["in_broker"] for row in queues)
    states = [chosen.state] if chosen.state else WAITING
    values["among"] = sum(row[state] for row in queues for state in states)
    values["among"] -= values["in_broker"] * ("ready" in states)
    is_counted = queues and chosen == Selection(queue=chosen.queue, state=chosen.state)
    return values["among"] if is_counted else None


def _kinds(scan: Scan, given: dict[str, str]) -> dict[str, Any]:
    kinds = [] if scan.search or scan.chosen.batch else overview.failure_kinds(scan.groups)
    if (order := given.get("sort", "jobs")) not in ("jobs", "first", "latest"):
        raise ConfigurationError(f"sort is {order!r}; use jobs, first or latest")
    kinds.sort(key=lambda kind: kind[order], reverse=True)
    shown = kinds if flag(given, "all_kinds") else kinds[:KINDS]
    return {"kinds": shown, "other_kinds": kinds[len(shown) :], "order": order}
