"""Refusals, locks and slow links on SQLite and PostgreSQL: none of them is an outage."""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from celery_jobs.errors import Contention, QueueUnavailable, StorageRefused
from celery_jobs.storage import Change, ClaimRequest, Outcome, Value
from celery_jobs.testing.helpers import claim, eventually, ids, job, stored
from tests.support.proxy import Proxy


@pytest.mark.parametrize("fields", [{"name": "\ud800"}, {"priority": 2**70}, {"name": None}])
def test_a_malformed_write_is_refused_whole(database, opened, fields):
    storage, bad = opened(database.url), job("bad")._replace(**fields)
    storage.push([job("a")])
    [record] = claim(storage)
    with pytest.raises(StorageRefused):
        storage.push([job("good"), bad])
    with pytest.raises(StorageRefused):
        storage.finish(
            [Outcome(record.claim, "complete", follow_ups=[bad], values=[Value("v", b"")])]
        )
    assert (storage.count(), storage.get_values(["v"])) == (0, [None])
    assert storage.renew([record.claim], 60) == []


@pytest.mark.parametrize("id", ["a\0b", os.urandom(5000).hex()], ids=["NUL", "too long to index"])
def test_what_postgresql_cannot_hold_is_refused(pg, opened, id):
    with pytest.raises(StorageRefused):
        opened(pg.url).push([job(id)])


def test_a_locked_sqlite_file_is_contention_and_idle_maintenance_needs_no_lock(sqlite, opened):
    storage = opened(sqlite.url, 0.1)
    storage.check()
    with closing(sqlite3.connect(sqlite.path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        storage.reap_before(time.time())
        with pytest.raises(Contention):
            storage.push([job("a")])


def test_a_value_that_another_transaction_holds_is_contention(pg, opened):
    storage, change = opened(pg.url, 0.5), Change({"n": None}, values={"n": (b"1", None)})
    with pg.connect() as application:
        assert storage.within(application).commit(change)
        with pytest.raises(Contention):
            storage.commit(change)


def test_expired_results_go_as_fast_as_results_are_written(database, opened):
    storage = opened(database.url)
    for name, ttl in (("old", 0.2), ("new", 60)):
        time.sleep(0.25 * (name == "new"))
        storage.push([job(f"{name} {n}") for n in range(100)])
        storage.finish(
            [Outcome(j.claim, "complete", values=[Value(j.id, b"", ttl)]) for j in claim(storage)]
        )
    table = "celery_jobs_values" if "sqlite" in database.url else f"{database.schema}.vals"
    assert database.run(f"SELECT count(*) FROM {table}") == [(100,)]


def test_a_running_row_that_an_application_has_locked_holds_up_nothing_else(pg, opened):
    storage = opened(pg.url)
    storage.push([job(id) for id in ("locked", "other", "abandoned", "waiting")])
    locked, other, _ = claim(storage, 3, lease=0.01)
    outcome = Outcome(locked.claim, "complete", values=[Value("result", b"1")])
    with pg.connect() as application:
        assert storage.within(application).commit(Change({"n": None}, cancel=[locked.key]))
        assert storage.renew([locked.claim, other.claim], 60) == []
        time.sleep(0.02)
        storage.reap_before(time.time())
        done = [Outcome(other.claim, "complete")]
        claimed = storage.finish_and_claim(done, ClaimRequest(["q"], 9, 60, reap=True))
        assert ids(claimed) == ["abandoned", "waiting"]
        began = time.monotonic()
        with pytest.raises(Contention):
            storage.finish([outcome])
        with pytest.raises(Contention):
            storage.commit(Change(claims=[locked.claim], outcomes=[outcome]))
        assert time.monotonic() - began < 3
        application.rollback()
    assert claim(storage, reap=True) == []
    storage.finish([outcome])
    assert (storage.get("locked"), storage.get_values(["result"])) == (None, [b"1"])


def test_a_start_is_on_record_although_the_row_was_locked(pg, opened):
    storage = opened(pg.url)
    storage.push([job("reaped"), job("released")])
    reaped, released = claim(storage, lease=0.01)
    with pg.connect() as application:
        storage.within(application).cancel([reaped.key, released.key])
        assert storage.renew([reaped.claim, released.claim], 0.05, started=True) == []
        application.rollback()
    storage.finish([Outcome(released.claim, "release")])
    eventually(lambda: storage.reap() or storage.count() == 2)
    assert [stored(storage, id).started for id in ("reaped", "released")] == [True, True]
    assert pg.run(f"SELECT * FROM {pg.schema}.leases") == []


class SlowProxy(Proxy):
    """Carries 2 MB a second on each connection, in each direction."""

    def _copy(self, source, target, client):
        class Throttled:
            shutdown = target.shutdown

            def sendall(self, data):
                time.sleep(len(data) / 2_000_000)
                target.sendall(data)

        super()._copy(source, Throttled(), client)


@pytest.mark.slow
def test_large_payloads_cross_a_slow_link_while_leases_are_renewed(pg, opened):
    body = os.urandom(24_000_000)
    with closing(SlowProxy(pg.url)) as proxy, ThreadPoolExecutor(1) as threads:
        storage = opened(proxy.url)
        opened(pg.url).push([job("first"), job("other"), job("large", message=body)])
        first, other = claim(storage, 2)
        outcome = Outcome(first.claim, "complete", values=[Value("result", body)])
        call = threads.submit(storage.finish_and_claim, [outcome], ClaimRequest(["q"], 1, 60))
        while not call.done():
            began = time.monotonic()
            assert other.claim not in storage.renew([first.claim, other.claim], 60)
            assert time.monotonic() - began < 2
            time.sleep(0.2)
        assert [record.message == body for record in call.result()] == [True]
    assert opened(pg.url).get_values(["result"]) == [body]


@pytest.mark.parametrize("size", [1, 24_000_000])
def test_a_stalled_server_is_noticed_whatever_the_payload(pg, opened, size):
    opened(pg.url).check()
    with closing(Proxy(pg.url)) as proxy:
        storage = opened(proxy.url, 0.5)
        storage.check()
        proxy.freeze()
        began = time.monotonic()
        with pytest.raises(QueueUnavailable) as caught:
            storage.push([job("a", message=bytes(size))])
        assert (type(caught.value), time.monotonic() - began < 3) == (QueueUnavailable, True)
