"""The guarantees of docs/architecture.md, with real workers and real kills."""

import signal
import time
from collections import Counter

import psutil

from celery_jobs import dispatch, dispatch_many
from tests.support.shop import Act, Limited, Once

PRODUCE_AND_DIE = """
import os, signal
from celery_jobs import dispatch
from tests.support.shop import Act
for n in range(20):
    dispatch(Act.s(f"job {n}"))
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_job_is_stored_by_the_time_dispatch_returns(anywhere):
    producer = anywhere.spawn("-c", PRODUCE_AND_DIE)
    assert producer.popen.wait(30) == -signal.SIGKILL, producer.logs()
    anywhere.worker()
    anywhere.ended(*(f"job {n}" for n in range(20)))


def test_no_job_is_lost_when_workers_are_killed(anywhere):
    labels = [str(n) for n in range(300)]
    dispatch_many(Act.s(label, "sleep:0.005") for label in labels)
    for progress in (30, 90, 150):
        worker = anywhere.worker()
        anywhere.until(lambda: len(anywhere.starts()) >= progress)  # noqa: B023
        worker.kill()
    anywhere.worker()
    anywhere.ended(*labels)
    assert list(anywhere.jobs.failed()) == []


def test_priority_order(anywhere):
    dispatch(Act.s("low"), priority=-5)
    dispatch(Act.s("usual 1"))
    dispatch(Act.s("high"), priority=5)
    dispatch(Act.s("usual 2"))
    dispatch(Act.s("highest"), priority=100)
    anywhere.worker(concurrency=1)
    anywhere.ended("low", "usual 2")
    assert anywhere.order() == ["highest", "high", "usual 1", "usual 2", "low"]


def test_a_delay_of_several_leases_runs_once_and_on_time(anywhere):
    anywhere.configure(jobs_lease=1)
    for worker in [anywhere.worker(pool="solo"), anywhere.worker(pool="solo")]:
        worker.ready()
    sent = time.time()
    result = dispatch(Act.s("later"), delay=3.5)
    anywhere.ended("later")
    anywhere.gone(result)
    [start] = anywhere.starts("later")
    assert 3.5 <= start["time"] - sent < 5.5


def test_a_job_that_outlasts_its_lease_is_not_started_again(anywhere, pool):
    result = dispatch(Act.s("long", "sleep:6"))
    anywhere.worker(pool=pool)
    anywhere.started("long")
    anywhere.worker(pool="solo").ready()
    anywhere.ended("long")
    anywhere.gone(result)
    assert len(anywhere.starts("long")) == 1


def test_a_dead_workers_job_runs_about_one_lease_later(anywhere):
    result = dispatch(Act.s("job", "wait:never", "ok"))
    doomed = anywhere.worker()
    anywhere.started("job")
    anywhere.worker(pool="solo").ready()
    doomed.kill()
    killed = time.time()
    anywhere.ended("job")
    assert 0.5 < anywhere.starts("job")[1]["time"] - killed < 2 + 5
    anywhere.gone(result)


def test_a_job_of_one_attempt_never_starts_twice(anywhere):
    running = dispatch(Once.s("running", "wait:never"))
    dispatch(Once.s("only claimed"))
    doomed = anywhere.worker(concurrency=1)
    anywhere.started("running")
    doomed.kill()
    anywhere.worker()
    job = anywhere.failure(running)
    anywhere.ended("only claimed")
    assert Counter(anywhere.order()) == {"running": 1, "only claimed": 1}
    assert (job.attempts, job.errors[0].type) == (1, "WorkerLostError")


def test_a_thawed_worker_neither_starts_nor_finishes_what_it_lost(anywhere):
    first = dispatch(Act.s("running", "wait:thaw", "wait:end raise"))
    dispatch(Once.s("claimed"))
    frozen = anywhere.worker(concurrency=1)
    anywhere.started("running")
    # celery_jobs:Pool claims nothing behind a slow job.
    anywhere.until(lambda: anywhere.jobs.storage.count() == 0 or anywhere.pool == "jobs")
    frozen.send(signal.SIGSTOP)
    anywhere.worker()
    anywhere.started("running", 2)
    anywhere.ended("claimed")
    anywhere.open("thaw")
    frozen.send(signal.SIGCONT)
    anywhere.ended("running")
    frozen.stop()
    assert anywhere.jobs.storage.get(first.id).state == "running"
    assert len(anywhere.starts("claimed")) == 1


def test_a_crash_spends_an_attempt(anywhere):
    dispatch(Act.s("once", "kill", "ok"))
    always = dispatch(Act.s("always", "kill"))
    dispatch_many(Act.s(f"neighbour {n}") for n in range(6))
    anywhere.worker(worker_lost_wait=0.1)
    job = anywhere.failure(always)
    anywhere.ended("once", *(f"neighbour {n}" for n in range(6)))
    assert [error.type for error in job.errors] == ["WorkerLostError"] * 3
    assert len(anywhere.starts("always")) == 3
    first, second = anywhere.starts("once")
    assert (second["retries"], second["time"] - first["time"] >= 0.2) == (1, True)


def test_a_job_that_kills_the_whole_worker_fails_and_its_neighbours_complete(anywhere):
    anywhere.configure(jobs_lease=1)
    dispatch(Act.s("running beside it", "sleep:1"))
    poison = dispatch(Act.s("poison", "sleep:0.2 kill-worker"))
    dispatch(Act.s("only claimed"))

    def supervise():
        if not any(process.alive for process in anywhere.processes):
            anywhere.worker()
        done = {"running beside it", "only claimed"} <= set(anywhere.order("end"))
        return done and list(anywhere.jobs.failed())

    [job] = anywhere.until(supervise, 90)
    assert (job.id, job.attempts) == (poison.id, 3)
    assert len(anywhere.starts("poison")) in (3, 4)
    assert {start["retries"] for start in anywhere.starts("only claimed")} == {0}


def test_a_hard_time_limit_is_one_error_per_attempt(anywhere):
    result = dispatch(Limited.s("slow", "sleep:30"))
    anywhere.worker()
    job = anywhere.failure(result)
    assert [error.type for error in job.errors] == ["TimeLimitExceeded"] * 2
    assert (len(anywhere.starts()), len(list(anywhere.jobs.failed()))) == (2, 1)
    assert result.state == "FAILURE"


def test_a_warm_shutdown_finishes_what_runs_and_returns_the_rest(anywhere, pool):
    running = dispatch(Act.s("running", "wait:go"))
    worker = anywhere.worker(pool=pool, concurrency=1)
    anywhere.started("running")
    waiting = dispatch(Once.s("waiting"))
    worker.popen.terminate()
    time.sleep(2.5)  # Longer than the lease, which must be kept up meanwhile.
    assert anywhere.jobs.process() in (0, 1)
    anywhere.open("go")
    assert worker.popen.wait(30) == 0, worker.logs()
    anywhere.jobs.process()
    assert (
        Counter(anywhere.order("end")) == Counter(anywhere.order()) == {"running": 1, "waiting": 1}
    )
    assert (anywhere.jobs.get(running.id), anywhere.jobs.get(waiting.id)) == (None, None)


def test_a_cold_shutdown_spends_no_attempt(anywhere):
    anywhere.configure(jobs_lease=60)
    result = dispatch(Act.s("job", "wait:never", "ok"))
    once = dispatch(Once.s("once", "wait:never"))
    worker = anywhere.worker()
    anywhere.until(lambda: len(anywhere.starts()) == 2)
    worker.stop(signal.SIGQUIT)
    job = anywhere.jobs.get(result.id)
    assert (job.state, job.attempts, job.errors) == ("ready", 0, ())
    anywhere.jobs.process()
    assert anywhere.order("end") == ["job"]
    assert (anywhere.jobs.get(once.id).state, len(anywhere.starts("once"))) == ("failed", 1)


def test_waiting_jobs_take_no_worker_memory(anywhere):
    worker = anywhere.worker(pool="solo")
    dispatch(Act.s("first"))
    anywhere.ended("first")
    before = psutil.Process(worker.pid).memory_info().rss
    dispatch_many((Act.s("tomorrow", data="x" * 10_000) for _ in range(3000)), delay=86_400)
    dispatch(Act.s("now"))
    anywhere.ended("now")
    assert psutil.Process(worker.pid).memory_info().rss - before < 10 * 2**20  # Of 30 MB waiting.
    assert anywhere.jobs.storage.count() == 3000
