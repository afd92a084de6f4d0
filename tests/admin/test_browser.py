"""`celery jobs dashboard` in headless Chromium."""

import re
import signal
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from celery_jobs import dispatch, dispatch_many
from celery_jobs.storage import NewJob
from tests.admin.conftest import TOKEN, fail
from tests.support import servers
from tests.support.deployments import needed
from tests.support.proxy import Proxy
from tests.support.shop import Act, Once
from tests.support.web_proxy import WebProxy

pytestmark = pytest.mark.slow
PAGES = ("", "pending", "running", "failed", "history", "names", "batches", "search?search=a")


@pytest.fixture
def browser():
    with needed():
        chromium = servers.program("chromium")
    with sync_playwright() as playwright:
        options = {"executable_path": chromium, "args": ["--disable-background-networking"]}
        expect.set_options(timeout=30_000)
        with closing(playwright.chromium.launch(**options)) as browser:
            yield browser


@pytest.fixture
def visit(browser, monkeypatch):
    """Start a site's dashboard, and return a page that is signed in to it."""
    monkeypatch.setenv("JOBS_DASHBOARD_TOKEN", TOKEN)
    problems = []

    def visit(site, front=str, path=""):
        site.dashboard = site.spawn(
            "-m", "celery", "-A", "tests.support.shop", "jobs", "dashboard", "--port", "0"
        )
        url = front(site.until(lambda: re.search(r"at (http://\S+)\n", site.dashboard.logs()))[1])
        page = browser.new_context(base_url=url, ignore_https_errors=True).new_page()
        page.on("dialog", problems.append)
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent.url))
        page.goto(f"./{path}")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        return page

    yield visit
    assert not problems


def test_a_failure_is_found_read_and_retried_to_success(trouble, visit):
    page = visit(trouble)
    trouble.worker()
    page.get_by_label("Find a job").fill("A WENT wrong <img")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Page 1 of 1 · 1 job")).to_be_visible()
    page.get_by_role("link", name=trouble.ids[0][-12:]).click()
    expect(page.locator("main")).not_to_contain_text("onerror")
    page.get_by_role("link", name="Reveal").click()
    expect(page.locator("pre").last).to_contain_text("a went wrong <img src=x onerror=alert(1)>")
    assert (page.locator("pre").count(), page.locator("img").count()) == (3, 0)
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.get_by_text("1 retried.")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_contain_text("completed")  # With no reload.
    page.reload()
    expect(page.get_by_text("1 retried.")).to_have_count(0)
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_text("1 completed").first).to_be_visible()
    expect(page.get_by_role("rowheader", name="w1@x")).to_be_visible()
    page.locator("figure g:has(.completed)").first.hover()
    expect(page.locator("figure text:visible")).to_have_text(re.compile(r"UTC: 1 completed"))


def test_a_running_job_is_followed_and_stopped(site, visit):
    page = visit(site, path="running")
    dispatch_many(Act.s(str(n), "log:<b>begun</b> progress:3/10 wait:never") for n in range(20))
    site.worker(concurrency=2)
    expect(page.get_by_text("3 of 10")).to_have_count(2)
    page.locator("tbody a").first.click()
    page.get_by_role("link", name="Reveal").click()
    expect(page.locator(".attempt")).to_contain_text(re.compile("on w1@x.*logs <b>begun</b>", re.S))
    page.get_by_role("link", name="Stop").click()
    expect(page.get_by_role("heading")).to_have_text("Cancel this running job?")
    page.get_by_role("button", name="cancel and stop").dblclick()
    expect(page.get_by_text("1 being stopped")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")


def test_on_a_phone_all_fits_and_no_button_moves_under_the_finger(trouble, visit):
    page = visit(trouble)
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("row", name="mail").get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Resume").hover()
    dispatch(Act.s("new"), queue=(queue := "<b>new</b>" + "w" * 200))
    expect(page.get_by_role("rowheader", name=queue)).to_be_visible()  # With no reload.
    fail(trouble, "long", queue="q" * 200, task_id="i" * 200)
    with trouble.jobs.batch(name="Import" * 30) as batch:
        batch.add(Act.s("member"), queue="idle")
    for path in (*PAGES, f"job?id={'i' * 200}&reveal=1", "failed"):
        assert page.goto(f"./{path}").ok
        edges = (
            "[...document.querySelectorAll('main *')].map((e) => e.getBoundingClientRect().right)"
        )
        assert max(page.evaluate(edges)) <= 390, path
    button = page.get_by_role("row", name=trouble.ids[2][-12:]).get_by_role("button")
    before = button.bounding_box()
    newest = fail(trouble, "newest", queue="other")
    trouble.jobs.delete_failed(trouble.ids[0])
    expect(page.get_by_text("This list has changed")).to_be_visible()
    expect(page.locator("tr[inert]", has_text=trouble.ids[0][-12:])).to_have_count(1)
    assert button.bounding_box() == before
    page.get_by_role("button", name="Show the changes").click()
    expect(page.get_by_text(newest[-12:])).to_be_visible()


def test_an_action_keeps_the_page_and_its_filters(trouble, visit):
    page = visit(trouble, path="pending?state=scheduled")
    page.get_by_role("link", name="Cancel all 1").click()
    page.get_by_role("button", name="Yes, cancel").click()
    expect(page.get_by_text("1 cancelled.")).to_be_visible()
    expect(page.get_by_label("State")).to_have_value("scheduled")
    page.goto("./failed?error=ValueError")
    page.get_by_label("Newer than").fill("5 min")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("5\\+min"))
    page.get_by_role("link", name="Delete all 2").click()
    fail(trouble, "late", queue="other")
    page.get_by_role("button", name="Yes, delete").dblclick()
    expect(page.get_by_text("2 deleted.")).to_be_visible()
    expect(page.get_by_label("Newer than")).to_have_value("5 min")
    assert [job.args[0] for job in trouble.jobs.failed()] == ["late", "b"]
    with trouble.jobs.batch() as batch:
        batch.add(Act.s("member"))
    page.goto("./batches")
    page.get_by_text("Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel its").click()
    expect(page.get_by_role("cell", name="cancelled")).to_be_visible()


def test_a_page_says_when_it_is_stale_and_recovers(site, start, visit):
    proxy = start(Proxy, start(servers.Redis).url)
    page = visit(site.configure(broker_url=f"jobs+{proxy.url}", jobs_dispatch_timeout=1))
    page.get_by_role("button", name="Pause").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('tbody th'))")
    dispatch_many(Act.s("job") for _ in range(7))
    expect(page.get_by_role("link", name="7", exact=True)).to_be_visible()
    assert page.evaluate("getSelection().toString()").strip() == "celery"
    site.dashboard.send(signal.SIGSTOP)
    expect(page.locator("#stale")).to_contain_text(re.compile("Not up to date.*not answering"))
    site.dashboard.send(signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()
    proxy.stop()
    expect(page.locator("#stale")).to_contain_text(re.compile("Not up to date.*Redis"))
    assert page.reload().status == 503
    proxy.resume()
    expect(page.get_by_role("heading", name="Queues")).to_be_visible()


def test_behind_a_proxy_that_does_tls_and_rewrites_the_path(trouble, start, visit):
    page = visit(trouble, lambda url: start(WebProxy, url, trouble.folder).url, "failed?queue=mail")
    [cookie] = page.context.cookies()
    assert (cookie["secure"], cookie["path"]) == (True, "/ops/jobs")
    page.get_by_role("link", name="Delete all 1").click()
    page.get_by_role("button", name="Yes, delete").click()
    expect(page.get_by_text("1 deleted.")).to_be_visible()
    assert page.url.endswith("/ops/jobs/failed?queue=mail")
    other_tab = page.context.new_page()
    other_tab.goto("data:text/html,<a href='" + page.url.split("?")[0] + "'>From a chat</a>")
    other_tab.get_by_role("link").click()
    expect(other_tab.get_by_text(trouble.ids[0][-12:])).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(other_tab.get_by_label("Token")).to_be_visible()


def test_a_long_search_shows_its_progress(site, visit):
    [sample] = site.jobs.storage.fetch([site.jobs.get(dispatch(Once.s("hay"), task_id="id")).key])
    hay = NewJob("id", "once", site.queue, 0, sample.message)
    site.jobs.storage.push([hay] * 100_000)
    needle, page = dispatch(Act.s("needle")), visit(site)
    page.goto("./search?search=needle", wait_until="commit")
    expect(page.locator("tr.looking:visible")).to_have_text(re.compile(r"Looked at [\d,]+ jobs"))
    expect(page.get_by_text(needle.id[-12:])).to_be_visible()
    expect(page.get_by_text("Page 1 of 1 · 1 job")).to_be_visible()
    expect(page.locator("tr.looking:visible")).to_have_count(0)
