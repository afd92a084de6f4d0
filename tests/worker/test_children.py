"""What a pool does to a child as it starts, runs out of time, is terminated and exits."""

import signal
import sqlite3
import time
from contextlib import closing, suppress

import psutil
import pytest

from celery_jobs import dispatch
from tests.support.shop import Once
from tests.support.twins import APP, Tidy, sync_and_async

pytestmark = pytest.mark.slow


def errors(job):
    return [error.type for error in job.errors]


def test_the_first_child_may_start_slowly_and_a_later_one_may_not(both_pools):
    dispatch(Tidy.s("job"))
    slow_start = {"shop_init_seconds": 2, "worker_proc_alive_timeout": 1}
    both_pools.worker("--max-tasks-per-child", "1", app=APP, concurrency=1, **slow_start)
    both_pools.until(lambda: len(both_pools.lines("child", "up")) > 2)
    assert both_pools.starts()[0]["pid"] == both_pools.lines("child", "up")[0]["pid"]


@sync_and_async
def test_a_recycled_child_says_that_it_exits(both_pools, job):
    for label in "ab":
        dispatch(job.s(label, "leave-a-thread"))
    worker = both_pools.worker("--max-tasks-per-child", "1", app=APP, concurrency=1)
    both_pools.ended("a", "b")
    assert worker.stop() == 0
    pids = {start["pid"] for start in both_pools.starts()}
    assert len(pids) == 2
    assert pids <= {line["pid"] for line in both_pools.lines("child", "down")}


def test_a_recycled_child_does_not_linger(both_pools):
    dispatch(Tidy.s("job"))
    both_pools.worker("--max-tasks-per-child", "1", app=APP, concurrency=1)
    [down] = both_pools.until(lambda: both_pools.lines("child", "down"))
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(down["pid"])
        both_pools.until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert time.time() - down["time"] < 0.9  # billiard would have it wait for a second.


@sync_and_async
def test_the_workers_soft_limit_lets_the_job_clean_up(both_pools, job):
    result = dispatch(job.s("job", "sleep:30"))
    both_pools.worker("--soft-time-limit", "0.3", app=APP, concurrency=1)
    assert errors(both_pools.failure(result)) == ["SoftTimeLimitExceeded"] * 3
    assert both_pools.order("cleanup") == ["job"] * 3
    assert len({start["pid"] for start in both_pools.starts()}) == 1


@sync_and_async
def test_a_hard_limit_kills_the_child(both_pools, job):
    result = dispatch(job.s("job", "sleep:30"), time_limit=0.5)
    both_pools.worker(app=APP, concurrency=1)
    assert errors(both_pools.failure(result)) == ["TimeLimitExceeded"] * 3
    assert len({start["pid"] for start in both_pools.starts()}) == 3


@sync_and_async
def test_a_job_that_was_slow_to_get_ready_keeps_its_time_limit(site, job):
    result = dispatch(job.s("job", "sleep:30"), time_limit=0.5)
    site.worker(app=APP, pool="jobs", concurrency=1, shop_receipt_seconds=0.3)
    assert errors(site.failure(result)) == ["TimeLimitExceeded"] * 3


@sync_and_async
@pytest.mark.parametrize("name", ["TERM", "KILL", "USR1"])
def test_terminate_stops_the_job_for_good(both_pools, job, name):
    site, result = both_pools, dispatch(job.s("job", "wait:never"))
    site.worker(app=APP, concurrency=1, worker_lost_wait=0.1)
    [start] = site.started("job")
    result.revoke(terminate=True, signal=name)
    site.gone(result)
    site.gone(dispatch(job.s("next"), delay=0.3))
    assert site.order() == ["job", "next"]
    if name == "TERM":
        site.until(lambda: start["pid"] in {line["pid"] for line in site.lines("child", "down")})
    if name == "USR1" or (name == "TERM" and job is Tidy):
        assert "job" in site.order("cleanup")


@sync_and_async
def test_a_cold_shutdown_spends_no_attempt(both_pools, job):
    site, result = both_pools, dispatch(job.s("job", "wait:never"))
    worker = site.worker(app=APP, concurrency=1)
    site.started("job")
    worker.stop(signal.SIGQUIT)
    assert (site.jobs.get(result.id).state, site.jobs.get(result.id).attempts) == ("ready", 0)
    assert site.lines("child", "down")


@sync_and_async
@pytest.mark.parametrize("mishap", ["exit", "kill"])
def test_a_job_that_ends_its_process_spends_its_attempts(both_pools, job, mishap):
    result = dispatch(job.s("job", mishap))
    both_pools.worker(app=APP, concurrency=1, worker_lost_wait=0.1)
    assert both_pools.failure(result).attempts == len(both_pools.starts()) == 3


@sync_and_async
def test_the_processes_that_a_job_starts_are_its_own_affair(both_pools, job):
    result = dispatch(job.s("job", "fork-and-exit terminate-a-program"))
    both_pools.worker(app=APP, concurrency=1)
    both_pools.gone(result)
    time.sleep(0.3)
    assert (result.state, both_pools.order(), both_pools.order("end")) == (
        "SUCCESS",
        ["job"],
        ["job"],
    )


@sync_and_async
def test_a_job_may_use_multiprocessing_on_the_fast_pool(site, job):
    result = dispatch(job.s("job", "process-pools"))
    site.worker(app=APP, pool="jobs", concurrency=1)
    site.gone(result)
    assert site.order() == ["job"]


@sync_and_async
def test_inspect_lists_a_running_job(both_pools, job):
    result = dispatch(job.s("job", "wait:never"))
    both_pools.worker(app=APP)
    [start] = both_pools.started("job")
    [active] = both_pools.until(
        lambda: both_pools.app.control.inspect(limit=1, timeout=10).active()["w0@x"]
    )
    assert (active["id"], active["worker_pid"]) == (result.id, start["pid"])


def test_a_stalled_storage_neither_puts_off_a_timeout_nor_fails_a_job_that_kept_it(both_pools):
    site = both_pools.configure(task_annotations={"once": {"soft_time_limit": 2, "time_limit": 3}})
    site.worker(app=APP, jobs_lease=30).ready()
    quick = dispatch(Once.s("quick", "sleep:1.7", data="x" * 200_000))
    slow = dispatch(Once.s("slow", "sleep:2.8"))
    site.started("quick"), site.started("slow")
    with closing(sqlite3.connect(site.folder / "jobs.db")) as holder:
        holder.execute("BEGIN IMMEDIATE")
        time.sleep(8)
    assert len(quick.get(timeout=30)) == 200_000
    assert errors(site.failure(slow)) == ["SoftTimeLimitExceeded"]
    site.gone(dispatch(Tidy.s("later")))
