"""Bulk jobs and gates."""

import time
from collections import Counter

import pytest

from celery_jobs import ConfigurationError, WrongArguments, dispatch, dispatch_many
from tests.flow.test_limits import most_at_once
from tests.support.flows import APP, Big, Bulk, Digest, Gated, Periodic, SerialBulk, Small
from tests.support.shop import echo


def calls(site):
    return [line["payloads"] for line in site.lines("call")]


def test_the_handler_gets_ids_and_payloads_in_queue_order(anywhere):
    results = dispatch_many(Bulk.s(str(n)) for n in range(149))
    results.insert(0, dispatch(Bulk.s("urgent"), priority=1))
    assert anywhere.jobs.process(1000) == 150
    assert [len(call) for call in calls(anywhere)] == [100, 50]
    assert anywhere.lines("call")[0]["ids"] == [result.id for result in results[:100]]
    assert (calls(anywhere)[0][:3], results[-1].get(timeout=1)) == (["urgent", "0", "1"], None)


def test_the_size_depends_on_neither_prefetch_nor_how_many_retries_fall_due(anywhere, pool):
    dispatch_many(Big.s(f"bad {n}") for n in range(1200))
    anywhere.configure(task_ignore_result=True, jobs_lease=30)
    anywhere.jobs.process(1200)
    time.sleep(0.3)
    anywhere.worker(app=APP, pool=pool, concurrency=1)
    anywhere.until(lambda: len(anywhere.lines("hook")) == 1200, 50)
    sizes = [len(call) for call in calls(anywhere)]
    assert (sizes[:3], max(sizes), sum(sizes)) == ([1000, 200, 1000], 1000, 3600)


@pytest.mark.parametrize(
    ("spoiler", "error", "spared"),
    [
        ("bad", "JobFailed", True),
        ("false", "JobFailed", False),
        ("do raise", "ValueError", False),
        ("stranger", "ValueError", False),
        ("do kill", "WorkerLostError", False),
    ],
)
def test_each_job_of_a_call_spends_attempts_of_its_own(anywhere, spoiler, error, spared):
    good, bad = dispatch_many([Bulk.s("good"), Bulk.s(spoiler)])
    anywhere.worker(app=APP, concurrency=1, worker_lost_wait=0.1)
    assert [one.type for one in anywhere.failure(bad).errors] == [error] * 3
    anywhere.until(lambda: anywhere.jobs.pending_count() == 0 and good.ready())
    assert calls(anywhere)[0] == ["good", spoiler]
    assert (bad.state, anywhere.order("hook").count(spoiler)) == ("FAILURE", 1)
    assert sum("good" in call for call in calls(anywhere)) in ([1] if spared else [2, 3])


def test_no_payload_is_lost_when_workers_are_killed_mid_call(anywhere):
    anywhere.configure(task_ignore_result=True)
    payloads = [f"do sleep:0.002{n:03}" for n in range(900)]
    dispatch_many(Bulk.s(payload) for payload in payloads)
    doomed = anywhere.worker(app=APP)
    anywhere.until(lambda: anywhere.lines("call"))
    doomed.kill()
    anywhere.worker(app=APP), anywhere.worker(app=APP)
    anywhere.until(lambda: not anywhere.jobs.storage.queue_counts())
    assert {payload for call in calls(anywhere) for payload in call} == set(payloads)
    assert list(anywhere.jobs.failed()) == []


def test_a_cancelled_expired_or_unreadable_job_leaves_the_others(site):
    first, _, _, cancelled = dispatch_many(
        Bulk.s(name) for name in ("first", "a", "b", "cancelled")
    )
    dispatch(Bulk.s("expired"), expires=0.001)
    site.jobs.cancel(cancelled.id), site.jobs.cancel(first.id)
    site.other_app(jobs_key="z" * 32).send_task("bulk", ["unreadable"])
    time.sleep(0.01)
    assert (site.jobs.process(), calls(site)) == (2, [["a", "b"]])
    assert (len(list(site.jobs.failed())), site.jobs.storage.queue_counts()) == (1, [])


def test_a_limit_on_a_bulk_job_counts_calls(anywhere):
    for worker in [anywhere.worker(app=APP), anywhere.worker(app=APP)]:
        worker.ready()
    dispatch_many(SerialBulk.s(f"do sleep:0.01{n:02}") for n in range(40))
    anywhere.until(lambda: not anywhere.jobs.storage.queue_counts())
    assert (most_at_once(anywhere), sum(map(len, calls(anywhere)))) == (1, 40)


def test_a_bulk_job_takes_one_payload_and_no_chain(site):
    for signature, error in [
        (Bulk.s("a", "b"), WrongArguments),
        (Bulk.s(payloads="a"), WrongArguments),
        (Bulk.s(5), WrongArguments),
        (Bulk.s("a") | echo.s(), ConfigurationError),
    ]:
        with pytest.raises(error):
            dispatch(signature)
    assert site.jobs.pending_count() == 0


def test_minimum_count_waits_and_max_wait_ends_the_wait(anywhere):
    for worker in [anywhere.worker(app=APP), anywhere.worker(app=APP)]:
        worker.ready()
    for label in "abc":
        time.sleep(0.15)
        assert anywhere.starts() == []
        dispatch(Small.s(label)), dispatch(Gated.s(label))
    anywhere.ended("small", "a", "b", "c")
    sent = time.time()
    dispatch(Small.s("alone")), dispatch(Gated.s("stays"))
    anywhere.until(lambda: ["alone"] in calls(anywhere))
    assert Counter(payload for call in calls(anywhere) for payload in call) == Counter(
        [*"abc", "alone"]
    )
    assert (anywhere.lines("call")[-1]["time"] >= sent + 1.5, anywhere.starts("stays")) == (
        True,
        [],
    )


def test_a_run_is_what_is_due_when_it_opens(anywhere):
    dispatch_many(Periodic.s(f"first {n}", "sleep:0.1") for n in range(4))
    anywhere.worker(app=APP, concurrency=1)
    anywhere.started("first 0")
    dispatch(Periodic.s("second"))
    anywhere.ended("second")
    times = {
        start["label"]: start["time"] - anywhere.starts()[0]["time"] for start in anywhere.starts()
    }
    assert (times["first 3"] < 1.3, times["second"] > 1.3) == (True, True)


def test_both_gates_must_pass_unless_forced(each_storage):
    site, jobs = each_storage, each_storage.jobs
    dispatch(Digest.s("1"))
    assert jobs.process() == 0
    dispatch_many(Digest.s(n) for n in "23456")
    assert (jobs.process(), calls(site)) == (6, [list("1234"), list("56")])
    dispatch_many([Digest.s("7"), Digest.s("8"), Gated.s("ordinary")])
    assert (jobs.process(), jobs.process(force=True), jobs.pending_count()) == (0, 3, 0)
    dispatch_many([Digest.s("9"), Digest.s("10")])
    assert site.until(jobs.process, 5) == 2


def test_a_bulk_job_in_the_middle_of_a_chain_is_refused_at_dispatch(site):
    with pytest.raises(ConfigurationError, match="bulk is a bulk Job"):
        dispatch(echo.s("first") | Bulk.s() | echo.si("last"))
    assert site.jobs.pending_count() == 0
