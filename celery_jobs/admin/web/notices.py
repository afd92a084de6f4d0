"""Carries the report of an action to the page that follows it, where it is shown once."""

from urllib.parse import parse_qsl, urlencode

from flask import Response, request

from celery_jobs.admin.plans import Report
from celery_jobs.admin.web import links

#: With no path of its own, a browser keeps it for the folder that the dashboard is in.
COOKIE = "celery_jobs_done"
#: Sent by dashboard.js.
REFRESH_HEADER = "X-Refresh"


def go_to(page: str, report: Report | None = None) -> Response:
    response = Response(status=303, headers={"Location": links.root() + page})
    if report:
        response.set_cookie(COOKIE, urlencode(report), 60, path=None, httponly=True, samesite="Lax")
    return response


def take() -> Report:
    pairs = () if REFRESH_HEADER in request.headers else parse_qsl(request.cookies.get(COOKIE, ""))
    return {fate: int(jobs) for fate, jobs in pairs if jobs.isdecimal() and len(jobs) < 20}


def forget(response: Response) -> Response:
    if request.method == "GET" and response.mimetype == "text/html" and take():
        response.delete_cookie(COOKIE, path=None)
    return response
