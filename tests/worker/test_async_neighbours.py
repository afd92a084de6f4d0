"""Many async Jobs share a child of the fast pool, and none pays for what another does."""

import time

import psutil
import pytest

from celery_jobs import dispatch, dispatch_many
from celery_jobs.storage import Claim
from celery_jobs.worker.pool import blame
from celery_jobs.worker.pool.slots import AWAITING, RUNNING, Entry
from tests.support.twins import APP, AsyncAct, Tidy

slow = pytest.mark.slow


def start_neighbours(site, script="sleep:2", **options):
    results = [dispatch(AsyncAct.s(f"neighbour{n}", script), **options) for n in range(3)]
    site.worker(app=APP, pool="jobs", concurrency=1)
    site.until(lambda: len(site.starts()) == 3)
    return results


def assert_unharmed(site, neighbours):
    site.gone(*neighbours)
    assert {one["retries"] for one in site.starts() if "neighbour" in one["label"]} == {0}


@pytest.mark.parametrize(
    ("job", "mishap"),
    [
        (AsyncAct, "kill"),
        pytest.param(AsyncAct, "subtask:kill", marks=slow),
        pytest.param(AsyncAct, "thread:kill", marks=slow),
        pytest.param(Tidy, "kill", marks=slow),
    ],
)
def test_a_crash_costs_the_job_that_caused_it(site, job, mishap):
    neighbours, culprit = start_neighbours(site), dispatch(job.s("culprit", mishap))
    assert site.failure(culprit).attempts == len(site.starts("culprit")) == 3
    assert_unharmed(site, neighbours)
    assert len(site.starts("neighbour0")) == 2


@slow
def test_a_kill_from_outside_costs_no_job_and_they_share_a_child_again(own_pool):
    neighbours = start_neighbours(own_pool)
    time.sleep(0.2)
    psutil.Process(own_pool.starts()[0]["pid"]).kill()
    assert_unharmed(own_pool, neighbours)
    assert own_pool.starts()[-1]["time"] < own_pool.lines("end")[0]["time"]


@slow
def test_an_exit_in_a_subtask_fails_that_job_alone(site):
    neighbours = start_neighbours(site)
    assert site.failure(dispatch(AsyncAct.s("culprit", "subtask:exit"))).attempts == 3
    assert_unharmed(site, neighbours)
    assert len(site.starts("neighbour0")) == 1


@slow
def test_a_blocked_loop_uses_none_of_the_neighbours_time(site):
    neighbours = start_neighbours(site, "sleep:0.5 sleep:0.5", soft_time_limit=2, time_limit=3)
    site.configure(jobs_lease=30).gone(
        dispatch(AsyncAct.s("blocker", "block:1.7 sleep:0 block:1.7"))
    )
    assert_unharmed(site, neighbours)
    assert len(site.starts()) == 4


@slow
@pytest.mark.parametrize("limit", [1, None])
def test_a_job_that_never_lets_the_loop_go_is_the_one_that_fails(site, limit):
    neighbours = start_neighbours(site, "sleep:1", time_limit=3)
    dispatch(AsyncAct.s("blocker", "block:60", "ok"), time_limit=limit)
    assert_unharmed(site, neighbours)
    assert [start["retries"] for start in site.started("blocker", 2)] == [0, 1]


@slow
def test_a_child_whose_loop_is_blocked_leaves_new_jobs_to_others(site):
    dispatch(AsyncAct.s("blocker", "block:60"))
    site.worker(app=APP, pool="jobs")
    site.started("blocker")
    site.gone(*dispatch_many(AsyncAct.s(str(n)) for n in range(40)))


@slow
@pytest.mark.alone
def test_ten_thousand_jobs_wait_in_one_child_with_no_thread_each(site):
    site.configure(jobs_async_concurrency=10_000, jobs_lease=30)
    site.worker(app=APP, pool="jobs", concurrency=1)
    site.gone(dispatch(AsyncAct.s("first")))
    child = psutil.Process(site.starts()[0]["pid"])
    before, ledger = child.memory_info().rss, site.ledger.read_bytes
    dispatch_many(AsyncAct.s(str(n), "sleep:20") for n in range(10_000))
    site.until(lambda: ledger().count(b'"start"') == 10_001)
    assert ledger().count(b'"end"') == 1
    assert child.num_threads() < 20
    assert (child.memory_info().rss - before) / 10_000 < 40_000
    site.until(lambda: not site.jobs.storage.queue_counts(), 60)
    assert ledger().count(b'"start"') == ledger().count(b'"end"') == 10_001


@pytest.mark.parametrize(
    ("statuses", "executing", "culprit", "alone"),
    [
        ([RUNNING], set(), 1, []),
        ([AWAITING], set(), 1, [1]),
        ([AWAITING, AWAITING], set(), None, []),
        ([AWAITING, AWAITING], {2}, 2, [2]),
        ([RUNNING, AWAITING], set(), 1, [1]),
        ([RUNNING, AWAITING, AWAITING], {3}, None, [1, 3]),
    ],
)
def test_who_is_blamed(statuses, executing, culprit, alone):
    running = [Entry(key, status, Claim(key, ""), -1, 0) for key, status in enumerate(statuses, 1)]
    found = blame.assign(running, executing)
    assert found.culprit == (culprit and Claim(culprit, ""))
    assert [claim.key for claim, lost in found.suspicion.items() if lost >= blame.ALONE] == alone
