"""Plain tasks' failures are bounded by count, bytes and age. Failed Jobs are not."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import redis
import time_machine

from celery_jobs import ConfigurationError, dispatch, dispatch_many, parsing
from celery_jobs.storage import Retention, open_storage
from celery_jobs.testing.helpers import fail, ids, job
from tests.support import servers
from tests.support.shop import Act, Once, plain

ROOMY = Retention(10**6, 10**9)


def failure(id, size=1000, **fields):
    return job(str(id), state="failed", prunable=True, message=b"x" * size, **fields)


def room_for(jobs, size=1000):
    return Retention(10**6, jobs * (size + Retention.RECORD_BYTES))


def stored_bytes(storage):
    return sum(len(one.message) + len(one.errors) for one in storage.failed(name="plain"))


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def storage(request, tmp_path):
    is_file = request.param == "sqlite"
    url = (
        f"sqlite:///{tmp_path}/j.db" if is_file else request.getfixturevalue(f"{request.param}_url")
    )
    storage = open_storage(url)
    yield storage
    storage.close()


def test_bytes_count_the_message_and_the_errors(storage):
    fail(storage, job("job", message=b"x" * 50_000))
    storage.push([failure(n, 500, errors="e" * 500) for n in range(100)])
    assert storage.prune_failures(room_for(3)) == 97
    fail(storage, job("run", message=b"x" * 994), prunable=True)
    storage.push([failure("a"), failure("b", 0, errors="e" * 1000)])
    assert storage.prune_failures(room_for(3)) == 3
    assert ids(storage.failed()) == ["b", "a", "run", "job"]


def test_old_failures_go(storage):
    fail(storage, job("job"))
    storage.push([failure("old")])
    time.sleep(0.5)
    storage.push([failure("new")])
    storage.prune_failures(Retention(10, 10**6, seconds=0.4))
    assert ids(storage.failed()) == ["new", "job"]


def test_what_an_operator_removes_makes_room(storage):
    storage.push([failure(n) for n in range(20)])
    assert storage.prune_failures(room_for(20)) == 0
    for remove in (storage.retry, storage.delete, lambda jobs: storage.flush(id=jobs[0].id)):
        remove([next(storage.failed())])
        storage.push([failure("new")])
        assert storage.prune_failures(room_for(20)) == 0
    storage.push([failure("one too many")])
    assert storage.prune_failures(room_for(20)) == 1


def test_racing_workers_keep_an_exact_count(storage):
    def work(worker):
        for n in range(25):
            fail(storage, job(str(n), f"q{worker}", message=b"x" * 994), prunable=True)
            storage.push([failure(n)])
            storage.prune_failures(room_for(30))

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(work, range(4)))
    assert len(list(storage.failed())) == 30


def test_pruning_does_not_grow_with_the_failures_on_sqlite(tmp_path):
    storage, costs = open_storage(f"sqlite:///{tmp_path}/jobs.db"), []
    for kept in (100, 10_000):
        storage.push([failure(n, 10) for n in range(kept)])
        storage.prune_failures(Retention(kept, 10**9))
        steps = []
        storage._database.read(lambda db, s=steps: db.set_progress_handler(lambda: s.append(1), 10))
        fail(storage, job("new"), prunable=True)
        assert storage.prune_failures(Retention(kept, 10**9)) == 1
        costs.append(len(steps))
    assert costs[1] < costs[0] * 1.5


def test_pruning_does_not_grow_with_the_failures_on_redis(start):
    server, costs = start(servers.Redis), []
    storage, client = open_storage(server.url), redis.Redis.from_url(server.url)
    for kept in (10, 2000):
        storage.push([failure(n, 10) for n in range(kept)])
        storage.prune_failures(Retention(kept, 10**9))
        before = client.info()["total_commands_processed"]
        storage.push([failure("new")])
        assert storage.prune_failures(Retention(kept, 10**9)) == 1
        costs.append(client.info()["total_commands_processed"] - before)
    assert costs[1] < costs[0] * 1.5


def test_totals_that_another_writer_has_outdated_are_counted_again(postgres_url, unique):
    storage = open_storage(postgres_url)
    storage.push([failure(n) for n in range(20)])
    storage.prune_failures(ROOMY)
    with psycopg.connect(postgres_url.partition("?")[0], autocommit=True) as other:
        other.execute(f"DELETE FROM {unique}.jobs")
    storage.push([failure("new")])
    assert (storage.prune_failures(room_for(20)), ids(storage.failed())) == (0, ["new"])
    storage.close()


def test_a_worker_keeps_the_latest_that_fit(anywhere):
    anywhere.configure(jobs_retention_bytes="100 kB")
    failed_job = dispatch(Once.s("job", "raise", data="x" * 200_000))
    for n in range(12):
        plain.delay(str(n), "raise", data="x" * 10_000)
    plain.delay("larger than the limit", "raise", data="x" * 200_000)
    worker = anywhere.worker(concurrency=1)
    anywhere.failure(failed_job)
    anywhere.until(lambda: "is not kept" in worker.logs())
    anywhere.until(lambda: 30_000 < stored_bytes(anywhere.jobs.storage) <= 100_000)
    kept = [one.args[0] for one in anywhere.jobs.failed(name="plain")]
    assert kept == [str(11 - n) for n in range(len(kept))]


@pytest.mark.parametrize("eager", [False, True])
def test_the_limit_holds_without_a_worker(site, eager):
    site.configure(jobs_retention_bytes=50_000, task_always_eager=eager)
    for n in range(10):
        plain.delay(str(n), "raise", data="x" * 5000)
    site.jobs.process()
    assert 20_000 < stored_bytes(site.jobs.storage) <= 50_000


def test_a_failure_goes_after_30_days_although_no_other_comes(site):
    for days in (31, 29):
        with time_machine.travel(time.time() - days * 86400):
            site.jobs.storage.push([failure(days), job(f"job {days}", state="failed")])
    assert site.jobs.process() == 0
    assert sorted(ids(site.jobs.storage.failed())) == ["29", "job 29", "job 31"]


def test_a_storage_that_knows_only_flush_is_pruned_by_count(site):
    folder = str(site.folder / "jobs")
    site.configure(broker_url="jobs://", shop_folder_storage=folder, result_backend=None)
    site.configure(jobs_task_failures=2)
    dispatch_many(plain.s(str(n), "raise") for n in range(4))
    assert site.jobs.process() == 4
    assert [one.args[0] for one in site.jobs.failed()] == ["3", "2"]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("failures", [160, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scheme", ["", pytest.param("jobs+", marks=pytest.mark.slow)])
def test_failures_never_fill_a_small_redis(site, start, scheme, failures):
    server = start(servers.Redis, "--maxmemory", "8mb", "--appendonly", "no")
    site.configure(broker_url=scheme + server.url, result_backend=None, jobs_lease=30)
    site.worker("-l", "CRITICAL")
    client = redis.Redis.from_url(server.url)
    for n in range(1, failures + 1):
        plain.delay(str(n), "raise", data=os.urandom(25_000).hex())
        if n % 20 == 0:
            site.until(lambda: not (client.llen("celery") or site.jobs.storage.count()))
    site.until(lambda: 200_000 < stored_bytes(site.jobs.storage) <= 0.05 * 8 * 2**20)
    assert client.info()["used_memory"] < 6 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "jobs+"])
def test_huge_failures_leave_a_small_redis_and_the_other_failures_alone(site, start, scheme):
    server = start(servers.Redis, "--maxmemory", "8mb", "--appendonly", "no")
    site.configure(broker_url=scheme + server.url, result_backend=None)
    worker = site.worker()
    site.failure(plain.delay("small", "raise"))
    for n in range(1, 13):
        plain.delay("huge", "raise", data=os.urandom(300_000).hex())
        site.until(lambda n=n: worker.logs().count("is not kept") == n)
    assert [one.args[0] for one in site.jobs.failed()] == ["small"]


def test_a_failure_from_another_broker_does_not_stop_a_full_redis_from_draining(site, start):
    server = start(servers.Redis)
    site.configure(broker_url=start(servers.Redis).url, jobs_database_url=server.url)
    dispatch_many(Act.s(str(n), data="x" * 100_000) for n in range(30))
    plain.delay("plain", "raise")
    client = redis.Redis.from_url(server.url)
    client.config_set("maxmemory", client.info()["used_memory"] - 1_500_000)
    assert site.jobs.process(100) == 31
    assert [one.name for one in site.jobs.failed()] == ["plain"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (" 1000 ", 1000),
        (64e6, 64_000_000),
        ("64MB", 64_000_000),
        ("64 MiB", 64 * 2**20),
        ("1.5gib", 3 * 2**29),
        ("500k", 500_000),
        ("1,000,000 bytes", 10**6),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parsing.size("jobs_retention_bytes", text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1 kB", "1,5 GB", "5%", "inf GB", 0.5, True, [1]])
def test_other_sizes_are_refused_with_an_example(text):
    with pytest.raises(ConfigurationError, match=r"jobs_retention_bytes is .*'64 MiB'"):
        parsing.size("jobs_retention_bytes", text)
