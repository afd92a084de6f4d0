"""`celery_jobs:Pool`: what it shares with prefork, and what it adds. Most parity tests are those
that take the `anywhere` fixture."""

import time
from collections import Counter

import pytest

from celery_jobs import dispatch, dispatch_many
from tests.support.life import Awaited
from tests.support.shop import Act, plain

pytestmark = pytest.mark.slow

SIGNALS = """
from celery import signals
from tests.support.shop import app, write
for name in '''worker_process_init worker_process_shutdown task_received task_prerun task_postrun
    task_success task_retry task_failure task_revoked'''.split():
    getattr(signals, name).connect(lambda signal, **_: write(app, "signal", signal.name), weak=False)
"""
HEAVY = """
import ctypes
from tests.support.shop import MISHAPS, app
hoard = []
MISHAPS["hoard"] = lambda text: hoard.append(bytearray(b"x" * 150_000_000))
MISHAPS["block"] = lambda text: ctypes.PyDLL(None).sleep(5)  # Holds the interpreter's lock.
"""


def module(site, name, text):
    (site.folder / f"{name}.py").write_text(text)
    return name


def test_signals(both_pools):
    site = both_pools
    dispatch(Act.s("flaky", "raise", "ok")), dispatch(plain.s("bad", "raise"))
    dispatch(Act.s("revoked")).revoke()
    worker = site.worker(app=module(site, "signalled", SIGNALS))
    site.ended("flaky")
    assert worker.stop() == 0
    heard = Counter(site.order("signal"))
    assert heard.pop("task_received") in (3, 4)
    assert heard == {
        **dict.fromkeys(("worker_process_init", "worker_process_shutdown"), 2),
        **dict.fromkeys(("task_prerun", "task_postrun"), 3),
        **dict.fromkeys(("task_success", "task_retry", "task_failure", "task_revoked"), 1),
    }


def test_the_workers_own_time_limits(both_pools):
    both_pools.worker("--soft-time-limit", "0.3")
    assert (
        both_pools.failure(plain.delay("slow", "sleep:30")).errors[0].type
        == "SoftTimeLimitExceeded"
    )


def test_max_tasks_per_child(both_pools):
    dispatch_many(Act.s(str(n)) for n in range(30))
    both_pools.worker("--max-tasks-per-child", "4")
    both_pools.until(lambda: not both_pools.jobs.storage.queue_counts())
    assert max(Counter(start["pid"] for start in both_pools.starts()).values()) == 4
    assert len(both_pools.starts()) == 30


def test_max_memory_per_child(both_pools):
    site = both_pools
    dispatch_many([Act.s("a"), Act.s("hoards", "hoard"), Act.s("b")])
    site.worker("--max-memory-per-child", "150000", concurrency=1, app=module(site, "heavy", HEAVY))
    site.ended("b")
    first, second, third = (start["pid"] for start in site.starts())
    assert first == second != third


def test_autoscale(both_pools, monkeypatch):
    site = both_pools
    monkeypatch.setenv("AUTOSCALE_KEEPALIVE", "1")
    site.worker("--autoscale", "3,1").ready()
    inspect = site.app.control.inspect(limit=1, timeout=10)
    dispatch_many(Act.s("job", "wait:go") for _ in range(5))
    site.started("job", 3)
    site.open("go")
    site.until(lambda: inspect.stats()["w0@x"]["total"] == {"act": 5})
    site.until(lambda: len(inspect.stats()["w0@x"]["pool"]["processes"]) == 1)


def test_revoke_by_stamp(both_pools):
    site = both_pools
    stamped = Act.s("running", "wait:never")
    stamped.stamp(order=7)
    running = dispatch(stamped)
    site.worker(concurrency=1, worker_lost_wait=0.1)
    site.started("running")
    site.until(lambda: site.app.control.inspect(limit=1, timeout=10).active()["w0@x"])
    site.app.control.revoke_by_stamped_headers({"order": 7}, terminate=True)
    site.gone(running)
    later = Act.s("later")
    later.stamp(order=7)
    site.gone(dispatch(later))
    assert site.order() == ["running"]


def test_a_job_that_holds_the_interpreter_keeps_its_lease(own_pool):
    result = dispatch(Act.s("job", "block"))
    own_pool.worker(app=module(own_pool, "heavy", HEAVY))
    own_pool.gone(result)
    assert len(own_pool.starts()) == 1


def test_claimed_jobs_do_not_wait_behind_a_slow_one(own_pool):
    labels = [str(n) for n in range(600)]
    dispatch_many(Act.s(label, "wait:never" if label == "400" else "ok") for label in labels)
    own_pool.worker(task_ignore_result=True)
    own_pool.ended(*(label for label in labels if label != "400"))
    assert Counter(own_pool.order()) == Counter(labels)


def test_what_was_claimed_ahead_of_the_prefetch_goes_back_when_jobs_turn_slow(anywhere):
    site = anywhere.configure(task_ignore_result=True)
    dispatch_many(Act.s(str(n), "ok" if n < 400 else "wait:go") for n in range(600))
    site.worker()
    site.until(lambda: len(site.starts()) == 402)
    site.until(lambda: site.jobs.storage.count() >= 200 - 8)
    queue_counts = site.jobs.storage.queue_counts
    site.until(lambda: sum(t.jobs for t in queue_counts() if t.state == "running") <= 8)
    site.open("go")
    site.until(lambda: len(site.lines("end")) >= 600)
    assert max(Counter(site.order()).values()) == 1


def test_a_request_has_no_headers_unless_it_was_given_some(both_pools):
    dispatch(Act.s("none")), dispatch(Act.s("some"), headers={"trace": "abc"})
    both_pools.worker(concurrency=1)
    both_pools.ended("some")
    assert [start["headers"] for start in both_pools.starts()] == [None, {"trace": "abc"}]


@pytest.mark.parametrize("attempts", [1, 3])
def test_an_async_job_is_not_failed_by_the_crashes_of_another(own_pool, attempts):
    site = own_pool.configure(task_annotations={"awaited": {"max_attempts": attempts}})
    dispatch(Awaited.s("bystander", 1.0))
    crashing = dispatch(Act.s("crash", "sleep:0.1 kill"))
    site.worker(
        concurrency=1,
        app="tests.support.life:app",
        task_annotations={**site.settings["task_annotations"], "act": {"retry_delay": 0}},
    )
    site.ended("bystander")
    assert site.failure(crashing).attempts == 3
    assert [job.name for job in site.jobs.failed()] == ["act"]


def test_a_plain_task_is_not_killed_over_an_async_job(own_pool):
    dispatch(Awaited.s("overdue", 30), time_limit=0.5, priority=1)
    dispatch(plain.s("plain", "sleep:1"))
    own_pool.worker(concurrency=1, app="tests.support.life:app")
    own_pool.ended("plain")
    assert len(own_pool.starts("plain")) == 1


def test_terminate_reaches_a_job_that_has_only_just_begun(both_pools):
    both_pools.worker(concurrency=1).ready()
    result = dispatch(Act.s("doomed", "wait:never"))
    while not both_pools.starts():
        time.sleep(0.001)
    result.revoke(terminate=True)
    dispatch(Act.s("next"))
    both_pools.ended("next")
    assert result.state == "REVOKED"


def test_slow_jobs_are_claimed_one_at_a_time(own_pool):
    dispatch_many(Act.s(str(n), "sleep:0.1") for n in range(8))
    own_pool.worker(concurrency=1)
    own_pool.started("2")
    dispatch(Act.s("urgent"), priority=1)
    before = len(own_pool.starts())
    own_pool.ended("urgent")
    assert own_pool.order().index("urgent") <= before + 1


def test_async_jobs_run_many_at_once_up_to_the_limit(own_pool):
    own_pool.configure(jobs_async_concurrency=10, jobs_lease=30)
    dispatch_many(Awaited.s(str(n), 1.5) for n in range(15))
    own_pool.worker(concurrency=1, app="tests.support.life:app")
    own_pool.ended(*map(str, range(15)))
    first_end = own_pool.lines("end")[0]["time"]
    assert sum(start["time"] < first_end for start in own_pool.starts()) == 10


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"broker_url": "memory://"}, "a stock broker"),
        ({"task_annotations": {"plain": {"rate_limit": "1/s"}}}, "the rate_limit of plain"),
        ({"task_annotations": {"plain": {"Strategy": "mine:strategy"}}}, "the Strategy of plain"),
    ],
)
def test_what_it_cannot_honour_stops_it_at_the_start(site, settings, problem):
    worker = site.worker(pool="jobs", **settings)
    assert (worker.popen.wait(30) != 0, problem in worker.logs()) == (True, True)


def test_a_rate_limit_at_run_time_is_refused(site):
    site.worker(pool="jobs").ready()
    [reply] = site.app.control.rate_limit("plain", "1/s", reply=True, limit=1, timeout=10)
    assert "cannot honour the rate_limit" in reply["w0@x"]["error"]
    assert "rate_limit" not in str(
        site.app.control.inspect(limit=1, timeout=10).registered("rate_limit")
    )
