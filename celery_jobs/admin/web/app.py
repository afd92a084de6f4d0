"""Puts the pages and the API together as one WSGI app."""

from typing import Any

from flask import Flask, Response, jsonify, make_response, render_template, request
from werkzeug.exceptions import HTTPException

from celery_jobs import errors
from celery_jobs.admin import display
from celery_jobs.admin.web import access, api, pages
from celery_jobs.runtime import Runtime

MAX_REQUEST_BYTES = 64 * 1024
_STATUSES = {errors.JobNotFound: 404, errors.ChordFailed: 409, errors.QueueUnavailable: 503}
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
    web.jinja_env.filters |= {"duration": display.duration, "relative": display.relative}
    web.jinja_env.filters["number"] = "{:,.0f}".format
    web.jinja_env.globals |= {"app_name": runtime.app.main, "has_login": token is not None}
    web.before_request(runtime.app.set_current)
    if token is not None:
        access.require_token(web, token)
    web.before_request(access.refuse_forgeries)
    web.register_blueprint(api.routes)
    web.register_blueprint(pages.routes)
    for kind in (HTTPException, *errors.EXPLAINED):
        web.register_error_handler(kind, _explain)
    web.after_request(_harden)
    return web


def _explain(error: Any) -> Response:
    known = isinstance(error, HTTPException)
    status = error.code if known else _STATUSES.get(type(error), 400)
    text = error.description if known else str(error)
    if access.is_for_a_program():
        response = make_response(jsonify(error=text), status)
    else:
        response = make_response(render_template("error.html", text=text), status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _harden(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint == "static":
        response.headers["Cache-Control"] = "no-cache"
    return response
