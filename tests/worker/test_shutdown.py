"""TERM and INT, to the worker alone or to all of its processes."""

import os
import random
import signal
import time

import psutil
import pytest

from celery_jobs import dispatch, dispatch_many
from tests.support.shop import Act, Once, plain
from tests.support.twins import APP, AsyncAct, Tidy, sync_and_async

slow = pytest.mark.slow


def assert_warm(site, worker, results, number):
    time.sleep(0.2)  # Python handles a signal late if it comes just as a thread begins to wait.
    worker.send(number)
    site.until(lambda: "Warm shutdown" in worker.logs())
    later = dispatch(Act.s("later"), delay=0.5)
    time.sleep(0.7)
    site.open("go")
    worker.popen.wait(20)
    assert sorted(site.order()) == sorted(site.order("end"))
    assert [result.state for result in results] == ["SUCCESS"] * len(results)
    assert site.jobs.get(later.id).attempts == 0
    assert not site.starts("later")
    with pytest.raises(ProcessLookupError):
        os.killpg(worker.pid, 0)


def test_term_to_every_process_is_a_warm_shutdown(both_pools):
    results = [dispatch(job.s(job.name, "wait:go")) for job in (AsyncAct, Tidy, plain)]
    worker = both_pools.worker(app=APP, concurrency=3)
    both_pools.until(lambda: len(both_pools.starts()) == 3)
    assert_warm(both_pools, worker, results, signal.SIGTERM)
    assert worker.popen.returncode == 0


@slow
@sync_and_async
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["prefork", "jobs", "threads", "solo", "gevent"])
def test_each_pool_shuts_down_warm(site, job, kind, number):
    result = dispatch(job.s("job", "wait:go"))
    worker = site.worker(app=APP, pool=kind, concurrency=1)
    site.started("job")
    assert_warm(site, worker, [result], number)


@slow
def test_spawned_children_shut_down_warm(site):
    result = dispatch(Act.s("job", "wait:go"))
    worker = site.worker(concurrency=1, worker_pool_start_method="spawn")
    site.started("job")
    worker.send(signal.SIGTERM)
    time.sleep(1)
    site.open("go")
    assert (worker.popen.wait(20), result.state, site.order()) == (0, "SUCCESS", ["job"])


@slow
def test_a_worker_stops_whenever_term_comes(both_pools):
    site, rng = both_pools, random.Random(14)
    labels = [str(n) for n in range(100)]
    dispatch_many(rng.choice([Once, Tidy, AsyncAct]).s(label, "sleep:0.02") for label in labels)
    for _ in range(6):
        worker = site.worker("--max-tasks-per-child", "5", app=APP, shop_init_seconds=0.1)
        site.until(lambda: "[queues]" in worker.logs())  # noqa: B023
        time.sleep(rng.uniform(0, 0.9))
        worker.send(signal.SIGTERM)
        worker.popen.wait(20)
    assert not any(job.attempts or job.errors for job in site.jobs.pending())
    site.worker(app=APP)
    site.ended(*labels)
    assert sorted(site.order()) == sorted(labels)


@slow
def test_term_while_a_large_job_is_half_written_to_a_child(site):
    dispatch(Act.s("first"))
    worker = site.worker(concurrency=1)
    site.ended("first")
    time.sleep(0.3)
    child = psutil.Process(site.starts()[0]["pid"])
    child.suspend()
    result = dispatch(Act.s("large", data="x" * 300_000))
    site.until(lambda: site.jobs.storage.get(result.id).state == "running")
    time.sleep(0.3)
    worker.popen.terminate()
    time.sleep(1)
    child.resume()
    assert (worker.popen.wait(20), site.order("end")) == (0, ["first", "large"])


@slow
@sync_and_async
def test_the_kill_after_a_grace_period_spends_no_attempt(both_pools, job):
    site, result = both_pools, dispatch(job.s("job", "wait:go"))
    for deploy in range(1, 5):
        worker = site.worker(app=APP, concurrency=1)
        site.started("job", deploy)
        worker.send(signal.SIGTERM)
        time.sleep(1.2)
        worker.kill()
    site.open("go")
    site.worker(app=APP)
    site.gone(result)
    assert [start["retries"] for start in site.starts()] == [0] * 5


@slow
def test_a_job_of_one_attempt_is_not_started_again_after_that_kill(both_pools):
    result, worker = dispatch(Once.s("job", "wait:never")), both_pools.worker()
    both_pools.started("job")
    worker.send(signal.SIGTERM)
    time.sleep(1.2)
    worker.kill()
    both_pools.worker()
    assert (both_pools.failure(result).attempts, both_pools.order()) == (1, ["job"])


@slow
@sync_and_async
def test_a_soft_shutdown_starts_no_job(both_pools, job):
    site, result = both_pools, dispatch(job.s("job", "wait:go"))
    worker = site.worker(app=APP, worker_soft_shutdown_timeout=2)
    site.started("job")
    time.sleep(0.7)
    worker.popen.send_signal(signal.SIGQUIT)
    site.until(lambda: "Soft Shutdown" in worker.logs())
    dispatch(Act.s("later"))
    site.open("go")
    worker.popen.wait(20)
    assert (site.order(), site.order("end")) == (["job"], ["job"]), result
