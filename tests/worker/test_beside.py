"""Beside a stock broker."""

import time
from collections import Counter

import pytest
from kombu import Connection, Exchange, Queue

from celery_jobs import ConfigurationError, dispatch, dispatch_many
from tests.support import servers
from tests.support.servers import RabbitMQ
from tests.support.shop import Act, Once, plain, plain_late

pytestmark = pytest.mark.slow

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


def test_jobs_go_to_the_storage_and_plain_tasks_to_the_broker(beside):
    dispatch(Act.s("usual")), dispatch(plain.s("plain"))
    dispatch(Act.s("urgent"), priority=1), dispatch(Act.s("later"), delay=60)
    assert (beside.jobs.pending_count(), beside.jobs.storage.count()) == (4, 3)
    with pytest.raises(ConfigurationError, match="not a Job"):
        dispatch(plain.s("plain"), priority=1)
    listed_in_broker = [] if "rabbit" in beside.name else ["plain"]
    expected = ["urgent", "usual", "later", *listed_in_broker]
    assert [job.args[0] for job in beside.jobs.pending()] == expected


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


def test_process_does_not_use_up_the_deliveries_of_a_quorum_queue(rabbit):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 3}
    queue = Queue(rabbit.queue, Exchange(rabbit.queue), rabbit.queue, queue_arguments=arguments)
    site = rabbit.configure(task_queues=[queue])
    plain.apply_async(["later"], countdown=3, headers={"trace": "abc"})
    for _ in range(8):
        site.until(site.jobs.pending_count, 5)
        site.jobs.process()
    site.until(lambda: site.starts() or site.jobs.process())
    assert site.starts()[0]["headers"]["trace"] == "abc"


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
