"""What a worker costs its server, counted in round trips, connections and lines in its log."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import celery_jobs
from celery_jobs import QueueUnavailable, dispatch, dispatch_many
from celery_jobs.admin import overview
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import open_storage
from celery_jobs.testing.helpers import job, notifications
from tests.support import servers
from tests.support.flows import APP, Alone, Distinct, Spacious, Triple
from tests.support.proxy import Proxy
from tests.support.shop import Act

pytestmark = pytest.mark.slow


@pytest.fixture(params=[servers.Redis, servers.Postgres])
def proxy(request, site, start):
    """The site's workers and senders reach a server through it."""
    server = start(request.param)
    proxy = start(Proxy, server.url)
    site.configure(broker_url=f"jobs+{proxy.url}", jobs_lease=30).pool = "jobs"
    return proxy


def round_trips(proxy, action):
    before = proxy.round_trips
    action()
    return proxy.round_trips - before


def in_a_batch(signatures):
    with celery_jobs.batch() as batch:
        for signature in signatures:
            batch.add(signature)


@pytest.mark.alone
def test_jobs_share_their_round_trips_under_every_rule(site, proxy):
    proxy.delay = 0.01
    site.worker(app=APP, concurrency=1).ready()
    kinds = [(one, dispatch_many) for one in (Act, Distinct, Spacious, Triple)]
    trips = []
    for n, (task, send) in enumerate([*kinds, (Act, in_a_batch)]):
        site.jobs.pause(site.queue)
        send(task.s(f"{n}.{number}") for number in range(1000))
        before = proxy.round_trips
        site.jobs.resume(site.queue)
        site.until(lambda n=n: site.ledger.read_bytes().count(b'"end"') == 1000 * (n + 1))
        trips.append(proxy.round_trips - before)
    assert max(trips) < 800, "Each job would take one or more"


@pytest.mark.alone
def test_slow_jobs_far_from_the_server_take_few_round_trips_each(site, proxy):
    dispatch_many(Act.s(str(n), "sleep:0.3") for n in range(200))
    proxy.delay = 0.05
    site.worker(concurrency=8)
    site.until(lambda: len(site.lines("end")) > 30)
    before, trips = len(site.lines("end")), proxy.round_trips
    site.until(lambda: len(site.lines("end")) > before + 60)
    # Besides a job's claim, this counts the whole worker's heartbeat, supervision and upkeep.
    assert proxy.round_trips - trips < 3.5 * (len(site.lines("end")) - before)


def test_status_takes_as_many_round_trips_for_a_thousand_queues_as_for_one(site, proxy):
    def status():
        return overview.queues(runtime_of(site.app))

    site.jobs.storage.push([job("one")])
    for _ in range(2):  # The first call loads scripts, and prepares statements.
        few = round_trips(proxy, status)
    site.jobs.storage.push([job("one", f"queue {n}") for n in range(1000)])
    assert round_trips(proxy, status) == few
    assert sum(row["ready"] for row in status()) == 1001


def test_a_worker_on_many_queues_takes_no_round_trip_for_each(site, proxy):
    queues = [f"queue-{n}" for n in range(200)]
    site.worker("-Q", ",".join(queues), concurrency=1)
    dispatch(Act.s("job"), queue=queues[-1])
    site.ended("job")
    time.sleep(2.5)
    assert site.app.control.ping(timeout=5, limit=1)
    assert proxy.round_trips < 200


def test_silent_connections_cost_one_failed_dispatch(site, proxy):
    site.configure(jobs_dispatch_timeout=1).jobs.storage.check()
    proxy.delay = 0.05
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(site.jobs.dispatch, [Act.s("warm")] * 24))
        proxy.silence()
        with pytest.raises(QueueUnavailable):
            dispatch(Act.s("lost"))
        assert len(list(threads.map(site.jobs.dispatch, [Act.s("after")] * 24))) == 24


# PostgreSQL


@pytest.fixture
def server(site, start):
    server = start(servers.Postgres, "-c", "max_prepared_transactions=5")
    site.configure(broker_url=f"jobs+{server.url}", jobs_lease=30).pool = "jobs"
    return server


@pytest.mark.alone
def test_a_worker_needs_a_connection_for_each_child_and_two_more(site, server):
    with psycopg.connect(server.url, autocommit=True) as admin:
        admin.execute("CREATE ROLE shop LOGIN CONNECTION LIMIT 10")
        admin.execute("GRANT CREATE ON DATABASE postgres TO shop")
    url = f"jobs+{server.url.replace('jobs@', 'shop@')}"
    worker = site.worker(concurrency=8, broker_url=url).ready()
    dispatch_many(Act.s(str(n), "sleep:0.1") for n in range(300))
    site.ended(*map(str, range(300)))
    assert len({line["pid"] for line in site.starts()}) == 8
    assert "unavailable" not in worker.logs()


def test_children_that_get_no_connection_leave_the_work_to_the_others(site, server):
    with psycopg.connect(server.url, autocommit=True) as admin:
        admin.execute("CREATE ROLE shop LOGIN CONNECTION LIMIT 4")
        admin.execute("GRANT CREATE ON DATABASE postgres TO shop")
    began = time.monotonic()
    url = f"jobs+{server.url.replace('jobs@', 'shop@')}"
    worker = site.worker(concurrency=6, broker_url=url).ready()
    dispatch_many(Act.s(str(n), "sleep:0.05") for n in range(100))
    site.ended(*map(str, range(100)))
    assert "one for each child and two more" in worker.logs()
    refusals = server.process.logs().count("too many connections")
    assert refusals <= 7 * (1 + (time.monotonic() - began) / 3)


def test_behind_pgbouncer_an_idle_worker_keeps_its_connections(site, server, start):
    pooler = start(servers.PgBouncer, server.host, server.port)
    proxy = start(Proxy, f"postgresql://jobs@127.0.0.1:{pooler.port}/postgres")
    site.worker(broker_url=f"jobs+{proxy.url}").ready()
    dispatch(Act.s("first"))
    site.ended("first")
    time.sleep(1)
    before = proxy.connections
    time.sleep(2)
    assert proxy.connections == before
    dispatch(Act.s("second"))
    site.ended("second")


def test_listen_is_tried_again_a_minute_after_it_failed(server, monkeypatch):
    storage = open_storage(server.url)
    with monkeypatch.context() as patch:
        patch.setitem(storage._sql, "listen", "LISTEN")
        assert storage.watch() is None
    assert storage.watch() is None
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    storage.watch().close()


def test_contention_writes_nothing_to_the_log(site, server):
    site.worker(app=APP, concurrency=16).ready()
    labels = [f"{task.name} {n}" for task in (Alone, Triple, Spacious) for n in range(100)]
    tasks = {task.name: task for task in (Alone, Triple, Spacious)}
    with ThreadPoolExecutor(8) as threads:
        same = [Distinct.s("same") for _ in range(200)]
        list(threads.map(site.jobs.dispatch, [tasks[n.split()[0]].s(n) for n in labels] + same))
    in_a_batch(Act.s("member") for _ in range(300))
    site.ended(*labels)
    site.until(lambda: not site.jobs.pending_count())
    assert not re.findall(r".*(?:ERROR|WARNING):.*", server.process.logs())


@pytest.mark.parametrize("task", [Act, Distinct, Triple])
def test_an_applications_transaction_does_not_notify_but_its_commit_wakes_workers(
    site, server, task
):
    """PostgreSQL refuses to prepare a transaction that has notified."""
    watcher = open_storage(server.url).watch()
    with psycopg.connect(server.url) as connection:
        connection.tpc_begin("order")
        dispatch(task.s("job"), connection=connection)
        connection.tpc_prepare()
        time.sleep(0.1)
        assert site.queue not in watcher.drain()
        connection.tpc_commit()
    assert site.queue in notifications(watcher, site.queue)
    watcher.close()
