"""What a worker or runner does on a timer, and how it shares its time between queues."""

import subprocess
import time
from collections import Counter

import pytest
from kombu import Exchange

from celery_jobs import dispatch, dispatch_many
from celery_jobs.fleet import Fleet
from celery_jobs.storage import Claim, ClaimRequest, Outcome
from celery_jobs.worker import stats
from celery_jobs.worker.reaper import Reaper
from tests.support.flows import variant
from tests.support.shop import Act, plain

pytestmark = pytest.mark.slow

Distinct = variant("maintained", unique=True)


def test_a_busy_runner_takes_back_a_dead_workers_job_and_finds_a_new_queue(site):
    dispatch(Act.s("orphan"), priority=9)
    site.jobs.storage.claim(ClaimRequest([site.queue], 1, 0.3))
    dispatch_many(Act.s("filler", "sleep:0.02") for _ in range(500))
    with site.jobs.runner():
        site.started("filler")
        dispatch(Act.s("elsewhere"), priority=9, queue="new")
        site.ended("orphan", "elsewhere")
    assert site.jobs.pending_count() > 0


def test_a_solo_worker_is_seen_during_a_long_job(site, monkeypatch):
    dispatch(Act.s("long", "wait:never"))
    site.worker(pool="solo")
    site.started("long")
    [first] = site.until(lambda: Fleet(site.jobs.storage).workers)
    site.until(lambda: Fleet(site.jobs.storage).workers[0].seen_at > first.seen_at + 2)


def test_a_lock_that_held_up_all_renewals_takes_no_job_from_a_live_worker(site):
    storage = site.jobs.storage
    dispatch(Act.s("job"))
    [job] = storage.claim(ClaimRequest([site.queue], 1, 0.01))
    script = "import sqlite3, time; db = sqlite3.connect('jobs.db'); db.execute('BEGIN IMMEDIATE'); print(flush=True); time.sleep(0.4)"
    with subprocess.Popen(
        ["python3", "-c", script], cwd=site.folder, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        Reaper(storage, 1).reap()
    assert storage.renew([job.claim], 1) == []


@pytest.mark.parametrize("prefetch", [1, 4])
def test_busy_queues_share_the_work_however_many_are_empty(both_pools, prefetch):
    site, queues = both_pools, [f"tenant{n:02}" for n in range(20)]
    for queue in queues[:2]:
        dispatch_many((Act.s(queue, "sleep:0.015") for _ in range(40)), queue=queue)
    site.worker("-Q", ",".join(queues), concurrency=1, worker_prefetch_multiplier=prefetch)
    site.until(lambda: len(site.starts()) >= 40)
    assert min(Counter(site.order()[:40]).values()) >= 18


def wipe(site, request):
    if site.name == "sqlite":
        subprocess.run(
            "rm jobs.db jobs.db-wal jobs.db-shm", shell=True, cwd=site.folder, check=True
        )
    elif "redis" in site.name:
        import redis

        with redis.Redis.from_url(request.getfixturevalue("redis_server_url")) as client:
            client.delete(*client.keys(request.getfixturevalue("unique") + "*"))
    else:
        import psycopg

        url = request.getfixturevalue("postgres_server_url")
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA {request.getfixturevalue('unique')} CASCADE")


ROUTED = """
from kombu import Exchange, Queue
import tests.worker.test_maintenance
from tests.support.shop import app
app.conf.task_queues = [Queue("celery"), Queue("mail", Exchange("events", "topic"), "mail.*")]
"""


@pytest.mark.parametrize("kind", ["prefork", "jobs"])
def test_a_worker_carries_on_in_full_with_a_storage_that_was_replaced(each_storage, request, kind):
    site = each_storage
    (site.folder / "routed.py").write_text(ROUTED)
    worker = site.worker(app="routed", pool=kind)
    assert dispatch(Distinct.s("before", data=1)).get(timeout=30) == 1
    site.app.control.ping(limit=1, timeout=10)
    wipe(site, request)
    assert dispatch(Act.s("after", data=2)).get(timeout=30) == 2
    assert site.until(lambda: site.app.control.ping(limit=1, timeout=1))
    assert site.until(lambda: Fleet(site.jobs.storage).workers)
    site.until(lambda: site.jobs.storage.members("bindings:events"))
    plain.apply_async(["routed"], exchange=Exchange("events", "topic"), routing_key="mail.new")
    site.ended("routed")
    first = dispatch(Distinct.s("twin"), delay=3600)
    assert (site.other_app().tasks["maintained"].delay("twin").id, worker.alive) == (first.id, True)


def test_the_totals_drop_idle_queues_once_there_are_many(each_storage):
    storage, figures = each_storage.jobs.storage, stats.Stats()

    def count(*queues):
        for queue in queues:
            figures.ended(queue, "act", Outcome(Claim(1, ""), "complete", reason="completed"), None)
        figures.flush(storage)

    count(*(f"tenant {n}" for n in range(stats.KEPT_QUEUES)))
    for back in (0, 60):
        storage.delete_value(stats.minute_name(time.time() - back))
    stats.forget_idle_queues(storage)
    assert len(stats.totals(storage)) == stats.KEPT_QUEUES
    count("tenant 1", "other")
    stats.forget_idle_queues(storage)
    found = stats.totals(storage)
    assert {queue: found[queue]["completed"] for queue in found} == {"tenant 1": 2, "other": 1}
