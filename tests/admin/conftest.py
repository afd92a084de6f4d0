import html
import json
import re
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from click.testing import CliRunner

from celery_jobs import dispatch
from celery_jobs.admin.cli.main import jobs as command
from celery_jobs.admin.web import app
from celery_jobs.runtime import runtime_of
from tests.support.shop import Act

MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"
TOKEN = "t" * 20


def cli(site, *arguments, code=0, input=None):
    """Run `celery jobs …` in this process. With `code=None`, any exit code will do."""
    context = SimpleNamespace(app=site.app)
    result = CliRunner().invoke(command, arguments, input, obj=context, catch_exceptions=False)
    assert code in (None, result.exit_code), result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def http_client(site):
    client = app.create(runtime_of(site.app), TOKEN).test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {TOKEN}"
    return client


def urls(page, path):
    """The links and forms of a page that lead to this path."""
    return [html.unescape(url) for url in re.findall(rf'="\.(/{path}\?[^"]*)"', page.text)]


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


def follow(client, form):
    """Send a form, and return the page that it leads to."""
    answer = client.post(form)
    assert answer.status_code == 303, answer.text
    return client.get(urljoin(form, answer.headers["Location"]))


def fail(site, label, how="raise", **options):
    """A job that fails twice now, and succeeds when it is retried."""
    result = site.jobs.dispatch(
        Act.s(label, how, how if how == "raise" else "ok", "ok", data=MARKUP), **options
    )
    site.jobs.process(2, options.get("queue", site.queue))
    assert site.jobs.get(result.id).state == "failed"
    return result.id


@pytest.fixture
def trouble(each_storage):
    site = each_storage.configure(task_annotations={"act": {"max_attempts": 2, "retry_delay": 0}})
    site.ids = [fail(site, "a"), fail(site, "b", "expected"), fail(site, "c", queue="mail")]
    site.waiting = dispatch(Act.s("now"), queue="mail").id
    site.later = dispatch(Act.s("later"), delay=3600).id
    return site
