"""No blocked job depends on one wake-up: the check of the wait queues finds those with room."""

import time
from collections import Counter

import psycopg
import pytest

from celery_jobs import Concurrency, Throttle, dispatch, dispatch_many
from celery_jobs.flow import wait_queues
from celery_jobs.flow.wait_queues import WaitQueueCheck
from celery_jobs.storage import Change, ClaimRequest, Outcome
from tests.support.flows import (
    Alone,
    Gated,
    Hourly,
    SerialBulk,
    Triple,
    admit,
    by_data,
    variant,
)

Quick = variant("quickly_throttled", throttle=Throttle(2, per=0.3))
Patient = variant("patient", minimum_count=5, max_wait=0.3)
Spaced = variant("spaced", update_interval=0.3)


def claim(site, queue=None):
    return site.jobs.storage.claim(ClaimRequest([queue or site.queue], 1000, 30))


def lose_wake_ups(site, queue=None):
    """Block every ready job again, with no wake-up to come."""
    jobs = claim(site, queue=queue)
    outcomes = [Outcome(job.claim, "block", wait_queue=job.wait_queue) for job in jobs]
    site.jobs.storage.commit(Change(outcomes=outcomes))


def start(site, signature):
    """Dispatch a job and admit it, as a worker would. Return its record."""
    storage = site.jobs.storage
    wait_queue = storage.get(dispatch(signature).id).wait_queue
    [job] = storage.claim_wait_queue(wait_queue, site.queue, 1, 30)
    assert admit(site, job, signature)
    return job


def check(site, tasks=None):
    return WaitQueueCheck(site.jobs.storage, site.app.tasks if tasks is None else tasks).run()


def ready(site):
    return sum(job.state == "ready" for job in site.jobs.storage.pending())


def test_a_holder_that_dies_on_another_queue_frees_its_waiters(each_storage):
    site, storage = each_storage, each_storage.jobs.storage
    holder = start(site, Alone.s("holder"))
    dispatch_many((Alone.s(str(n)) for n in range(3)), queue="other")
    lose_wake_ups(site, "other")
    assert (check(site), ready(site)) == (0, 0)
    storage.renew([holder.claim], -1)
    storage.reap()
    assert (check(site), check(site), len(claim(site, queue="other"))) == (1, 0, 1)


@pytest.mark.parametrize(
    ("job", "options", "woken"),
    [
        (Alone, {"concurrency": Concurrency(4, key=by_data)}, 3),
        (Alone, {"concurrency": None}, 5),
        (Alone, {"concurrency": None, "throttle": Throttle(9)}, 5),
        (Alone, {"concurrency": Concurrency(1, name="renamed")}, 5),
        (Hourly, {"throttle": Throttle(3, per=3600, key=by_data, name="api")}, 2),
        (Hourly, {"throttle": None}, 5),
    ],
)
def test_a_deploy_that_raises_or_removes_a_limit_frees_its_waiters(site, job, options, woken):
    start(site, job.s("holder"))
    dispatch_many(job.s(str(n)) for n in range(5))
    lose_wake_ups(site)
    assert check(site) == 0
    site.configure(task_annotations={job.name: options})
    assert (check(site), ready(site)) == (1, woken)


@pytest.mark.parametrize(("job", "starts"), [(Quick, 2), (Spaced, 1), (Patient, 0)])
def test_a_timed_wake_up_that_was_lost_is_made_up_for(each_storage, job, starts):
    site = each_storage
    began = time.monotonic()
    for n in range(starts):
        start(site, job.s(str(n)))
    dispatch(job.s("waits"))
    lose_wake_ups(site)
    site.until(lambda: check(site))
    assert time.monotonic() - began > 0.29
    assert site.jobs.process() == 1


def test_a_gate_is_woken_once_its_count_has_come(each_storage):
    for n in range(3):
        assert check(each_storage) == 0
        dispatch(Gated.s(str(n)))
        lose_wake_ups(each_storage)
    assert (check(each_storage), each_storage.jobs.process()) == (1, 3)


def test_a_bulk_job_is_not_woken_while_its_limit_is_full(site):
    holder = start(site, SerialBulk.s("holder"))
    dispatch(SerialBulk.s("waits"))
    lose_wake_ups(site)
    assert check(site) == 0
    site.jobs.storage.finish([Outcome(holder.claim, "complete")])
    assert check(site) == 1


def test_an_unknown_task_is_woken_only_when_nothing_uses_its_limit(site):
    holder = start(site, Triple.s("holder"))
    dispatch(Triple.s("waits"))
    lose_wake_ups(site)
    assert check(site, tasks={}) == 0
    site.jobs.storage.finish([Outcome(holder.claim, "complete")])
    assert check(site, tasks={}) == 1


def test_many_wait_queues_are_checked_a_page_at_a_time(each_storage, monkeypatch):
    site, storage, calls = each_storage, each_storage.jobs.storage, Counter()
    holders = [start(site, Alone.s("holder", data=n)) for n in range(25)]
    dispatch_many(Alone.s("waits", data=n) for n in range(25))
    lose_wake_ups(site)
    monkeypatch.setattr(wait_queues, "PAGE_WAIT_QUEUES", 10)
    for name in ("snapshot", "commit"):

        def counted(*args, name=name, method=getattr(storage, name)):  # noqa: B008
            calls[name] += 1
            return method(*args)

        monkeypatch.setattr(storage, name, counted)
    checker = WaitQueueCheck(storage, site.app.tasks)
    assert ([checker.run() for _ in range(3)], calls) == ([0] * 3, {"snapshot": 6})
    storage.finish([Outcome(job.claim, "complete") for job in holders])
    woken = [checker.run() for _ in range(4)]
    assert (sum(woken), max(woken), ready(site)) == (25, 10, 25)


@pytest.mark.parametrize("each_storage", ["jobs+postgresql"], indirect=True)
def test_a_rollback_strands_no_job_and_an_open_transaction_stops_no_check(
    each_storage, postgres_server_url
):
    site = each_storage
    holder = start(site, Alone.s("holder"))
    dispatch(Alone.s("waits"))
    lose_wake_ups(site)
    with psycopg.connect(postgres_server_url) as connection:
        dispatch(Alone.s("rolled back"), connection=connection)
        site.jobs.storage.finish([Outcome(holder.claim, "complete")])
        assert check(site) == ready(site)
        connection.rollback()
    check(site)
    assert (site.jobs.process(), site.order()) == (1, ["waits"])
