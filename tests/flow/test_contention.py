"""Workers that share a limit or a batch do not make each other try again."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_jobs import Concurrency, Throttle, dispatch, dispatch_many
from celery_jobs.errors import Contention
from celery_jobs.flow import engine, transaction
from celery_jobs.storage import ClaimRequest, Outcome
from celery_jobs.worker import stats
from tests.support import servers
from tests.support.flows import Distinct, Report, admit, variant
from tests.support.shop import Act, Once

Roomy = variant("roomy", throttle=Throttle(10, per=3600), concurrency=Concurrency(20))


def claim_all(site):
    return site.jobs.storage.claim(ClaimRequest([site.queue], 100, 30))


def end(site, job, reason="completed"):
    action = "fail" if reason == "failed" else "complete"
    engine.store_outcomes(site.jobs.storage, [(job, Outcome(job.claim, action, reason=reason))])


def before_next_write(site, monkeypatch, other_worker):
    """Run `other_worker` between a transaction's read and its write. Return the writes' results."""
    storage, results, pending = site.jobs.storage, [], [other_worker]
    commit = storage.commit

    def commit_second(change):
        if pending:
            pending.pop()()
        results.append(commit(change))
        return results[-1]

    monkeypatch.setattr(storage, "commit", commit_second)
    return results


def callbacks(site):
    return sorted(job.args[1] for job in site.jobs.pending() if job.name == Report.name)


def claimed_batch(site, members):
    with site.jobs.batch(**{when: Report.s(when) for when in ("then", "catch", "always")}) as batch:
        for n in range(members):
            batch.add(Once.s(str(n)))
    return batch.id, claim_all(site)


def test_admission_under_limits_takes_one_round_trip(each_storage, monkeypatch):
    site, storage, calls = each_storage, each_storage.jobs.storage, Counter()
    dispatch_many((Roomy.s("job") for _ in range(16)), delay=0.5)  # Or they would be blocked.
    jobs = []
    site.until(lambda: jobs.extend(claim_all(site)) or len(jobs) == 16)
    for name in ("snapshot", "commit_and_take"):

        def counted(*args, name=name, method=getattr(storage, name)):  # noqa: B008
            calls.update([name])
            return method(*args)

        monkeypatch.setattr(storage, name, counted)
    with ThreadPoolExecutor(8) as pool:
        admitted = list(pool.map(lambda job: admit(site, job, Roomy.s("job")), jobs))
    assert (Counter(admitted), calls) == ({True: 10, False: 6}, {"commit_and_take": 16})


def test_a_job_that_is_cancelled_after_its_claim_takes_no_place(each_storage):
    site = each_storage
    dispatch(Roomy.s("job"), delay=0.001)
    [job] = site.until(lambda: claim_all(site))
    site.jobs.storage.cancel([job.key])
    assert not admit(site, job, Roomy.s("job"))
    assert list(site.jobs.storage.scan_values("throttle")) == []


@pytest.mark.parametrize(
    ("members", "reasons", "writes", "stored"),
    [
        (3, ["completed", "completed"], [True, True], []),
        (2, ["completed", "completed"], [True, False, True], ["always", "then"]),
        (2, ["completed", "dropped"], [True, False, True], ["always"]),
        (3, ["failed", "failed"], [True, False, True], ["catch"]),
    ],
)
def test_racing_members_try_again_only_over_a_callback(
    each_storage, monkeypatch, members, reasons, writes, stored
):
    site = each_storage
    id, (first, second, *_) = claimed_batch(site, members)
    results = before_next_write(site, monkeypatch, lambda: end(site, second, reasons[1]))
    end(site, first, reasons[0])
    assert (results, callbacks(site)) == (writes, stored)
    assert site.jobs.get_batch(id).pending == members - 2


def test_a_batch_that_is_cancelled_as_its_last_member_ends_runs_no_then(site, monkeypatch):
    id, [member] = claimed_batch(site, 1)
    before_next_write(site, monkeypatch, site.jobs.get_batch(id).cancel)
    end(site, member)
    assert callbacks(site) == ["always"]


def test_busy_members_do_not_hold_up_a_cancellation(site, monkeypatch):
    id, (first, _) = claimed_batch(site, 2)
    results = before_next_write(site, monkeypatch, lambda: end(site, first))
    site.jobs.get_batch(id).cancel()
    status = site.jobs.get_batch(id)
    assert (results, status.cancelled, status.succeeded) == ([True, True], True, 1)


def test_statistics_add_up_without_trying_again(each_storage, monkeypatch):
    site, mine, theirs = each_storage, stats.Stats(), stats.Stats()
    dispatch(Act.s("job"))
    [job] = claim_all(site)
    mine.claimed([job], job.available_at)
    for one in (mine, theirs, theirs):
        one.ended(site.queue, job.name, Outcome(job.claim, "complete", reason="completed"), None)
    results = before_next_write(site, monkeypatch, lambda: theirs.flush(site.jobs.storage))
    mine.flush(site.jobs.storage)
    totals = stats.totals(site.jobs.storage)[site.queue]
    assert (results, totals["completed"], totals["claimed"]) == ([True, True], 3, 1)


@pytest.mark.slow
def test_a_refused_write_puts_no_error_in_the_postgresql_log(start, site, monkeypatch):
    server = start(servers.Postgres)
    site.configure(broker_url=f"jobs+{server.url}")
    dispatch(Distinct.s("warm-up"))
    results = before_next_write(site, monkeypatch, lambda: dispatch(Distinct.s("job")))
    assert (dispatch(Distinct.s("job")).duplicate, results) == (True, [True, False])
    assert "ERROR" not in server.process.logs()


def test_running_out_of_rounds_is_contention(site, monkeypatch):
    dispatch(Distinct.s("warm-up"))
    monkeypatch.setattr(transaction, "MAX_ROUNDS", 3)
    monkeypatch.setattr(site.jobs.storage, "commit", lambda change: False)
    with pytest.raises(Contention):
        dispatch(Distinct.s("job"))
