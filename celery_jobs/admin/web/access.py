"""Who may see and change things: the token, its cookie, and the check against forged requests."""

import hmac
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Any

from flask import Flask, abort, request, session
from flask.sessions import SecureCookieSessionInterface

from celery_jobs.admin.web import links, notices, rendering
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage

MIN_TOKEN_CHARACTERS = 16
SESSION = timedelta(hours=12)


def is_for_a_program(path: str) -> bool:
    return path.startswith(("/api/", "/metrics"))


class _Cookie(SecureCookieSessionInterface):
    def get_cookie_path(self, app: Flask) -> Any:
        """With none, a browser keeps it for the folder that it sees the dashboard in."""

    def get_cookie_secure(self, app: Flask) -> bool:
        """Behind a proxy, only the browser's own word may show that there is TLS."""
        schemes = request.scheme, *map(request.headers.get, ("Origin", "X-Forwarded-Proto"))
        return any(scheme and scheme.lower().startswith("https") for scheme in schemes)


class _SignedOut:
    """The sessions that have ended. The storage tells other processes, and outlasts a restart."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._ids = runtime, set[str]()

    def add(self, id: str) -> None:
        self._ids.add(id)
        with suppress(QueueUnavailable):
            if isinstance(storage := self._runtime.storage, FullStorage):
                storage.set_value(f"signed-out:{id}", b"1", SESSION.total_seconds())

    def __contains__(self, id: str) -> bool:
        if id in self._ids or not isinstance(storage := self._runtime.storage, FullStorage):
            return id in self._ids
        return storage.get_values([f"signed-out:{id}"]) != [None]


def require_token(web: Flask, runtime: Runtime, token: str) -> None:
    secret, signed_out = token.strip().encode(), _SignedOut(runtime)
    if len(secret) < MIN_TOKEN_CHARACTERS:
        raise ConfigurationError(
            f"JOBS_DASHBOARD_TOKEN has {len(secret)} characters; use at least "
            f"{MIN_TOKEN_CHARACTERS} (`celery jobs keygen` makes one)"
        )
    # A browser sends a cookie to every port of its host, where another dashboard may be.
    place = repr((runtime.app.main, runtime.broker_url, runtime.settings.database_url)).encode()
    web.session_interface = _Cookie()
    web.config.update(
        SECRET_KEY=hmac.digest(secret, b"session %b" % place, "sha256"),
        SESSION_COOKIE_NAME=f"celery_jobs_{hmac.digest(secret, place, 'sha256').hex()[:12]}",
        SESSION_COOKIE_SAMESITE="Lax",  # So that a link from elsewhere finds one signed in.
        PERMANENT_SESSION_LIFETIME=SESSION,
    )

    def is_right(given: str) -> bool:
        return hmac.compare_digest(given.strip().encode(errors="replace"), secret)

    @web.before_request
    def check() -> Any:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if request.endpoint in ("static", "sign_in") or (
            scheme.lower() == "bearer" and is_right(given)
        ):
            return None
        if "id" in session and (request.endpoint == "sign_out" or session["id"] not in signed_out):
            return None
        if is_for_a_program(request.path):
            abort(401, "Send the token in a header: Authorization: Bearer <JOBS_DASHBOARD_TOKEN>")
        wanted = links.here() if request.method == "GET" else request.args.get("back")
        return rendering.render("sign_in.html", next=links.checked(wanted, "")), 401

    @web.post("/sign-in")
    def sign_in() -> Any:
        wanted = links.checked(request.form.get("next"), "")
        if not is_right(request.form.get("token", "")):
            return rendering.render("sign_in.html", next=wanted, wrong=True), 401
        session["id"] = secrets.token_hex(16)
        return notices.go_to(wanted)

    @web.post("/sign-out")
    def sign_out() -> Any:
        if id := session.pop("id", None):
            signed_out.add(id)
        return notices.go_to("")


def refuse_forgeries() -> None:
    """Refuse a change that a page of another site may have asked for.

    A browser says where a request comes from, and a page cannot make it lie. A request that does
    not say must carry a header that no other site's page can set.
    """
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return
    headers = request.headers
    if "Sec-Fetch-Site" in headers:
        ours = headers["Sec-Fetch-Site"] == "same-origin"
    elif "Origin" in headers:
        host = headers["Origin"].partition("://")[2]
        ours = bool(host) and host in (headers.get("Host"), headers.get("X-Forwarded-Host"))
    else:
        bearer = headers.get("Authorization", "").lower().startswith("bearer ")
        ours = bearer or "X-Requested-With" in headers
    if not ours:
        abort(403, "This may come from another site; a program sends an X-Requested-With header")
