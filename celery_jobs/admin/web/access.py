"""Who may see and change things: the token, its cookie, and the check against forged requests."""

import hmac
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, abort, redirect, render_template, request, session, url_for

from celery_jobs.errors import ConfigurationError

MIN_TOKEN_CHARACTERS = 16
SESSION = timedelta(hours=12)


def is_for_a_program() -> bool:
    return request.path.startswith(("/api/", "/metrics"))


def require_token(web: Flask, token: str) -> None:
    secret = token.strip().encode()
    if len(secret) < MIN_TOKEN_CHARACTERS:
        raise ConfigurationError(
            f"JOBS_DASHBOARD_TOKEN has {len(secret)} characters; use at least "
            f"{MIN_TOKEN_CHARACTERS} (`celery jobs keygen` makes one)"
        )
    web.config.update(
        SECRET_KEY=hmac.digest(secret, b"celery-jobs session", "sha256"),
        SESSION_COOKIE_NAME="celery_jobs_session",
        SESSION_COOKIE_SAMESITE="Strict",
        PERMANENT_SESSION_LIFETIME=SESSION,
    )

    def is_right(given: str) -> bool:
        return hmac.compare_digest(given.strip().encode(errors="replace"), secret)

    @web.before_request
    def check() -> Any:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        bearer = scheme.lower() == "bearer" and is_right(given)
        if bearer or session.get("in") or request.endpoint in ("static", "sign_in"):
            return None
        if is_for_a_program():
            abort(401, "Send the token in a header: Authorization: Bearer <JOBS_DASHBOARD_TOKEN>")
        return render_template("sign_in.html"), 401

    @web.post("/sign-in")
    def sign_in() -> Any:
        if not is_right(request.form.get("token", "")):
            return render_template("sign_in.html", wrong=True), 401
        session["in"] = True
        return redirect(url_for("pages.home"), 303)

    @web.post("/sign-out")
    def sign_out() -> Any:
        session.clear()
        return redirect(url_for("pages.home"), 303)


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
        ours = urlsplit(headers["Origin"]).netloc == headers.get("Host")
    else:
        bearer = headers.get("Authorization", "").lower().startswith("bearer ")
        ours = bearer or "X-Requested-With" in headers
    if not ours:
        abort(403, "This may come from another site; a program sends an X-Requested-With header")
