"""`celery jobs dashboard` in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from celery_jobs import dispatch
from tests.support import servers
from tests.support.deployments import needed
from tests.support.shop import Act

pytestmark = pytest.mark.slow


@pytest.fixture
def page(trouble):
    with needed():
        chromium = servers.program("chromium")
    server = trouble.spawn(
        "-m", "celery", "-A", "tests.support.shop", "jobs", "dashboard", "--port", "0"
    )
    found = trouble.until(
        lambda: re.search(r"token is (\S+)\n.* at (http://127.0.0.1:\S+)\n", server.logs())
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        page, problems = browser.new_page(base_url=found[2]), []
        page.on("dialog", problems.append)
        page.on("pageerror", problems.append)
        page.on(
            "request",
            lambda request: request.url.startswith(found[2]) or problems.append(request.url),
        )
        expect.set_options(timeout=30_000)
        page.goto("/")
        page.get_by_label("Token").fill(found[1])
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Queues")).to_be_visible()
        yield page
        browser.close()
    assert not problems


def test_a_failure_is_found_read_and_retried_to_success(trouble, page):
    trouble.worker()
    page.get_by_role("link", name="Failed").click()
    page.get_by_label("Search").fill("valueerr")
    page.get_by_label("Queue", exact=True).fill("celery")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Retry all 1")).to_be_visible()
    page.get_by_role("link", name=trouble.ids[0][-12:]).click()
    expect(page.locator("main")).not_to_contain_text("onerror")
    page.get_by_role("link", name="Reveal").click()
    expect(page.locator("pre").last).to_contain_text(
        "ValueError: a went wrong <img src=x onerror=alert(1)>"
    )
    assert (page.locator("pre").count(), page.locator("img").count()) == (3, 0)
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.get_by_text("1 retried.")).to_be_visible()
    trouble.ended("a")
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_text("1 completed").first).to_be_visible()
    expect(page.get_by_role("rowheader", name="w1@x")).to_be_visible()


def test_pausing_cancelling_and_deleting_on_a_phone(trouble, page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_role("row", name="mail").get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.mouse.move(0, 0)
    dispatch(Act.s("new"), queue="<b>new</b>")
    expect(page.get_by_role("rowheader", name="<b>new</b>")).to_be_visible()  # With no reload.
    with trouble.jobs.batch(name="Import") as batch:
        batch.add(Act.s("member"))
    for path in ("/", "/failed", "/pending", f"/job?id={trouble.ids[0]}&reveal=1", "/batches"):
        assert page.goto(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.get_by_text("running").click()
    page.get_by_role("button", name="Cancel its").click()
    expect(page.get_by_role("cell", name="cancelled")).to_be_visible()
    page.goto("/pending?state=scheduled")
    page.get_by_role("link", name="Cancel all matching").click()
    page.get_by_role("button", name="Yes, cancel").click()
    expect(page.get_by_text("1 cancelled.")).to_be_visible()
    page.goto("/failed?error=ValueError")
    page.get_by_role("link", name="Delete all 2").click()
    page.get_by_role("button", name="Yes, delete").click()
    expect(page.get_by_text("2 deleted.")).to_be_visible()
    assert [job.id for job in trouble.jobs.failed()] == [trouble.ids[1]]
    assert trouble.jobs.storage.paused() == {"mail"}
