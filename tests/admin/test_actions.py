"""An action applies to the jobs that were counted, says what it did, and is safe to send twice."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_jobs import dispatch, dispatch_many
from tests.admin.conftest import cli, follow, http_client, text_of, urls
from tests.support.shop import Act, Once


def fail(site, count, task=Once, **options):
    results = dispatch_many((task.s("job", "raise") for _ in range(count)), **options)
    site.jobs.process(count, options.get("queue"))
    return {result.id for result in results}


def failed(site):
    return {job.id for job in site.jobs.failed()}


def by_page(site, filters, meanwhile, monkeypatch):
    client = http_client(site)
    page = client.get("/delete", query_string=filters)
    meanwhile()
    return text_of(page), text_of(follow(client, urls(page, "delete")[0]))


def by_api(site, filters, meanwhile, monkeypatch):
    client = http_client(site)
    asked = client.post("/api/delete", json={**filters, "dry_run": 1}).json
    meanwhile()
    done = client.post("/api/delete", json={"plan": asked["plan"]}).json
    return f"{asked['jobs']} failed jobs", f"{done['deleted']} deleted"


def by_command(site, filters, meanwhile, monkeypatch):
    asked = []
    monkeypatch.setattr("click.confirm", lambda text, **_: (asked.append(text), meanwhile()))
    [(name, age)] = filters.items()
    done = cli(site, "delete", f"--{name.replace('_', '-')}", age)
    return asked[0].replace("job(s)", "failed jobs"), done


@pytest.mark.parametrize("confirm", [by_page, by_api, by_command])
@pytest.mark.parametrize("age", ["older_than", "newer_than"])
def test_an_age_is_measured_once(each_storage, confirm, age, monkeypatch):
    site, old = each_storage, fail(each_storage, 3)
    time.sleep(1.5)
    new, later = fail(site, 2), set()

    def meanwhile():
        time.sleep(1.5)
        later.update(fail(site, 1))

    asked, done = confirm(site, {age: "1.5 s"}, meanwhile, monkeypatch)
    chosen, spared = (old, new) if age == "older_than" else (new, old)
    assert (f"{len(chosen)} failed jobs" in asked, f"{len(chosen)} deleted" in done) == (True, True)
    assert failed(site) == spared | later


def test_a_job_that_failed_again_since_the_question_is_spared_and_that_is_said(each_storage):
    site, client = each_storage, http_client(each_storage)
    again, *_ = fail(site, 3)
    [form] = urls(client.get("/delete"), "delete")
    site.jobs.retry_failed(again)
    site.jobs.process()
    assert "2 deleted; 1 left alone" in text_of(follow(client, form))
    assert failed(site) == {again}


def test_a_double_click_gets_the_same_answer_twice(each_storage):
    site = each_storage
    fail(site, 5)
    [form] = urls(http_client(site).get("/delete"), "delete")
    with ThreadPoolExecutor() as threads:
        pages = list(threads.map(lambda _: follow(http_client(site), form), range(3)))
    assert ["5 deleted." in text_of(page) for page in pages] == [True] * 3


def test_a_retry_leads_to_the_jobs_page_however_often_it_is_sent(each_storage):
    site, client = each_storage, http_client(each_storage)
    dispatch(Once.s("job", "raise", "ok"))
    site.jobs.process()
    form = urls(client.get("/failed?queue=celery"), "retry")[-1]
    assert "1 retried. ← Back to the list once ready" in text_of(page := follow(client, form))
    assert urls(page, "failed") == ["/failed?queue=celery"]
    site.jobs.process()
    assert "1 retried. ← Back to the list once completed" in text_of(page := follow(client, form))
    assert "1 retried" not in text_of(client.get(page.request.full_path))
    assert site.order() == ["job"] * 2


def test_a_confirmation_names_the_jobs_and_covers_no_job_that_falls_due_later(each_storage):
    site, client = each_storage, http_client(each_storage)
    dispatch_many([Act.s("a"), Act.s("b"), Once.s("c")])
    soon = dispatch(Act.s("soon"), delay=60)
    page = client.get("/cancel?state=ready&back=pending%3Fpage%3D2")
    assert "Cancel these 3 waiting jobs? Job 2 × act 1 × once" in text_of(page)  # noqa: RUF001
    site.jobs.run_now(soon)
    answer = follow(client, urls(page, "cancel")[0])
    assert ("3 cancelled." in text_of(answer), answer.request.full_path) == (
        True,
        "/pending?page=2",
    )
    assert [job.id for job in site.jobs.pending()] == [soon.id]


@pytest.mark.parametrize("back", ["//example.com", "https://example.com", "../x", "a\r\nb: c"])
def test_the_way_back_never_leads_elsewhere(site, back):
    answer = http_client(site).post("/pause", query_string={"queue": "celery", "back": back})
    assert answer.headers["Location"] == "./"


def test_nothing_is_deleted_or_cancelled_without_its_question(site):
    client, [id] = http_client(site), fail(site, 1)
    cancel = urls((dispatch(Act.s("a")) and client).get("/cancel"), "cancel")[0]
    assert client.post("/delete", data={"key": site.jobs.get(id).key}).status_code == 400
    assert client.post(cancel.replace("cancel", "delete", 1)).status_code == 404
    assert failed(site) == {id}


def test_a_groups_link_keeps_the_age(site):
    fail(site, 2)
    page = http_client(site).get("/failed?older_than=5+min")
    assert "/failed?older_than=5+min&name=once&error=ValueError" in urls(page, "failed")
