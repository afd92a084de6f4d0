"""Migrating a Redis, and carrying on after it has been flushed or restored."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from celery_jobs import ConfigurationError
from celery_jobs.storage import open_storage
from celery_jobs.storage.records import Outcome, Retention
from celery_jobs.storage.redis import schema
from celery_jobs.testing.helpers import claim, ids, job
from tests.support import servers
from tests.support.migrations import finish_migration

P = "{celery-jobs}:"


@pytest.fixture
def server(start):
    return start(servers.Redis, "--appendonly", "no")


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url) as client:
        yield client


def blocked(id, wait_queue):
    return job(id)._replace(state="blocked", line=wait_queue)


def store_schema_1(server, client, count):
    """Members of a batch, each in its own wait queue, without what schema 2 adds."""
    locks = json.dumps({"batch": ["batch:b1"]})
    jobs = [blocked(f"{n}", f"w{n}")._replace(ties=locks) for n in range(count)]
    storage = open_storage(server.url)
    storage.push(jobs)
    storage.finish(
        [Outcome(one.claim, "block", wait_queue=one.wait_queue) for one in claim(storage, count)]
    )
    client.delete(f"{P}schema_applied", f"{P}wait_queues")


def assert_migrated(client, count):
    assert client.mget(f"{P}schema_version", f"{P}schema_applied") == [b"1", b"2"]
    assert [json.loads(text).get("batch") for text in client.hvals(f"{P}jobs")] == ["b1"] * count
    assert client.zcard(f"{P}wait_queues") == count


def test_processes_race_to_migrate_a_full_redis(server, client, monkeypatch):
    monkeypatch.setattr(schema, "STEP_JOBS", 7)
    store_schema_1(server, client, 200)
    client.config_set("maxmemory", 1)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(finish_migration, [open_storage(server.url) for _ in range(4)]))
    assert_migrated(client, 200)


def test_a_backfill_holds_up_no_call_and_goes_on_where_it_stopped(server, client, monkeypatch):
    def backfilled():
        return sum(b'"batch":"b1"' in text for text in client.hvals(f"{P}jobs"))

    monkeypatch.setattr(schema, "STEP_JOBS", 10)
    store_schema_1(server, client, 95)
    first, second = open_storage(server.url), open_storage(server.url)
    assert (first.count(), backfilled()) == (95, 0)
    first.maintain()
    assert backfilled() == 50
    second.maintain()
    assert_migrated(client, 95)


def test_a_later_schema_is_refused_only_if_it_says_so(server, client):
    storage = open_storage(server.url)
    storage.push([job("a")])
    client.mset({f"{P}schema_applied": 9, f"{P}schema_version": 2})
    assert (storage.count(), open_storage(server.url).count()) == (1, 1)
    assert client.get(f"{P}schema_applied") == b"9"
    client.set(f"{P}schema_version", 3)
    for one in (storage, open_storage(server.url)):
        with pytest.raises(ConfigurationError, match="upgrade celery-jobs"):
            one.push([job("b")])
    assert client.hlen(f"{P}jobs") == 1


def test_wait_queues_that_schema_1_processes_make_and_empty_are_noticed(server, client):
    storage = open_storage(server.url)
    storage.push([job("a")])
    storage.finish([Outcome(claim(storage)[0].claim, "block", wait_queue="w:1")])
    client.delete(f"{P}wait_queues")
    client.zadd(f"{P}wait_queues", {"emptied:q": 0})
    assert ids(storage.blocked_heads(None, 10)[1]) == ["a"]
    assert client.zrange(f"{P}wait_queues", 0, -1) == [b"w:1:q"]
    storage.claim_wait_queue("w:1", "q", 1, 30)
    assert not client.exists(f"{P}wait_queues")


def test_job_state_goes_with_its_job_whoever_deletes_it(server, client):
    storage = open_storage(server.url)
    storage.push([job("completed"), job("deleted by schema 1"), job("running")])
    completed, deleted, running = jobs = claim(storage)
    client.config_set("maxmemory", 1)
    assert all(storage.set_job_state(one.claim, "step", b"1") for one in jobs)
    storage.finish([Outcome(completed.claim, "complete")])
    assert len(client.keys(f"{P}state:*")) == 2
    client.hdel(f"{P}jobs", deleted.key)
    storage.prune_failures(Retention(10, 10**6))
    assert client.keys(f"{P}state:*") == [f"{P}state:{running.key}".encode()]


@pytest.mark.parametrize("loss", ["flush", "restart", "restore"])
def test_a_process_carries_on_after_redis_has_lost_data(server, client, loss):
    storage = open_storage(server.url)
    storage.push([job("saved")])
    storage.publish("topic", b"saved")
    client.save()
    storage.push([job(str(n)) for n in range(2000)])
    storage.publish("topic", b"lost")
    cursor, _ = storage.read_published("topic", None)
    highest = storage.get("1999").key
    if loss == "flush":
        time.sleep(0.002)  # Messages are numbered within their millisecond.
        client.flushall()
        client.script_flush()
    else:
        server.stop()
        if loss == "restart":
            shutil.move(server.folder / "dump.rdb", server.folder / "removed")
        server.start()
    storage.push([job("new")])
    storage.publish("topic", b"new")
    assert storage.get("new").key > highest
    assert ids(claim(storage)) == ["saved"] * (loss == "restore") + ["new"]
    assert storage.read_published("topic", cursor)[1] == [b"new"]
    assert client.mget(f"{P}schema_version", f"{P}schema_applied") == [b"1", b"2"]


def test_a_new_process_reuses_no_key_after_a_flush(server, client):
    keys = []
    for _ in range(2):
        storage = open_storage(server.url)
        storage.push([job("a")])
        keys.append(storage.get("a").key)
        client.flushall()
    assert 10**12 < keys[0] < keys[1] < 10**13


def test_a_cursor_from_a_clock_that_was_ahead_hides_no_later_message(server):
    storage = open_storage(server.url)
    cursor, _ = storage.read_published("topic", f"{int(time.time() + 3600) * 1000}-0")
    storage.publish("topic", b"new")
    assert storage.read_published("topic", cursor)[1] == [b"new"]
