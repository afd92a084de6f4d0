"""SQLite under several processes: locks, forks, syncing, and its schema."""

import os
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing

import psutil
import pytest

from celery_jobs import ConfigurationError, QueueUnavailable, dispatch
from celery_jobs.storage import ClaimRequest, Outcome, open_storage
from celery_jobs.testing.helpers import claim, ids, job
from tests.support.shop import Act, add

PRODUCE = """
import sys
from tests.support.shop import Act
for n in range(25):
    Act.delay(f"{sys.argv[1]}-{n}")
"""


def connect(site):
    return closing(sqlite3.connect(site.folder / "jobs.db", isolation_level=None, timeout=30))


@pytest.mark.slow
def test_a_crowd_starts_on_a_new_file_that_someone_has_locked(site):
    site.configure(jobs_lease=30, jobs_dispatch_timeout=20)
    with connect(site) as holder:
        holder.execute("BEGIN IMMEDIATE")
        workers = [site.worker(pool="solo") for _ in range(4)]
        producers = [site.spawn("-c", PRODUCE, str(n)) for n in range(8)]
        site.until(lambda: all(worker.logs() for worker in workers), 60)
        time.sleep(2)
    assert [producer.popen.wait(60) for producer in producers] == [0] * 8, site.logs()
    site.until(lambda: len(site.lines("end")) >= 200)
    assert set(Counter(site.order()).values()) == {1}
    assert all(worker.alive and "locked" not in worker.logs() for worker in workers)


def test_a_held_lock_ends_in_an_error_that_carries_the_id(site):
    site.configure(jobs_dispatch_timeout=0.2).jobs.pending_count()
    with connect(site) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(QueueUnavailable, match="Another writer") as caught:
            dispatch(Act.s("job"), task_id="mine")
    assert (caught.value.id, site.jobs.pending_count()) == ("mine", 0)


def test_a_worker_waits_out_a_lock_that_is_held_for_several_leases(site):
    site.configure(jobs_dispatch_timeout=0.2, jobs_lease=2)
    result = dispatch(Act.s("job", "wait:go", data=1) | add.s(1))
    for worker in [site.worker(), site.worker(pool="solo")]:
        worker.ready()
    site.started("job")
    with connect(site) as holder:
        holder.execute("BEGIN IMMEDIATE")
        site.open("go")
        time.sleep(5)
    assert result.get(timeout=30) == 2
    site.gone(result, result.parent)
    assert len(site.starts()) == 1


FORK = """
import ctypes, os, sys
from tests.support.shop import Act
Act.delay("before")
# From C, as uWSGI does, none of Python's fork hooks run.
child = ctypes.PyDLL(None).fork() if sys.argv[1] == "C" else os.fork()
for n in range(100 if child else 300):
    Act.delay(f"{bool(child)} {n}")
"""


@pytest.mark.parametrize("language", ["Python", "C"])
@pytest.mark.slow
def test_both_sides_of_a_fork_can_write(site, language):
    site.configure(jobs_lease=30)
    assert site.spawn("-c", FORK, language).popen.wait(60) == 0, site.logs()
    site.until(lambda: site.jobs.pending_count() == 401)
    site.worker("--max-tasks-per-child", "40")
    site.until(lambda: len(set(site.order("end"))) == 401, 60)
    with connect(site) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_no_connection_crosses_a_fork(site):
    site.jobs.pending_count()
    database = site.jobs.storage._database
    if (child := os.fork()) == 0:
        os._exit(database._connection is not None)
    assert os.waitpid(child, 0)[1] == 0


def test_a_dispatch_is_synced_even_after_an_unsynced_write(site):
    dispatch(Act.s("first"))
    site.jobs.storage.claim(ClaimRequest([site.queue], 1, 30))
    statements = []
    site.jobs.storage._database.read(lambda db: db.set_trace_callback(statements.append))
    dispatch(Act.s("second"))
    first, *_, last = statements
    assert (first, last) == ("PRAGMA synchronous = FULL", "COMMIT")
    with connect(site) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_newer_schema_is_refused(site):
    site.jobs.pending_count()
    with connect(site) as db:
        db.execute("UPDATE celery_jobs_schema SET version = 99")
    with pytest.raises(ConfigurationError, match=r"schema version 99.*upgrade celery-jobs"):
        site.configure().jobs.pending_count()


def test_a_file_that_is_no_database_is_left_alone(site):
    (site.folder / "jobs.db").write_text("my notes " * 100)
    with pytest.raises(ConfigurationError, match="not a SQLite database"):
        dispatch(Act.s("job"))
    assert (site.folder / "jobs.db").read_text() == "my notes " * 100


def test_everyday_operations_do_not_grow_with_the_backlog(site):
    """Counted in SQLite's own instructions, which a wrong index would multiply."""
    storage = site.jobs.storage

    def cost():
        steps = []
        storage._database.read(lambda db: db.set_progress_handler(lambda: steps.append(1), 100))
        claim(storage, 5, reap=True), claim(storage, 5, "idle", reap=True), storage.next_due(["q"])
        next(storage.failed()), next(storage.pending()), list(storage.failed(id="7"))
        storage.get("7"), storage.cancel([7]), storage.flush(id="none"), storage.count("idle")
        storage.flush(keep=10), storage.set_value("a", b"", 60), storage.publish("topic", b"")
        storage.blocked_heads(None, 10), storage.find(["7"]), storage.reap_before(time.time())
        return len(steps)

    costs = []
    storage.check()
    for size in (1000, 20_000):
        for fields in ({}, {"delay": 3600}, {"state": "failed"}, {"state": "blocked", "line": "a"}):
            storage.push([job(f"{size}-{n}", **fields) for n in range(size)])
        costs.append(cost())
    assert costs[1] < costs[0] * 2


def test_claiming_and_ending_a_large_encrypted_job_does_not_write_it_again(tmp_path):
    storage = open_storage(f"sqlite:///{tmp_path}/jobs.db")
    storage.is_encrypted = True
    storage.push([job("large")._replace(message=os.urandom(10**6))])
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as other:
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        [claimed] = claim(storage)
        storage.finish([Outcome(claimed.claim, "complete")])
        assert (tmp_path / "jobs.db-wal").stat().st_size < 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts reads from its cache")
def test_counting_and_finding_read_no_large_message(sqlite, opened):
    storage = opened(sqlite.url)
    storage.push([job(id, state="blocked", line="a", message=bytes(3 * 10**6)) for id in "ab"])
    storage.finish([Outcome(claim(storage)[0].claim, "block", wait_queue="a")])
    storage.close()
    before = psutil.Process().io_counters().read_chars
    _, heads = storage.blocked_heads(None, 9)
    assert (storage.count(), len(storage.queue_counts())) == (2, 1)
    assert (ids(heads), ids(storage.find(["b"])), claim(storage)) == (["a"], ["b"], [])
    assert psutil.Process().io_counters().read_chars - before < 500_000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts writes to its cache")
def test_deleting_a_large_job_makes_no_copy_of_it(sqlite, opened):
    """A trigger that can fail would make SQLite keep each freed page in an undo log."""
    storage = opened(sqlite.url)
    storage.push([job("large", message=b"x" * 2 * 10**6)])
    [record] = claim(storage)
    process = psutil.Process()
    sqlite.run("PRAGMA wal_checkpoint(TRUNCATE)")
    before = process.io_counters().write_chars
    storage.finish([Outcome(record.claim, "complete")])
    assert process.io_counters().write_chars - before < 3 * 10**6
