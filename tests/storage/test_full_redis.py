"""Results, chains and chords on a Redis with a memory limit."""

import pytest
import redis
from celery import chord, group
from celery.exceptions import ChordError

from celery_jobs import QueueUnavailable, ResultDropped, dispatch, dispatch_many
from tests.support import servers
from tests.support.shop import Act, add, echo, plain, plain_late

MAXMEMORY = 4 * 2**20
LARGE = "x" * 20_000


@pytest.fixture
def client(site, start):
    server = start(servers.Redis, "--maxmemory", str(MAXMEMORY), "--appendonly", "no")
    site.configure(broker_url=f"jobs+{server.url}", jobs_lease=30, jobs_key=None)
    with redis.Redis.from_url(server.url) as client:
        yield client


def overfill(client):
    """With data that no worker will remove."""
    client.config_set("maxmemory", 0)
    client.set("ballast", b"x" * MAXMEMORY)
    client.config_set("maxmemory", MAXMEMORY)


def run_large(site, count):
    results = []
    for _ in range(count // 10):
        results += dispatch_many(Act.s("large", data=LARGE) for _ in range(10))
        assert site.jobs.process(10) == 10
    return results


@pytest.mark.parametrize(
    "policy", ["noeviction", pytest.param("volatile-lru", marks=pytest.mark.slow)]
)
def test_the_oldest_results_make_room_and_say_so(site, client, policy):
    client.config_set("maxmemory-policy", policy)
    results = run_large(site, 300)
    assert client.info()["used_memory"] < 0.85 * MAXMEMORY
    assert [one.get(timeout=1) for one in results[-30:]] == [LARGE] * 30
    assert (results[0].ready(), results[0].state) == (True, "SUCCESS")
    with pytest.raises(ResultDropped, match="raise maxmemory"):
        results[0].get(timeout=1)
    assert (len(site.starts()), list(site.jobs.failed())) == (300, [])


@pytest.mark.slow
def test_small_results_and_their_markers_are_bounded_too(site, client):
    for n in range(12_000):
        site.app.backend.store_result(f"{n:036}", n, "SUCCESS")
    assert client.info()["used_memory"] < 0.85 * MAXMEMORY
    assert site.app.AsyncResult(f"{11_000:036}").get(timeout=1) == 11_000


def test_a_full_redis_keeps_small_results_and_refuses_large_ones(site, client):
    small, large = dispatch(Act.s("small", data=1)), dispatch(Act.s("large", data=LARGE))
    overfill(client)
    assert (site.jobs.process(), small.get(timeout=1), list(site.jobs.failed())) == (2, 1, [])
    with pytest.raises(ResultDropped):
        large.get(timeout=1)


def test_chains_and_chords_drain_from_a_full_redis(site, client):
    chain = dispatch(add.s(1, 2) | add.s(3) | group(add.s(1), add.s(2)) | echo.s())
    of_tasks = dispatch(chord([plain.s("a", data=1), plain.s("b", data=2)], echo.s()))
    plain_chain = dispatch(echo.s(1) | echo.s() | add.s(1))
    too_large = dispatch(chord([Act.s("c", data=LARGE), add.s(1, 1)], echo.s()))
    overfill(client)
    site.jobs.process(100)
    assert (chain.get(timeout=1), of_tasks.get(timeout=1)) == ([7, 8], [1, 2])
    assert plain_chain.get(timeout=1) == 2
    with pytest.raises((ChordError, ResultDropped), match="no room"):
        too_large.get(timeout=1)
    assert (site.jobs.pending_count(), list(site.jobs.failed())) == (0, [])


def test_an_unfinished_chords_results_outlast_newer_ones(site, client):
    members = [Act.s("early", data=LARGE), Act.s("late", data=2).set(queue="later")]
    result = dispatch(chord(members, echo.s()))
    site.jobs.pause("later")
    site.jobs.process()
    run_large(site, 200)
    site.jobs.resume("later")
    site.jobs.process()
    assert result.get(timeout=1) == [LARGE, 2]


def test_a_refused_chord_leaves_nothing_behind(site, client):
    site.jobs.pending_count()
    overfill(client)
    with pytest.raises(QueueUnavailable, match="maxmemory"):
        dispatch(chord([add.s(1, 1), add.s(2, 2)], echo.s()))
    assert client.keys("*value:*") == []


def test_a_retry_clears_the_marker_of_a_dropped_failure(site, client):
    result = plain.delay("plain", "raise", data=LARGE)
    overfill(client)
    site.jobs.process()
    assert isinstance(site.app.AsyncResult(result.id).result, ResultDropped)
    site.jobs.retry_failed(result.id)
    assert site.app.AsyncResult(result.id).state == "PENDING"


def test_redis_evicts_no_result_that_a_chord_needs(site, client):
    client.config_set("maxmemory-policy", "volatile-lru")
    site.configure(result_chord_join_timeout=0.1)
    result = dispatch(chord([add.s(1, 1), add.s(2, 2)], echo.s()))
    site.jobs.process(1)
    overfill(client)
    client.delete("ballast")
    client.connection_pool.disconnect()  # Its input buffer is as large as the ballast.
    site.jobs.process()
    assert site.app.AsyncResult(result.id).result == [2, 4]


@pytest.mark.parametrize("pool", ["prefork", pytest.param("solo", marks=pytest.mark.slow)])
def test_a_worker_that_starts_beside_a_full_redis_broker_drains_it(site, client, pool):
    site.configure(broker_url=site.settings["broker_url"].removeprefix("jobs+"))
    site.other_app().send_task("act", ["imported"])
    dispatch_many(Act.s(str(n)) for n in range(20))
    plain_late.delay("plain", "wait:gate")
    overfill(client)

    worker = site.worker(pool=pool)
    site.started("plain")
    assert client.hlen("unacked"), "The running task would not outlast a kill"
    site.open("gate")
    site.ended("plain", *map(str, range(20)))
    site.until(lambda: not client.hlen("unacked"))
    assert "consumer: C" not in worker.logs()

    client.delete("ballast")
    site.ended("imported")
