import json
import re
import threading
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from celery_jobs import ConfigurationError, dispatch
from celery_jobs.admin.web import app
from celery_jobs.runtime import runtime_of
from celery_jobs.web import django_urls
from tests.admin.conftest import TOKEN, fail, http_client
from tests.support.servers import free_port
from tests.support.shop import Act


@pytest.fixture
def client(trouble):
    return http_client(trouble)


def test_every_route_needs_the_token(trouble):
    web = app.create(runtime_of(trouble.app), TOKEN)
    for rule in web.url_map.iter_rules():
        path = re.sub(r"<any\((\w+).*?>", r"\1", rule.rule)
        path = re.sub("<.*?>", trouble.ids[0], path)
        for method in rule.methods - {"OPTIONS"} if rule.endpoint != "static" else ():
            headers = {"Authorization": "Bearer wröng".encode().decode("latin-1")}
            assert web.test_client().open(path, method=method, headers=headers).status_code == 401
    assert len(list(trouble.jobs.failed())) == 3
    with pytest.raises(ConfigurationError, match="has 0 characters"):
        app.create(runtime_of(trouble.app), " ")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, 403),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://[::1"}, 403),
        ({"Origin": "http://localhost"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"X-Requested-With": "cron"}, 200),
    ],
)
def test_a_cookie_alone_changes_nothing(trouble, headers, status):
    browser = app.create(runtime_of(trouble.app), TOKEN).test_client()
    answer = browser.post(
        "/sign-in", data={"token": f"{TOKEN}\n"}, headers={"Origin": "http://localhost"}
    )
    assert {"HttpOnly", "SameSite=Lax"} <= set(answer.headers["Set-Cookie"].split("; "))
    assert browser.get(f"/api/retry/{trouble.ids[0]}").status_code == 405
    assert browser.get("/retry").status_code == 200  # It only asks.
    assert browser.post(f"/api/retry/{trouble.ids[0]}", headers=headers).status_code == status
    assert len(list(trouble.jobs.failed())) == (2 if status == 200 else 3)


def sign_in(web, **headers):
    browser = web.test_client()
    form = {"token": TOKEN, "next": "failed?queue=mail"}
    answer = browser.post(
        "/sign-in", data=form, headers={"Sec-Fetch-Site": "same-origin", **headers}
    )
    assert answer.headers["Location"] == "./failed?queue=mail"
    return browser, answer.headers["Set-Cookie"]


def test_after_signing_out_a_copy_of_the_cookie_is_of_no_use(trouble):
    web, restarted = (app.create(runtime_of(trouble.app), TOKEN) for _ in range(2))
    browser, cookie = sign_in(web)

    def statuses():
        clients = [one.test_client(use_cookies=False) for one in (web, restarted)]
        return [
            one.get("/", headers={"Cookie": cookie.split(";")[0]}).status_code for one in clients
        ]

    assert statuses() == [200, 200]
    browser.post("/sign-out", headers={"Sec-Fetch-Site": "same-origin"})
    assert statuses() == [401, 401]


def test_each_dashboard_has_a_cookie_of_its_own_that_is_secure_behind_tls(site):
    other = site.other_app(broker_url=f"jobs+sqlite:///{site.folder}/other.db")
    _, plain = sign_in(app.create(runtime_of(site.app), TOKEN))
    _, secure = sign_in(app.create(runtime_of(other), TOKEN), Origin="https://localhost")
    assert plain.split("=")[0] != secure.split("=")[0]
    assert ("; Secure" in plain, "; Secure" in secure) == (False, True)


def test_listings_and_changes(trouble, client):
    a, b, c = trouble.ids
    assert [job["id"] for job in client.get("/api/failed?offset=1&limit=1").json] == [b]
    assert [(g["error"], g["jobs"]) for g in client.get("/api/failures?queue=celery").json] == [
        ("KeyError", 1),
        ("ValueError", 1),
    ]
    assert "onerror" not in client.get(f"/api/jobs/{a}").text + client.get("/api/failed").text
    assert "onerror" in client.get(f"/api/jobs/{a}?reveal=true").json["arguments"]
    assert client.post(f"/api/retry/{a}").json == {"retried": 1}
    assert client.post("/api/delete", json={"error": "KeyError"}).json == {"deleted": 1}
    assert client.post("/api/pause/mail").json == {"queue": "mail", "paused": True}
    assert client.post("/api/work?limit=5").json == {"ran": 1}
    assert trouble.order("end") == ["a"]
    assert client.post("/api/cancel?all=1").json == {"cancelled": 2}
    assert ([job.id for job in trouble.jobs.failed()], client.get("/api/pending").json) == ([c], [])


@pytest.mark.parametrize(
    ("request_line", "status"),
    [
        ("GET /api/jobs/nope", 404),
        ("POST /api/retry/nope", 404),
        ("POST /api/batches/nope/cancel", 404),
        ("POST /api/batches/nope/cancel?dry_run=1", 400),
        ("POST /api/pause/mail?dry_run=1", 400),
        ("POST /api/delete", 400),
        ("POST /api/delete?key=", 400),
        ("POST /api/delete?key=1&all=1", 400),
        ("POST /api/delete?key=1.0", 400),
        ("GET /api/jobs", 400),
        ("GET /api/jobs?key=9223372036854775807", 404),
        ("POST /api/delete?all=1&qeue=mail", 400),
        ("POST /api/delete?queue=", 400),
        ("GET /api/failed?limit=1000000", 400),
        ("GET /api/pending?older_than=x", 400),
        ("GET /api/pending?name=%00", 400),
        ("POST /api/work?limit=1e9", 400),
    ],
)
def test_bad_requests(trouble, client, request_line, status):
    method, path = request_line.split()
    answer = client.open(path, method=method)
    assert (answer.status_code, len(answer.json["error"].splitlines())) == (status, 1)
    assert len(list(trouble.jobs.failed())) == 3


def test_metrics(trouble, client):
    dispatch(Act.s("odd"), queue='a"b\\')
    found = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }
    assert found["celery_jobs_jobs", 'a"b\\', "ready"] == 1
    assert (
        found["celery_jobs_jobs", "celery", "failed"]
        == found["celery_jobs_failed_total", "celery"]
        == 2
    )
    assert found["celery_jobs_retried_total", "mail"] == 1


SITES = {
    "flask": """
import flask
site = flask.Flask("site")
site.before_request(lambda: flask.request.form.get("csrf"))  # As a CSRF extension does.
mount_flask(site, "/ops/jobs", jobs, authorize=lambda request: request.headers.get("X-User") == "admin" or "no")
""",
    "fastapi": """
import fastapi
site = fastapi.FastAPI()
async def is_admin(request):
    return request.headers.get("X-User") == "admin"
mount_fastapi(site, "/ops/jobs/", jobs, authorize=is_admin)
""",
    "django": """
from django.conf import settings
from django.core import asgi, wsgi
from django.urls import include, path
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x", MIDDLEWARE=["django.middleware.csrf.CsrfViewMiddleware"])
urlpatterns = [path("ops/jobs/", include(django_urls(jobs, authorize=lambda request: request.headers.get("X-User") == "admin")))]
site, async_site = wsgi.get_wsgi_application(), asgi.get_asgi_application()
""",
}
SERVERS = {
    "flask": "gunicorn mounted:site --threads 4 -b 127.0.0.1:{}",
    "django": "gunicorn mounted:site --threads 4 -b 127.0.0.1:{}",
    "django, ASGI": "uvicorn mounted:async_site --port {}",
    "fastapi": "uvicorn mounted:site --port {}",
}


@contextmanager
def mounted(site, name):
    head = "import celery_jobs\nfrom celery_jobs.web import *\nfrom tests.support.shop import app\njobs = celery_jobs.install(app)"
    (site.folder / "mounted.py").write_text(head + SITES[name.split(",")[0]])
    site.spawn("-m", *SERVERS[name].format(port := free_port()).split())
    transport = httpx.HTTPTransport(retries=8)
    url = f"http://127.0.0.1:{port}/ops/jobs/"
    with httpx.Client(base_url=url, transport=transport, trust_env=False, timeout=30) as client:
        yield client


@pytest.mark.parametrize("name", SERVERS)
def test_mounted_behind_the_sites_own_check(site, name):
    site.configure(task_annotations={"act": {"max_attempts": 2, "retry_delay": 0}})
    first, second = fail(site, "a"), fail(site, "b", "expected")
    with mounted(site, name) as client:
        refusals = [client.get(path) for path in ("", "metrics", "api/failed")]
        assert [(one.status_code, one.text[0]) for one in refusals] == [(403, c) for c in "<{{"]
        client.headers["X-User"] = "admin"
        assert 'href="./static/dashboard.css"' in client.get("failed").text
        assert "--page" in client.get("static/dashboard.css").text
        assert (
            client.post(f"api/retry/{first}", headers={"Origin": "http://example.com"}).status_code
            == 403
        )
        key, ours = site.jobs.get(first).key, {"Sec-Fetch-Site": "same-origin"}
        page = client.post("retry", data={"key": key}, headers=ours, follow_redirects=True)
        assert (page.url.path, "1 retried" in page.text) == ("/ops/jobs/job", True)
        assert [job.id for job in site.jobs.failed()] == [second]
        with client.stream("GET", "api/events") as stream:
            lines = stream.iter_lines()
            next(lines)
            failing = threading.Thread(target=fail, args=[site, "c"], kwargs={"queue": "mail"})
            failing.start()
            event = json.loads(next(line for line in lines if "will_retry" in line)[5:])
            failing.join()
        assert (event["queue"], event["error"]) == ("mail", "ValueError")


def test_mounting_needs_a_callback(site):
    with pytest.raises(ConfigurationError, match="authorize is None"):
        django_urls(site.jobs, authorize=None)


@pytest.mark.parametrize(
    "body",
    [
        {"data": b'{"queue": "mail"}'},
        {"json": {"queue": None}},
        {"json": {"queue": ["mail"]}},
        {"json": {"name": "other"}},
    ],
)
def test_no_filter_is_ever_dropped(trouble, client, body):
    assert client.post("/api/delete?name=act", **body).status_code in (400, 415)
    assert client.post(f"/api/delete/%2F{trouble.ids[0]}", follow_redirects=True).status_code == 404
    assert len(list(trouble.jobs.failed())) == 3


def test_a_confirmation_covers_only_what_was_counted(trouble, client):
    page = client.get("/delete").text
    assert "these 3 failed jobs" in page
    late = fail(trouble, "late", queue="other")
    client.post(re.search(r'action=".(/delete[^"]*)"', page)[1].replace("&amp;", "&"))
    assert [job.id for job in trouble.jobs.failed()] == [late]
