"""Puts the dashboard inside a Django, Flask or FastAPI site, behind that site's own sign-in.

`authorize` gets the site's own request, and lets it through by returning True.
"""

import asyncio
import inspect
import io
import json
from collections.abc import Callable
from contextlib import closing
from importlib.resources import files
from itertools import takewhile
from typing import Any
from urllib.parse import urlencode

import flask
from werkzeug.test import run_wsgi_app
lazy from a2wsgi import WSGIMiddleware
lazy from django import http
lazy from django.urls import re_path
lazy from django.views.decorators.csrf import csrf_exempt
lazy from starlette.concurrency import run_in_threadpool
lazy from starlette.requests import Request
lazy from starlette.responses import Response

from celery_jobs.admin.web import access, api, app
from celery_jobs.errors import ConfigurationError
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import runtime_of

Authorize = Callable[[Any], Any]
_REFUSAL = "You may not see the jobs of this site"


def _dashboard(jobs: JobQueue, authorize: Authorize) -> flask.Flask:
    if not callable(authorize):
        raise ConfigurationError(
            f"authorize is {authorize!r}; give a function that takes a request and returns "
            "True for those who may see and change all jobs"
        )
    return app.create(runtime_of(jobs.app), None)


def _allows(answer: object) -> bool:
    """Accept only True, as a redirect to a sign-in page or a coroutine is truthy too."""
    return answer is True


def _refusal(path: str) -> tuple[str, str]:
    """A body and its type: JSON for a program, and a page for a visitor."""
    if access.is_for_a_program(path):
        return json.dumps({"error": _REFUSAL}), "application/json"
    page = files(__package__).joinpath("templates/refused.html").read_text("utf-8")
    return page, "text/html; charset=utf-8"


def _call(web: flask.Flask, environ: dict[str, Any], root: str, rest: str, body: bytes) -> Any:
    """Pass a site's request to the dashboard, with the body that the site has already read."""
    inner = {name: value for name, value in environ.items() if not name.startswith("werkzeug.")}
    inner |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
    for name, path in (("SCRIPT_NAME", root.rstrip("/")), ("PATH_INFO", f"/{rest}")):
        inner[name] = path.encode().decode("latin-1")
    return run_wsgi_app(web, inner)


def django_urls(jobs: JobQueue, *, authorize: Authorize) -> list[Any]:
    """Return URL patterns, to use as `path("jobs/", include(django_urls(…)))`."""
    web = _dashboard(jobs, authorize)

    async def one_by_one(chunks: Any) -> Any:
        try:
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk
        finally:
            chunks.close()

    def view(request: Any, rest: str) -> Any:
        if not _allows(authorize(request)):
            body, kind = _refusal(f"/{rest}")
            return http.HttpResponse(body, kind, 403)
        environ = {**request.META, "wsgi.url_scheme": request.scheme}
        root = request.path.removesuffix(rest)
        chunks, status, headers = _call(web, environ, root, rest, request.body)
        code, fields = int(status[:3]), dict(headers)
        if "Content-Length" in fields:
            return http.HttpResponse(chunks, status=code, headers=fields)
        # Under ASGI, Django would read a plain iterator to its end before it sent anything.
        stream = one_by_one(chunks) if hasattr(request, "scope") else chunks
        return http.StreamingHttpResponse(stream, status=code, headers=fields)

    return [re_path(r"^(?P<rest>.*)$", csrf_exempt(view))]  # See access.refuse_forgeries.


def mount_flask(site: flask.Flask, path: str, jobs: JobQueue, *, authorize: Authorize) -> Any:
    """Serve the dashboard under `path`. Return the view, for a CSRF extension to exempt."""
    web, path = _dashboard(jobs, authorize), path.rstrip("/")

    def view(rest: str = "") -> Any:
        request = flask.request
        if not _allows(site.ensure_sync(authorize)(request)):
            refusal, kind = _refusal(f"/{rest}")
            return flask.Response(refusal, 403, content_type=kind)
        body = request.get_data() or urlencode(request.form).encode()
        answer = _call(web, request.environ, request.script_root + path, rest, body)
        return flask.Response(*answer)

    for rule in (f"{path}/", f"{path}/<path:rest>"):
        site.add_url_rule(
            rule, f"celery_jobs{path}", view, methods=["GET", "POST"], merge_slashes=False
        )
    return view


def mount_fastapi(site: Any, path: str, jobs: JobQueue, *, authorize: Authorize) -> None:
    """Serve the dashboard under `path` of any Starlette app. `authorize` may be `async def`."""
    web = _dashboard(jobs, authorize)

    def until_gone(environ: Any, start_response: Any) -> Any:
        """End the response when the client leaves, as writing on would raise no error."""
        chunks = web(environ, start_response)
        with closing(chunks):  # type: ignore[type-var]
            yield from takewhile(lambda _: not environ["asgi.scope"]["gone"], chunks)

    inner: Any = WSGIMiddleware(until_gone, workers=api.MAX_STREAMS + 8)

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        answer = scope["type"] == "http" and await run_in_threadpool(authorize, Request(scope))
        if not _allows(await answer if inspect.isawaitable(answer) else answer):
            body, kind = _refusal(scope["path"].removeprefix(scope["root_path"]))
            await Response(body, 403, media_type=kind)(scope, receive, send)
            return
        scope = {**scope, "gone": []}

        async def watch() -> None:
            while scope["method"] == "GET" and not scope["gone"]:
                if (await receive())["type"] == "http.disconnect":
                    scope["gone"].append(True)

        watcher = asyncio.create_task(watch())
        try:
            await inner(scope, receive, send)
        finally:
            watcher.cancel()

    site.mount(path.rstrip("/"), guarded)
