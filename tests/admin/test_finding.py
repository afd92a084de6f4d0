"""Searching, paging, and figures that are true."""

import logging
import re
import time
from datetime import date

import pytest
from prometheus_client.parser import text_string_to_metric_families

from celery_jobs import ConfigurationError, QueueUnavailable, dispatch, dispatch_many
from celery_jobs.admin.web import paging
from celery_jobs.search import Search
from celery_jobs.testing import helpers
from tests.admin.conftest import cli, http_client, text_of, urls
from tests.admin.test_cli import Bomb
from tests.support.shop import Act, Once
from tests.support.site import KEY_B


@pytest.mark.parametrize(
    "text",
    ["4711", " ORDER 47\n", "…" + "6789abcdef", "data=[", "2027-01-10", "C:\\temp", "straße"],
)
def test_any_part_of_a_job_finds_it_wherever_it_is(each_storage, text):
    site, data = each_storage, ["Order 4711", date(2027, 1, 10), "C:\\temp", "STRASSE"]
    for state, script in (("completed", "ok"), ("failed", "raise"), ("scheduled", "ok")):
        delay = 60 * (state == "scheduled")
        dispatch(Once.s(state, script, data=data), task_id=f"{state}-0123456789abcdef", delay=delay)
        dispatch(Once.s("other", script), task_id="other", delay=delay)
    site.jobs.process()
    for state, listing in (
        ("completed", "history"),
        ("failed", "failed"),
        ("scheduled", "pending"),
    ):
        assert [job.args[0] for job in getattr(site.jobs, listing)(search=text)] == [state]
        assert [row["state"] for row in cli(site, listing, "--search", text, "--json")] == [state]
    found = http_client(site).get("/api/search", query_string={"search": text}).json
    assert [row["state"] for row in found] == ["scheduled", "failed", "completed"]


def test_search_reads_error_text_and_part_of_a_name(site):
    dispatch(Once.s("job", "raise"))
    site.jobs.process()
    for text in ("went wrong", "valueerr", "onc", "in throw"):
        assert len(list(site.jobs.failed(search=text))) == 1
    with pytest.raises(ConfigurationError, match="search is ' '"):
        site.jobs.failed(search=" ")


def test_search_never_unpickles_and_says_what_it_could_not_read(site):
    site.configure(accept_content=["pickle", "json"])
    dispatch(Act.s("a", data=Bomb(str(site.folder / "boom"))), serializer="pickle")
    dispatch(Act.s("b"))
    assert "1 job(s) could be searched only in part" in cli(site, "pending", "--search", "boom")
    assert not (site.folder / "boom").exists()
    client = http_client(site.configure(jobs_key=KEY_B))
    assert "2 job(s) could be searched only in part" in client.get("/search?search=boom").text
    assert client.get("/api/pending?search=boom").headers["X-Searched-In-Part"] == "2"


def test_a_long_search_shows_its_progress_and_looks_at_every_job(each_storage, monkeypatch):
    site, client = each_storage, http_client(each_storage)
    site.jobs.storage.push([helpers.job(str(n), site.queue) for n in range(7000)])
    last = dispatch(Act.s("needle"))
    for name in ("QUICK_SECONDS", "PROGRESS_SECONDS"):
        monkeypatch.setattr(paging, name, 0)
    for query in ("search=needle", "name=ACT"):
        page = text_of(client.get(f"/pending?{query}"))
        assert "Looked at 6,500 jobs so far" in page
        assert (last.id[-12:] in page, "No job matches" in page) == (True, False)
    assert "of the 7,001 that were looked at" in text_of(client.get("/pending?search=hay-stack"))

    def break_off(self, job):
        if job.id == "6000":
            raise QueueUnavailable("It is down")

    monkeypatch.setattr(Search, "matches", break_off)
    page = text_of(client.get("/pending?search=needle"))
    assert ("broke off after 6,001 jobs" in page, "No job matches" in page) == (True, False)


def test_a_name_that_only_waiting_jobs_have_matches_exactly(site):
    names = ["REPORT", "report", "Report"]
    site.jobs.storage.push([helpers.job(name, site.queue, name=name) for name in names])
    assert [row["id"] for row in cli(site, "pending", "--name", "report", "--json")] == ["report"]
    assert len(cli(site, "pending", "--name", "rePort", "--json")) == 3


def test_failures_are_grouped_across_queues_by_count_and_none_is_hidden(each_storage):
    site, client = each_storage, http_client(each_storage)
    failures = [
        helpers.job("big", f"q{n % 2}", name="big", state="failed", error="E") for n in range(60)
    ]
    failures += [helpers.job("x", name=f"rare{n}", state="failed", error="E") for n in range(70)]
    site.jobs.storage.push(failures)
    page = text_of(client.get("/failed?page=2"))
    assert re.search(r"First Latest big E q\d, q\d 60 \d+ s ago \d+ s ago", page)
    assert "Show 61 more, with 61 jobs" in page
    assert "Previous Page 2 of 3 · 130 jobs Next" in page
    assert len(set(re.findall(r"rare\d+", client.get("/failed?all_kinds=1").text))) == 70


def test_a_batch_and_its_members_lead_to_each_other(each_storage):
    site, client = each_storage, http_client(each_storage)
    with site.jobs.batch(name="Import") as batch:
        failing = batch.add(Once.s("fails", "raise"))
        batch.add(Once.s("waits"), queue="idle")
    dispatch(Once.s("stranger", "raise"))
    site.jobs.process(2, site.queue)
    [failures] = urls(client.get("/batches"), "failed")
    [job] = urls(client.get(failures), "job")
    assert failing.id in job
    assert "Import" in client.get(urls(client.get(job), "batches")[0]).text
    site.jobs.get_batch(batch.id).cancel()
    assert (list(site.jobs.pending()), site.jobs.pending_count()) == ([], 0)


def test_overdue_jobs_are_ready_and_cancelled_ones_have_no_age(each_storage):
    site = each_storage
    site.jobs.cancel(dispatch(Act.s("cancelled")))
    dispatch(Act.s("later"), delay=3600)
    time.sleep(1)
    began, due = time.time(), dispatch(Act.s("due"), delay=0.05)
    time.sleep(0.2)
    [row] = cli(site, "status", "--json")
    assert (row["ready"], row["scheduled"]) == (1, 1)
    assert 0.1 < row["oldest_seconds"] < time.time() - began
    assert "no worker serves this queue" in row["waiting_because"]
    assert [job["id"] for job in cli(site, "pending", "--state", "ready", "--json")] == [due.id]
    assert "Mean wait no job taken lately" in text_of(http_client(site).get("/"))


def test_beside_a_broker_the_pages_say_what_they_leave_out(beside):
    client = http_client(beside)
    for label in "ab":
        beside.app.tasks["plain"].delay(label)
    dispatch(Act.s("job"))
    assert "still run" in cli(beside, "pause", beside.queue)
    beside.until(lambda: "1 + 2 in the broker" in text_of(client.get("/")))
    assert "2 more wait in the broker" in client.get(f"/pending?queue={beside.queue}").text
    beside.worker()
    beside.until(lambda: "2 completed" in client.get("/").text)


def test_the_table_by_name_and_its_metrics(each_storage):
    site, client = each_storage, http_client(each_storage)
    dispatch_many(Once.s("job", script) for script in ["ok"] * 7 + ["sleep:0.5", "raise", "raise"])
    time.sleep(0.3)
    site.jobs.process()
    [row] = client.get("/api/names").json["names"]
    assert (row["name"], row["attempts"], row["failure_rate"]) == ("once", 10, 0.2)
    assert row["run_median"] < 0.3 < 0.47 < row["run_p95"]
    assert 0.28 < row["wait_median"] < row["wait_p95"]
    assert "once 10 20.0%" in text_of(client.get("/names"))
    found = {
        (sample.name.removeprefix("celery_jobs_recent_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }
    assert (found["attempts", "once"], found["failure_ratio", "once"]) == (10, 0.2)
    assert found["run_seconds", "once", "0.95"] == row["run_p95"]
    assert found["wait_seconds", "once", "0.5"] == row["wait_median"]


def test_a_bad_filter_keeps_the_form(site):
    page = http_client(site).get("/failed?older_than=soon&queue=mail")
    assert (page.status_code, "use an age such as" in page.text) == (400, True)
    assert re.findall(r'name="(\w+)" value="(\w+)"', page.text) == [
        ("queue", "mail"),
        ("older_than", "soon"),
    ]


def test_text_that_is_not_unicode_is_shown_and_searched(site):
    result = dispatch(Once.s("job", "raise", data="caf\udce9.csv"))
    logging.disable()  # pytest could not report such a line.
    try:
        site.jobs.process()
    finally:
        logging.disable(logging.NOTSET)
    page = http_client(site).get(f"/job?id={result.id}&reveal=1")
    assert "went wrong caf\\udce9.csv" in page.text
    assert "only in part" not in cli(site, "failed", "--search", "zzz")
