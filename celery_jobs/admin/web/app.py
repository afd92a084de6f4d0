"""Puts the pages and the API together as one WSGI app."""

from typing import Any

from flask import Flask, Response, jsonify, make_response, request
from werkzeug.exceptions import HTTPException

from celery_jobs import errors
from celery_jobs.admin.web import access, api, forms, links, lists, notices, pages, rendering
from celery_jobs.runtime import Runtime

MAX_REQUEST_BYTES = 64 * 1024
_STATUSES = {errors.JobNotFound: 404, errors.ChordFailed: 409, errors.QueueUnavailable: 503}
_PASSING = (errors.JobNotFound, errors.QueueUnavailable)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create(runtime: Runtime, token: str | None) -> Flask:
    """Build the WSGI app. With no token, the site that mounts it must authorize each request."""
    web = Flask(__name__)
    web.url_map.merge_slashes = False  # Or the id "/a" would name the job "a".
    web.config.update(MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES, RUNTIME=runtime)
    web.jinja_env.filters |= rendering.FILTERS
    web.jinja_env.globals |= {"app_name": runtime.app.main, "has_login": token is not None}
    web.before_request(runtime.app.set_current)
    if token is not None:
        access.require_token(web, runtime, token)
    web.before_request(access.refuse_forgeries)
    for module in (api, pages, lists, forms):
        web.register_blueprint(module.routes)
    for kind in (HTTPException, *errors.EXPLAINED):
        web.register_error_handler(kind, _explain)
    web.after_request(notices.forget)
    web.after_request(_harden)
    return web


def _explain(error: Any) -> Response:
    if isinstance(error, HTTPException):
        status, text = error.code, error.description
    else:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
        text = str(error)
    if access.is_for_a_program(request.path):
        response = make_response(jsonify(error=text), status)
    else:
        # The page of a job that is yet to come, or of a storage that is down, keeps trying.
        is_passing = request.method == "GET" and isinstance(error, _PASSING)
        back = links.checked(request.args.get("back"), "")
        page = rendering.render("error.html", text=text, status=status, live=is_passing, back=back)
        response = make_response(page, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _harden(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint == "static":
        response.headers["Cache-Control"] = "no-cache"
    return response
