"""The release stores jobs in every state and stops. Today's code finishes them."""

import pytest
from celery.result import AsyncResult, GroupResult

from celery_jobs import dispatch
from tests.support.deployments import DEPLOYMENTS, WITH_OWN_POOL
from tests.upgrade import app
from tests.upgrade.app import queue
from tests.upgrade.checks import given, overlaps, starts
from tests.upgrade.programs import call
from tests.upgrade.release import versions

ENDED_BY_THE_RELEASE = [
    *("done", "period", "half-spent", "step.1", "member.0", "member.2"),
    *("group.0", "good.0", "bad.catch"),
]
FAILED = {"failed", "plain-failed", "failed-step", "bad.0"}
ENDED_AFTER_THE_UPGRADE = [
    *("waiting", "linked", "plain", "typed", "soon", "bulk.0", "bulk.1", "running"),
    *("serial.0", "serial.1", "serial.2", "unique", "debounced", "replacement", "sent-again"),
    *("step.2", "step.3", "member.1", "member.3", "body", "group.1"),
    *("good.1", "good.then", "good.always", "bad.1", "bad.always", "stopped.always"),
    *("gated.0", "gated.1", "gated.2", "half-spent.again"),
]
ENDED_AFTER_THE_REPAIR = [
    *FAILED,
    *("after-failed-step", "bad.then", "paused", "retried", "unique.again"),
]


def failed(site):
    return {job.id: job for job in site.jobs.failed()}


def batch(site, name):
    [line] = site.lines("batch", name)
    status = site.jobs.get_batch(line["id"])
    return status.total, status.succeeded, status.failed, status.dropped, status.finished


def run_the_release(site, old):
    """The test's own process keeps away from the storage meanwhile, or it would migrate it."""
    worker = old.worker("-Q", f"{site.queue},{queue('retries')}", concurrency=5, jobs_lease=3)
    worker.ready()  # While it starts, it may store a message from a broker under the wrong queue.
    old.run("store_everything")
    old.run("wait_until_settled", sorted(FAILED), ENDED_BY_THE_RELEASE)
    site.started("running")
    site.started("running-once")
    worker.kill()
    assert {line["version"] for line in site.starts()} == {"old"}


def check_what_was_stored(site):
    jobs, failures = site.jobs, failed(site)
    assert failures.keys() == FAILED
    job = failures["failed"]
    assert (job.args, job.kwargs, job.attempts) == (("failed",), {"needs": "repair"}, 2)
    assert job.fail_reason == "LookupError: failed needs repair"
    assert [" in handle" in error.traceback for error in job.errors] == [True, True]
    assert AsyncResult("done").get(timeout=5) == "done"
    with pytest.raises(LookupError, match="failed needs repair"):
        AsyncResult("failed").get(timeout=5)
    assert jobs.get("retried").attempts == 1
    assert batch(site, "good") == (2, 1, 0, 0, False)
    assert batch(site, "bad") == (2, 0, 1, 0, False)
    if site.name != "rabbitmq-broker":  # RabbitMQ cannot be listed.
        waiting = [job.id for job in jobs.pending(queue("later"))]
        assert (waiting[0], "cancelled" in waiting) == ("waiting", False)


def send_against_the_stored_locks():
    for job, holder in [(app.Distinct, "unique"), (app.OncePerHour, "period")]:
        result = dispatch(call(job, "duplicate"))
        assert (result.duplicate, result.id) == (True, holder)
    dispatch(call(app.Debounced, "replacement", "replaced", to="later"))
    dispatch(call(app.Gated, "gated.2", to="later"))
    dispatch(call(app.TwoPerHour, "half-spent.again", "half"))
    dispatch(call(app.TwoPerHour, "over-the-limit", "spent"))
    dispatch(call(app.Work, "sent-again", to="later").set(task_id="reused"))


def upgrade(site, release):
    old, new = versions(site, release)
    run_the_release(site, old)
    check_what_was_stored(site)
    send_against_the_stored_locks()
    site.open("upgrade")
    new.worker("-Q", ",".join([site.queue, *map(queue, ["later", "paused", "retries"])]))

    site.ended(*ENDED_AFTER_THE_UPGRADE)
    site.failure("running-once")
    assert not starts(site, "new").keys() & {"paused", "retried"}
    site.gone(AsyncResult("unique"))
    assert not dispatch(call(app.Distinct, "unique.again")).duplicate
    site.open("repair")
    for id in FAILED:
        site.jobs.retry_failed(id)
    for name in ("paused", "retries"):
        site.jobs.resume(queue(name))
    site.ended(*ENDED_AFTER_THE_REPAIR)

    [throttled] = {"spent.0", "spent.1", "spent.2"} - starts(site, "old").keys()
    left = {"next-hour", "over-the-limit", throttled}
    site.until(lambda: {job.id for job in site.jobs.storage.pending()} == left)
    assert starts(site, "new") == dict.fromkeys(ENDED_AFTER_THE_UPGRADE + ENDED_AFTER_THE_REPAIR, 1)
    assert failed(site).keys() == {"running-once"}
    assert overlaps(site, "serial", "new") == []
    assert site.starts("retried")[-1]["attempt"] == 2
    assert site.starts("soon")[0]["time"] >= site.lines("due", "soon")[0]["at"]
    due = site.jobs.get("next-hour").available_at.timestamp()
    assert due == pytest.approx(site.lines("due", "next-hour")[0]["at"], abs=5)

    assert given(site, "body") == [f"member.{n}" for n in range(4)]
    assert (given(site, "step.3"), given(site, "linked")) == ("step.1", "waiting")
    assert given(site, "after-failed-step") == "failed-step"
    assert given(site, "good.then") == site.lines("batch", "good")[0]["id"]
    assert AsyncResult("typed").get(timeout=5) == "Decimal('5.30')"
    if site.name != "rabbitmq-broker":  # There, the cancelled job is stored last, and may end last.
        assert AsyncResult("reused").get(timeout=5) == "sent-again"
    # The release did not seal a saved group's members, so "require" mode refuses it.
    reader = site.other_app(jobs_encryption="read")
    saved = GroupResult.restore(site.lines("group")[0]["id"], app=reader)
    assert saved.get(timeout=5) == ["group.0", "group.1"]
    assert batch(site, "good") == batch(site, "bad") == (2, 2, 0, 0, True)
    assert batch(site, "stopped") == (1, 0, 0, 1, True)


@pytest.mark.parametrize(
    "anywhere",
    [
        pytest.param(name, marks=() if name == "sqlite" else pytest.mark.slow)
        for name in DEPLOYMENTS + WITH_OWN_POOL
    ],
    indirect=True,
)
def test_what_the_release_stored_is_finished(anywhere, release):
    upgrade(anywhere, release)


@pytest.mark.slow
def test_what_the_release_stored_without_a_key_is_finished(each_storage, release):
    upgrade(each_storage.configure(jobs_key=None), release)
