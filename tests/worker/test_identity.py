"""A task's id is a label that users repeat. What happens to one job must not reach another."""

import time

import pytest
from kombu import Connection

from celery_jobs import QueueUnavailable, dispatch
from celery_jobs.broker.importer import BrokerImporter
from tests.support.shop import Act, Once, add, note

#: By name: how to be rid of the job, given the site and its result.
WAYS = {
    "cancel": lambda site, result: site.jobs.cancel(result.id),
    "revoke": lambda site, result: result.revoke(),
    "expiry": lambda site, result: None,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_job_runs_under_the_id_of_one_that_was_dropped(anywhere, way):
    site = anywhere
    site.worker().ready()
    timing = {"expires": 0} if way == "expiry" else {"delay": 3600}
    old = dispatch(Act.s("old"), task_id="reminder-42", **timing)
    WAYS[way](site, old)
    site.gone(old)
    site.app.control.ping(limit=1, timeout=10)  # The worker has heard of the revoke.
    dispatch(Act.s("new", data="done"), task_id="reminder-42")
    site.until(lambda: site.app.AsyncResult("reminder-42").state == "SUCCESS")
    assert site.order() == ["new"]


def test_a_step_that_is_revoked_before_it_is_sent_does_not_run(both_pools):
    site = both_pools
    site.worker().ready()
    result = dispatch(Act.si("first", "wait:go") | Act.si("second"))
    site.started("first")
    site.app.control.revoke(result.id, reply=True, limit=1, timeout=10)
    time.sleep(0.2)  # The fast pool passes it on at its next look at the children.
    site.open("go")
    site.until(lambda: not site.jobs.storage.queue_counts())
    assert site.order() == ["first"]


def test_a_claimed_job_that_is_cancelled_does_not_start(site, pool):
    dispatch(Act.s("running", "wait:go"))
    waiting = dispatch(Act.s("claimed"))
    site.worker(pool=pool, concurrency=1)
    site.started("running")
    site.until(lambda: pool == "solo" or site.jobs.storage.get(waiting.id).state == "running")
    assert site.jobs.cancel(waiting.id)
    time.sleep(0.2)
    site.open("go")
    site.gone(waiting)
    assert site.order() == ["running"]


def test_the_result_is_that_of_the_latest_job_with_the_id(site):
    for n in (1, 2):
        dispatch(add.s(n, n), task_id="sum")
        site.jobs.process()
        assert site.app.AsyncResult("sum").get(timeout=1) == 2 * n
    dispatch(note.s(1), task_id="later", delay=3600)
    site.jobs.cancel("later")
    dispatch(note.s(2), task_id="later", delay=3600)
    site.jobs.process()
    assert site.app.AsyncResult("later").state == "PENDING"


def test_a_crash_is_not_taken_for_the_success_of_an_earlier_job(site):
    dispatch(Once.s("first"), task_id="same")
    site.worker(worker_lost_wait=0.1)
    site.until(lambda: site.app.AsyncResult("same").ready())
    assert site.failure(dispatch(Once.s("second", "kill"), task_id="same")).args[0] == "second"


def send_as_another_service(site, *args, **options):
    with site.other_app().connection_for_write() as connection:
        message = site.app.amqp.as_task_v2("order-7", "once", args, **options)
        connection.Producer().publish(
            message.body, routing_key=site.queue, headers=message.headers,
            declare=[site.app.amqp.queues[site.queue]],
        )  # fmt: skip


def fetch_and_hang_up(site):
    with Connection(site.settings["broker_url"]) as connection:
        site.until(lambda: connection.default_channel.basic_get(site.queue))
    site.until(site.jobs.pending_count)


def test_a_redelivered_message_like_an_older_failure_is_a_job_of_its_own(rabbit):
    site = rabbit.configure(jobs_key=None)
    for _ in range(2):
        send_as_another_service(site, "job", "raise", "ok")
        fetch_and_hang_up(site)
        assert site.jobs.process() == 1
    assert (site.order("end"), len(list(site.jobs.failed()))) == (["job"], 1)


def test_a_message_that_was_stored_and_not_acknowledged_runs_once(rabbit, monkeypatch):
    site = rabbit.configure(jobs_key=None)
    send_as_another_service(site, "job")

    def lose_the_connection(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(QueueUnavailable):  # noqa: PT012
        patch.setattr(BrokerImporter, "_acknowledge", lose_the_connection)
        site.until(site.jobs.process)
    site.until(lambda: site.jobs.pending_count() == 2)
    assert (site.jobs.process(), site.jobs.pending_count()) == (1, 0)
    assert not list(site.jobs.storage.scan_values("imported:"))


def test_a_cancelled_job_that_is_dropped_late_leaves_a_later_jobs_result(site):
    site.jobs.cancel(dispatch(Act.s("cancelled"), task_id="reused", queue="idle"))
    result = dispatch(Act.s("later", data=7), task_id="reused")
    site.jobs.process(queues=site.queue)
    site.jobs.process(queues="idle")
    assert (site.jobs.get("reused"), result.get(timeout=1)) == (None, 7)
