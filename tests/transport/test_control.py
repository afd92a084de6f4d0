"""Celery's own tools on this transport: inspect, purge, revoke, beat, broadcast."""

import json
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from celery_jobs import dispatch
from tests.support.shop import Act, echo, plain

pytestmark = pytest.mark.slow


def test_inspect_answers_while_the_prefetch_is_full(anywhere):
    for n in range(6):
        dispatch(Act.s(str(n), "wait:go"))
    anywhere.worker(concurrency=1)
    anywhere.worker(concurrency=1, worker_prefetch_multiplier=1)
    anywhere.until(lambda: len(anywhere.starts()) == 2)
    output = anywhere.celery("inspect", "active", "--json", "-t", "3")
    active = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert {name: [job["name"] for job in jobs] for name, jobs in active.items()} == {
        "w0@x": ["act"],
        "w1@x": ["act"],
    }
    inspect = anywhere.app.control.inspect(limit=2, timeout=10)
    assert {name: len(jobs) for name, jobs in inspect.reserved().items()} == {
        "w0@x": 0 if anywhere.pool == "jobs" else 3,
        "w1@x": 0,
    }
    assert inspect.stats()["w1@x"]["prefetch_count"] == 1


def test_a_monitor_needs_neither_the_app_nor_the_key(site):
    site.worker(pool="solo").ready()
    url = site.settings["broker_url"]
    assert "pong" in site.celery("-b", url, "inspect", "ping", "-d", "w0@x", "-t", "10", app=None)


def test_celery_purge_deletes_waiting_jobs(site):
    dispatch(Act.s("now"))
    dispatch(Act.s("later"), delay=60)
    dispatch(Act.s("elsewhere"), queue="other")
    assert "Purged 2 messages" in site.celery("purge", "-f")
    assert [job.queue for job in site.jobs.pending()] == ["other"]


def test_a_revoke_lasts_with_no_worker_running(anywhere):
    delayed = dispatch(Act.s("revoked"), delay=3600)
    body = dispatch(
        chord([member := Act.s("member").set(task_id="m"), echo.si()], echo.s()), delay=1
    )
    delayed.revoke()
    anywhere.app.control.revoke(member.id)
    assert anywhere.jobs.get(delayed.id).state == "cancelled"
    anywhere.worker(pool="solo")
    with pytest.raises(TaskRevokedError):
        delayed.get(timeout=30)
    with pytest.raises(ChordError):
        anywhere.app.AsyncResult(body.id).get(timeout=30)
    anywhere.gone(delayed)
    assert anywhere.starts() == []


def test_revoke_stops_a_claimed_job_and_terminates_a_running_one(anywhere):
    running = dispatch(Act.s("running", "wait:never"))
    claimed = dispatch(Act.s("claimed"))
    anywhere.worker(concurrency=1, worker_lost_wait=0.1)
    anywhere.started("running")
    claimed.revoke(wait=True, timeout=1)
    running.revoke(terminate=True)
    anywhere.gone(running, claimed)
    dispatch(Act.s("next"))
    anywhere.ended("next")
    assert (anywhere.order(), list(anywhere.jobs.failed())) == (["running", "next"], [])


def test_queues_can_be_added_and_cancelled_while_running(anywhere):
    anywhere.worker(pool="solo").ready()
    other, control = f"{anywhere.queue}-other", anywhere.app.control
    dispatch(Act.s("first"), queue=other, priority=1)
    control.add_consumer(other)
    anywhere.ended("first")
    control.cancel_consumer(other, reply=True, limit=1, timeout=10)
    dispatch(Act.s("second"), queue=other, priority=1)
    dispatch(Act.s("third"))
    anywhere.ended("third")
    assert anywhere.jobs.pending_count(other) == 1


@pytest.mark.parametrize("embedded", [False, True])
def test_beat_sends_encrypted_jobs(anywhere, embedded):
    anywhere.configure(beat_schedule={"tick": {"task": "act", "schedule": 0.3, "args": ["tick"]}})
    anywhere.worker(*["-B"] * embedded)
    if not embedded:
        anywhere.spawn("-m", "celery", "-A", "tests.support.shop", "beat")
    anywhere.started("tick", 3)
    assert list(anywhere.jobs.failed()) == []


def test_a_broadcast_task_reaches_each_worker(site):
    (site.folder / "loud.py").write_text(
        "from kombu.common import Broadcast\n"
        "from tests.support.shop import app\n"
        "app.conf.task_queues = [Broadcast('all')]\n"
    )
    for worker in [site.worker(pool="solo", app="loud") for _ in range(2)]:
        worker.ready()
    site.celery("call", plain.name, "--args", '["hello"]', "--queue", "all", app="loud")
    assert len({start["pid"] for start in site.started("hello", 2)}) == 2


def test_a_dispatch_wakes_a_worker_that_would_not_poll_for_a_long_time(anywhere, pool):
    (anywhere.folder / "sleepy.py").write_text(
        "from celery_jobs.worker import poller\n"
        "from tests.support.shop import app\n"
        "poller.POLL_SECONDS = poller.UNWATCHED_POLL_SECONDS = 600\n"
    )
    anywhere.worker(pool=pool, app="sleepy", jobs_lease=6000).ready()
    for label, delay in (("now", 0), ("again", 0), ("soon", 0.5)):
        time.sleep(0.2)
        dispatch(Act.s(label), priority=1, delay=delay)
        anywhere.ended(label)


def test_polling_finds_a_job_whose_wake_up_went_missing(site):
    site.worker(pool="solo").ready()
    [pipe] = site.until(lambda: list(site.folder.glob("jobs.db-wake/*.pipe")))
    pipe.unlink()
    dispatch(Act.s("job"))
    site.ended("job")
