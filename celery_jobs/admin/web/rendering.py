"""Fills in templates. They get all that they need as values, and so can outlast their request."""

from collections.abc import Iterator
from typing import Any

from flask import current_app, request

from celery_jobs.admin import display
from celery_jobs.admin.web import links, notices
from celery_jobs.admin.web.requests import runtime
from celery_jobs.entries import storable
from celery_jobs.runtime import Broker

FILTERS = {
    "duration": display.duration,
    "relative": display.relative,
    "report": display.report,
    "progress": display.progress,
    "unread": display.unread,
    "number": "{:,.0f}".format,
}


def stream(template: str, **values: Any) -> Iterator[str]:
    root, known = links.root(), runtime()
    shared = {
        "link": lambda page, /, **parameters: root + links.address(page, **parameters),
        "here": links.here(),
        "path": request.path[1:],
        "done": notices.take(),
        "now": lambda: known.storage.now(),
        "is_beside": known.broker is not Broker.STORAGE,
        "cannot_stop": display.CANNOT_STOP,
    }
    parts = current_app.jinja_env.get_template(template).generate(shared | values)
    return (storable(part) for part in parts if part)


def render(template: str, **values: Any) -> str:
    return "".join(stream(template, **values))
