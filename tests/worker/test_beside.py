"""Beside a stock broker."""

import time
from collections import Counter

import pytest
from kombu import Connection, Exchange, Queue

from celery_jobs import ConfigurationError, NotListable, dispatch, dispatch_many
from celery_jobs.message import Message
from tests.support import servers
from tests.support.servers import RabbitMQ
from tests.support.shop import Act, Once, add, plain, plain_late

STOCK_SENDER = """
import json, os
from celery import Celery
app = Celery()
app.conf.update({**json.loads(os.environ["SHOP_SETTINGS"]), "result_backend": None, "include": []})
app.send_task("plain", ["plain"])
app.send_task("act", ["job", "raise", "ok"])
app.send_task("act", ["delayed"], countdown=3600)
"""
PLAIN_ONLY = """
import json, os
from celery import Celery
import celery_jobs
app = Celery()
celery_jobs.install(app)
app.conf.update({**json.loads(os.environ["SHOP_SETTINGS"]), "result_backend": None, "include": []})
@app.task(name="plain")
def plain(label, fail=False):
    assert not fail
    open(app.conf.shop_ledger, "a").write(json.dumps({"event": "end", "label": label}) + "\\n")
"""


def test_messages_from_before_the_upgrade_run(beside):
    assert beside.spawn("-c", STOCK_SENDER).popen.wait(30) == 0
    assert beside.jobs.pending_count() == 3
    beside.worker(jobs_encryption="write")
    beside.ended("plain", "job")
    assert [
        job.args for job in map(beside.jobs.get, (r.id for r in beside.jobs.storage.pending()))
    ] == [("delayed",)]


def test_where_jobs_travel(beside):
    dispatch(Act.s("usual")), dispatch(plain.s("plain"))
    dispatch(Act.s("urgent"), priority=1), dispatch(Act.s("later"), delay=60)
    assert (beside.jobs.pending_count(), beside.jobs.storage.count()) == (4, 3)
    with pytest.raises(ConfigurationError, match="not a Job"):
        dispatch(plain.s("plain"), priority=1)
    if "rabbit" in beside.name:
        with pytest.raises(NotListable, match="pending_count"):
            beside.jobs.pending()
    else:
        assert [job.args[0] for job in beside.jobs.pending()] == [
            "urgent",
            "usual",
            "later",
            "plain",
        ]


def test_storage_goes_ahead_of_the_broker_in_turn_with_it_or_after_it(beside):
    for kind, task, priority in [
        ("p", plain, None),
        ("low", Act, -1),
        ("zero", Once, 0),
        ("high", Act, 1),
    ]:
        dispatch_many((task.s(kind, "sleep:0.005") for _ in range(20)), priority=priority)
    beside.worker(concurrency=1)
    beside.until(lambda: len(beside.starts()) == 80)
    order = beside.order()
    assert (set(order[:20]), set(order[60:])) == ({"high"}, {"low"})
    assert 4 <= Counter(order[20:40])["p"] <= 16


def test_one_prefetch_budget_covers_both(beside):
    dispatch_many((Act.s("stored", "wait:go") for _ in range(5)), priority=1)
    beside.worker()
    beside.started("stored", 2)
    dispatch_many(plain_late.s("plain", "wait:go") for _ in range(20))
    inspect = beside.app.control.inspect(limit=1, timeout=10)
    beside.until(lambda: len(inspect.reserved()["w0@x"]) >= 6)
    dispatch_many((Act.s("stored") for _ in range(5)), priority=1)
    time.sleep(0.5)
    assert len(inspect.reserved()["w0@x"]) + len(inspect.active()["w0@x"]) == 8
    beside.open("go")
    beside.until(lambda: len(beside.lines("end")) == 30)


def test_process_leaves_a_plain_task_that_is_not_due(beside):
    dispatch(plain.s("later"), delay=600), dispatch(plain.s("plain")), dispatch(Act.s("job"))
    assert (beside.jobs.process(), beside.jobs.pending_count(), beside.jobs.storage.count()) == (
        2,
        1,
        0,
    )


@pytest.mark.slow
def test_long_jobs_and_waits_outlast_rabbitmqs_consumer_timeout(site, start):
    server, longer = start(RabbitMQ, "consumer_timeout = 8000\n"), 10
    rabbit = site.configure(broker_url=server.url, jobs_database_url=site.own_url[5:])
    worker = rabbit.worker(concurrency=1)
    dispatch(Act.s("waits", f"retry:{longer}", "ok"))
    dispatch(Act.s("long", f"sleep:{longer}"))
    dispatch_many(Act.s(f"behind {n}") for n in range(10))
    rabbit.ended("waits", "long", *(f"behind {n}" for n in range(10)))
    assert (worker.alive, len(rabbit.starts()), "PRECONDITION" in worker.logs()) == (
        True,
        13,
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ({"x-max-priority": 5}, {"task_queue_max_priority": 5}),
        ({"x-queue-type": "quorum"}, {"task_default_queue_type": "quorum"}),
    ],
)
def test_an_existing_queue_is_used_as_it_is(rabbit, arguments, settings):
    queue = Queue(rabbit.queue, Exchange(rabbit.queue), rabbit.queue, queue_arguments=arguments)
    with Connection(rabbit.settings["broker_url"]) as connection:
        queue(connection).declare()
        rabbit.configure(**settings)
        for label, priority in (("low", -1), ("usual", None), ("high", 1)):
            dispatch(Act.s(label, "sleep:0.05"), priority=priority)
        crashing = dispatch(Act.s("crash", "kill-worker", "raise"), delay=0.001, priority=-2)
        rabbit.worker(concurrency=1).popen.wait(30)
        assert rabbit.order() == ["high", "usual", "low", "crash"]
        rabbit.worker()
        assert (
            len(rabbit.failure(crashing).errors)
            == len(rabbit.failure(plain.delay("p", "raise")).errors) + 2
        )
        queue(connection).declare()  # RabbitMQ would refuse this if an argument had changed.


def test_a_message_that_comes_twice_starts_a_job_of_one_attempt_once(rabbit):
    dispatch(Once.s("job"))
    [record] = rabbit.jobs.storage.pending()
    rabbit.jobs.storage.purge(rabbit.queue)
    message = Message.unpack(record.message)
    for _ in range(2):
        with Connection(rabbit.settings["broker_url"]) as connection:
            queue, options = rabbit.app.amqp.queues[rabbit.queue], message.publish_options()
            connection.Producer().publish(message.body, rabbit.queue, declare=[queue], **options)
            assert connection.default_channel.basic_get(rabbit.queue)  # And hang up on it.
        rabbit.until(rabbit.jobs.pending_count)
        rabbit.jobs.process()
    assert (rabbit.order(), rabbit.jobs.pending_count()) == (["job"], 0)


@pytest.mark.parametrize("lack", ["no storage", "a Redis that evicts"])
def test_without_a_safe_storage_jobs_are_refused_and_plain_tasks_work(rabbit, start, lack):
    site, fix = (
        rabbit.configure(jobs_database_url=None, result_backend=None),
        "set jobs_database_url",
    )
    if lack != "no storage":
        evicting = start(servers.Redis, "--maxmemory-policy", "allkeys-lru")
        site, fix = site.configure(broker_url=evicting.url), "set maxmemory-policy to noeviction"
    with pytest.raises(ConfigurationError, match=fix):
        dispatch(Act.s("job"))
    refused = site.worker()
    assert (refused.popen.wait(30) != 0, fix in refused.logs()) == (True, True)
    (site.folder / "old.py").write_text(PLAIN_ONLY)
    plain.delay("fails", True), plain.delay("works")
    worker = site.worker(app="old", concurrency=1)
    site.ended("works")
    assert "Failed tasks will not be kept" in worker.logs()


def test_acknowledging_jobs_together_never_covers_a_plain_task(rabbit):
    dispatch_many(Act.s("before") for _ in range(50))
    plain_late.delay("plain", "wait:never", "ok")
    dispatch_many(Act.s("after") for _ in range(50))
    worker = rabbit.worker()
    rabbit.until(lambda: len(rabbit.lines("end")) == 100)
    worker.kill()
    rabbit.worker()
    rabbit.ended("plain")


@pytest.mark.slow
def test_plain_tasks_that_came_in_a_window_for_quick_jobs_go_back(rabbit):
    dispatch_many(add.s(1, 2).set(ignore_result=True) for _ in range(1000))
    for n in range(80):
        plain_late.delay(str(n), "wait:go")
    rabbit.worker()
    rabbit.until(lambda: len(rabbit.starts()) == 2)
    time.sleep(1.5)  # Until the broker has sent what it may, and the last Jobs are in the storage.
    rabbit.until(lambda: rabbit.jobs.pending_count() - rabbit.jobs.storage.count() >= 80 - 16, 5)
    rabbit.open("go")
    rabbit.ended(*map(str, range(80)))
    assert len(rabbit.starts()) == 80
