"""One write stores an outcome, frees the job's locks, and puts its follow-ups through the rules."""

import pytest

from celery_jobs import dispatch
from celery_jobs.flow import engine
from celery_jobs.storage import ClaimRequest, NewJob, Outcome, Value
from tests.support.flows import Debounced, DistinctByData
from tests.support.shop import Act


def claimed(site, signature):
    dispatch(signature)
    [job] = site.jobs.storage.claim(ClaimRequest([site.queue], 1, 30))
    return job


def follow_up(id, locks=""):
    return NewJob(id, "act", "next", 0, b"", ties=locks)


def completed(job, *follow_ups):
    values = [Value("result", b"1")]
    return job, Outcome(
        job.claim, "complete", reason="completed", follow_ups=follow_ups, values=values
    )


def test_follow_ups_are_stored_once_and_obey_their_locks(each_storage):
    site, storage = each_storage, each_storage.jobs.storage
    job = claimed(site, DistinctByData.s("job", data=1))
    taken = dispatch(DistinctByData.s("taken", data=2), delay=600)
    earlier = dispatch(Debounced.s("earlier"), delay=600)
    ended = completed(
        job,
        follow_up("same key as the job", job.locks),
        follow_up("duplicate", storage.get(taken.id).locks),
        follow_up("debounced", storage.get(earlier.id).locks),
        follow_up("plain"),
    )
    assert engine.store_outcomes(storage, [ended]) == {"duplicate": taken.id}
    assert engine.store_outcomes(storage, [ended]) == {}
    stored = [one.id for one in storage.pending("next")]
    assert stored == ["same key as the job", "debounced", "plain"]
    assert (storage.get(earlier.id).cancelled, storage.get_values(["result"])) == (True, [b"1"])


def test_a_lost_claim_stores_no_follow_up_and_frees_no_lock(each_storage):
    site, storage = each_storage, each_storage.jobs.storage
    job = claimed(site, DistinctByData.s("job"))
    storage.finish([Outcome(job.claim, "release")])
    engine.store_outcomes(storage, [completed(job, follow_up("next", job.locks))])
    assert (storage.count("next"), dispatch(DistinctByData.s("again")).duplicate) == (0, True)


@pytest.mark.parametrize(
    ("action", "reason", "counts"),
    [
        ("complete", "completed", (1, 0, 0)),
        ("complete", "dropped", (0, 0, 1)),
        ("fail", "failed", (0, 1, 0)),
        ("fail", "refused", (0, 1, 0)),
        ("requeue", "retry", (0, 0, 0)),
        ("requeue", "interrupted", (0, 0, 0)),
        ("release", "skipped", (0, 0, 0)),
    ],
)
def test_a_repeated_write_counts_a_member_once(site, action, reason, counts):
    with site.jobs.batch() as batch:
        batch.add(Act.s("member"))
    [job] = site.jobs.storage.claim(ClaimRequest([site.queue], 1, 30))
    for _ in range(2):
        engine.store_outcomes(site.jobs.storage, [(job, Outcome(job.claim, action, reason=reason))])
    status = site.jobs.get_batch(batch.id)
    assert (status.succeeded, status.failed, status.dropped) == counts
