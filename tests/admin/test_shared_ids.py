"""Jobs that share a task id, through the Python API, the command line, HTTP and the pages."""

import re

import pytest

from celery_jobs import ConfigurationError, JobNotFound, NotListable, dispatch
from celery_jobs.testing import helpers
from tests.admin.conftest import cli, follow, http_client, urls
from tests.support.shop import Once

ID = "order-7"


def send(site, label, *script, **options):
    dispatch(Once.s(label, *script), task_id=ID, **options)
    return site.jobs.get(ID)


def fail(site, label):
    """Store a failed job, which succeeds when it is retried."""
    send(site, label, "raise", "ok", queue="failing")
    site.jobs.process(1, "failing")
    return next(site.jobs.failed())


def states(site, *jobs):
    return [(now := site.jobs.get(job)) and now.state for job in jobs]


class Python:
    def __init__(self, site):
        self.site = site

    def act(self, action, job=None):
        """Act on the job, or on the bare id. Return the output, or None if nothing was found."""
        jobs = self.site.jobs
        method = {"retry": jobs.retry_failed, "delete": jobs.delete_failed, "cancel": jobs.cancel}
        try:
            return None if method[action](job or ID) is False else ""
        except JobNotFound:
            return None


class CommandLine(Python):
    def act(self, action, job=None):
        arguments = ["--key", str(job.key)] if job else [ID]
        output = cli(self.site, action, *arguments, *["--yes"] * (action == "delete"), code=None)
        return None if "Error: No " in output else output


class Http(Python):
    def act(self, action, job=None):
        path = f"/api/{action}?key={job.key}" if job else f"/api/{action}/{ID}"
        answer = http_client(self.site).post(path)
        assert answer.status_code in (200, 404)
        return answer.text if answer.status_code == 200 else None


class Pages(Python):
    def act(self, action, job=None):
        client = http_client(self.site)
        page = client.get(f"/{action}", query_string={"key": job.key} if job else {"id": ID})
        if page.status_code == 404:
            return None
        return page.text + follow(client, urls(page, action)[0]).text


@pytest.fixture(params=[Python, CommandLine, Http, Pages])
def operator(request, each_storage):
    return request.param(each_storage)


@pytest.mark.parametrize(
    ("action", "state"), [("retry", "ready"), ("delete", None), ("cancel", "cancelled")]
)
def test_a_key_means_exactly_one_job(operator, action, state):
    site = operator.site
    jobs = [(send if action == "cancel" else fail)(site, label) for label in "abc"]
    assert "share" not in operator.act(action, jobs[1])
    assert states(site, *jobs) == [jobs[0].state, state, jobs[2].state]


@pytest.mark.parametrize(("action", "state"), [("retry", "ready"), ("delete", None)])
def test_an_id_means_its_latest_failure(operator, action, state):
    site = operator.site
    last_to_fail = send(site, "slow", "raise", queue="slow")
    other = fail(site, "quick")
    site.jobs.process(1, "slow")
    waiting = send(site, "waiting")
    output = operator.act(action)
    assert states(site, last_to_fail, other, waiting) == [state, "failed", "ready"]
    assert type(operator) is Python or re.search("3 jobs share.*latest failure only", output)


def test_cancelling_an_id_reaches_its_unfinished_jobs_and_no_later_one(operator):
    site = operator.site
    jobs = [send(site, "ready"), send(site, "delayed", delay=60), fail(site, "failed")]
    output = operator.act("cancel")
    assert states(site, *jobs) == ["cancelled", "cancelled", "failed"]
    assert type(operator) is Python or re.search("3 jobs share.*every unfinished one", output)
    assert states(site, send(site, "later")) == ["ready"]


def test_a_job_runs_although_an_earlier_one_with_its_id_was_cancelled(each_storage, unique):
    each_storage.jobs.cancel(dispatch(Once.s("cancelled"), task_id=unique))
    dispatch(Once.s("later"), task_id=unique)
    each_storage.jobs.process()
    assert each_storage.order() == ["later"]


@pytest.mark.parametrize("action", ["retry", "delete", "cancel"])
def test_a_job_that_is_gone_does_not_stand_for_the_next_with_its_id(operator, action):
    site = operator.site
    gone = fail(site, "gone")
    site.jobs.delete_failed(gone)
    new = (send if action == "cancel" else fail)(site, "new")
    assert operator.act(action, gone) is None
    assert states(site, gone, new) == [None, new.state]


def test_a_cancelled_id_can_be_used_again_on_a_running_worker(anywhere):
    anywhere.worker()
    send(anywhere, "running", "wait:go raise")
    anywhere.started("running")
    assert anywhere.jobs.cancel(anywhere.app.AsyncResult(ID))
    send(anywhere, "again")
    anywhere.open("go")
    anywhere.ended("again")


def test_a_selection_cancels_only_the_jobs_that_match(each_storage):
    jobs = [send(each_storage, queue, queue=queue) for queue in ("mail", "other")]
    assert "1 cancelled" in cli(each_storage, "cancel", "--queue", "mail", "--yes")
    assert states(each_storage, *jobs) == ["cancelled", "ready"]


def test_listings_show_the_key_and_details_take_it(each_storage):
    site, client = each_storage, http_client(each_storage)
    old, new = fail(site, "old"), fail(site, "new")
    for rows in (cli(site, "failed", "--json"), client.get("/api/failed").json):
        assert [row["key"] for row in rows] == [new.key, old.key]
    assert re.search(rf"^{old.key} +{ID}", cli(site, "failed"), re.MULTILINE)
    assert f"this is the latest. Other keys: {old.key}" in cli(site, "show", ID)
    for shown, job, other in [
        (cli(site, "show", ID, "--json"), new, old),
        (cli(site, "show", "--key", str(old.key), "--json"), old, new),
        (client.get(f"/api/jobs/{ID}").json, new, old),
        (client.get(f"/api/jobs/{ID}?key={old.key}").json, old, new),
        (client.get(f"/api/jobs?key={old.key}").json, old, new),
    ]:
        assert (shown["key"], shown["other_keys"]) == (job.key, [other.key])


def test_a_key_with_another_jobs_id_finds_nothing(each_storage):
    job = fail(each_storage, "a")
    assert "No failed job" in cli(each_storage, "retry", "other", "--key", str(job.key), code=1)
    assert http_client(each_storage).post(f"/api/delete/other?key={job.key}").status_code == 404
    assert states(each_storage, job) == ["failed"]


def test_each_row_and_page_acts_on_its_own_job(each_storage):
    site, client = each_storage, http_client(each_storage)
    failed, waiting = [fail(site, n) for n in "abc"], [send(site, n) for n in "de"]
    listing = client.get("/failed")
    client.post(urls(listing, "retry")[-1])
    [delete] = urls(client.get(urls(listing, "job")[1]), "delete")
    client.post(urls(client.get(delete), "delete")[0])
    cancel = urls(client.get("/pending?queue=celery"), "cancel")[-2]
    client.post(urls(client.get(cancel), "cancel")[0])
    assert states(site, *failed, *waiting) == ["ready", None, "failed", "cancelled", "ready"]


@pytest.mark.parametrize(("action", "jobs"), [("delete", 1), ("cancel", 1), ("cancel", 2)])
def test_a_confirmation_by_id_spares_later_jobs_however_often_it_is_sent(
    each_storage, action, jobs
):
    site, client = each_storage, http_client(each_storage)
    make = send if action == "cancel" else fail
    asked = [make(site, str(n)) for n in range(jobs)]
    [form] = urls(client.get(f"/{action}?id={ID}"), action)
    later = make(site, "later")
    assert client.post(form).status_code == 303
    client.post(form)
    assert states(site, later) == [later.state]
    assert set(states(site, *asked)) <= {None, "cancelled"}


def test_deleting_by_id_spares_a_failure_that_comes_after_the_question(site, monkeypatch):
    asked = fail(site, "asked")
    monkeypatch.setattr("click.confirm", lambda *args, **kwargs: fail(site, "later"))
    assert f"Deleted {ID} (key {asked.key})" in cli(site, "delete", ID)
    assert [job.args[0] for job in site.jobs.failed()] == ["later"]


def test_a_storage_with_only_the_core_never_takes_one_job_for_another(site):
    site.configure(
        broker_url="jobs://", shop_folder_storage=str(site.folder / "jobs"), result_backend=None
    )
    jobs = site.jobs

    def store_failure():
        helpers.fail(jobs.storage, helpers.job(ID))
        return next(jobs.failed())

    gone = store_failure()
    jobs.delete_failed(gone)
    first, second, third = (store_failure() for _ in range(3))
    assert first.key == gone.key
    for action in (jobs.retry_failed, jobs.delete_failed):
        with pytest.raises(JobNotFound):
            action(gone)
    with pytest.raises(ConfigurationError, match="cannot delete just one"):
        jobs.delete_failed(second)
    with pytest.raises(NotListable):
        jobs.cancel(second)
    assert (jobs.get(first), jobs.get(ID)) == (first, third)
    jobs.retry_failed(second)
    assert list(jobs.failed()) == [third, first]
    assert "latest failure only" in cli(site, "retry", ID)
    assert list(jobs.failed()) == [first]
    store_failure()
    jobs.delete_failed(ID)
    assert (list(jobs.failed()), jobs.pending_count()) == ([], 2)
