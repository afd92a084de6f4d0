"""A task id is a label that users repeat. Rules must tell the jobs that share one apart."""

import pytest
from celery import chord

from celery_jobs import ConfigurationError, Debounce, Unique, batch, dispatch, dispatch_many
from celery_jobs.flow import engine
from celery_jobs.storage import ClaimRequest, Outcome
from tests.support.flows import DistinctByData, by_data, variant
from tests.support.shop import Act

Slow = variant("slowly_debounced", debounce=Debounce(3600, key=by_data))
Daily = variant("daily", unique=Unique(key=by_data, period=86400), max_attempts=1)


def waiting(site):
    return sorted(job.args[0] for job in site.jobs.pending())


def cancel_latest(site, id):
    site.jobs.storage.cancel([site.jobs.storage.get(id).key])


@pytest.mark.parametrize("ids", ["xxx", "xyx", "xyz", "xxy"])
@pytest.mark.parametrize("together", [False, True])
def test_debounce_keeps_only_the_last_dispatch(each_storage, ids, together):
    calls = [Slow.s(str(n)).set(task_id=id) for n, id in enumerate(ids)]
    dispatch_many(calls) if together else list(map(dispatch, calls))
    assert (each_storage.jobs.process(), waiting(each_storage)) == (0, ["2"])
    dispatch(Slow.s("after the others were dropped"))
    assert waiting(each_storage) == ["after the others were dropped"]


def test_debounce_replaces_no_other_job_of_that_id(each_storage):
    dispatch(Act.s("unrelated"), task_id="x", delay=600)
    dispatch(Slow.s("other key", data=1), task_id="x")
    dispatch(Slow.s("old", data=2), task_id="x")
    dispatch(Slow.s("new", data=2))
    assert waiting(each_storage) == ["new", "other key", "unrelated"]


def test_debounce_notices_a_racing_dispatch_of_the_same_id(each_storage, monkeypatch):
    storage = each_storage.jobs.storage
    dispatch(Slow.s("first"), task_id="x")

    def let_another_in_first(change):
        monkeypatch.undo()
        dispatch(Slow.s("second"), task_id="x")
        return storage.commit(change)

    monkeypatch.setattr(storage, "commit", let_another_in_first)
    dispatch(Slow.s("third"), task_id="x")
    assert waiting(each_storage) == ["third"]


@pytest.mark.parametrize("end", ["dropped", "completed"])
def test_a_cancelled_job_does_not_free_the_key_of_its_successor(each_storage, end):
    site, storage = each_storage, each_storage.jobs.storage
    dispatch(DistinctByData.s("first"), task_id="x")
    [first] = storage.claim(ClaimRequest([site.queue], 1, 30))
    cancel_latest(site, "x")
    assert not dispatch(DistinctByData.s("second"), task_id="x", delay=600).duplicate
    engine.store_outcomes(storage, [(first, Outcome(first.claim, "complete", reason=end))])
    assert dispatch(DistinctByData.s("third")).duplicate


def test_a_member_of_a_cancelled_batch_does_not_free_the_key_of_its_successor(site):
    with site.jobs.batch() as batch:
        batch.add(DistinctByData.s("first"), task_id="x")
    site.jobs.get_batch(batch.id).cancel()
    assert not dispatch(DistinctByData.s("second"), task_id="x", delay=600).duplicate
    assert dispatch(DistinctByData.s("awaits the second")).duplicate
    site.jobs.process()
    assert (site.order(), dispatch(DistinctByData.s("third")).duplicate) == ([], True)


@pytest.mark.parametrize("cancelled", ["holder", "other"])
def test_a_unique_key_goes_by_its_holder_and_no_other_job_of_that_id(each_storage, cancelled):
    dispatch(DistinctByData.s("holder"), task_id="x", delay=600)
    if cancelled == "holder":
        cancel_latest(each_storage, "x")
    dispatch(Act.s("other"), task_id="x", delay=600)
    if cancelled == "other":
        cancel_latest(each_storage, "x")
    assert dispatch(DistinctByData.s("next")).duplicate == (cancelled == "other")


def test_a_cancelled_job_of_the_same_id_does_not_let_two_into_one_write(site):
    dispatch(DistinctByData.s("cancelled"), task_id="x")
    cancel_latest(site, "x")
    dispatch_many([DistinctByData.s("kept").set(task_id="x"), DistinctByData.s("duplicate")])
    assert waiting(site) == ["kept"]


def test_a_period_is_not_ended_by_cancelling_another_job_of_that_id(site):
    dispatch(Daily.s("ran"), task_id="report")
    dispatch(Act.s("other"), task_id="report", delay=600)
    site.jobs.process()
    cancel_latest(site, "report")
    assert dispatch(Daily.s("again")).duplicate


def test_a_job_does_not_read_as_cancelled_for_an_earlier_one_of_its_id(each_storage):
    jobs = each_storage.jobs
    jobs.cancel(dispatch(Act.s("old"), task_id="x")), jobs.process()
    result = dispatch(Act.s("new", data=2), task_id="x")
    assert (result.state, jobs.process(), result.get(timeout=1)) == ("PENDING", 1, 2)


def test_a_frozen_chord_runs_each_time_that_it_is_dispatched(each_storage):
    canvas = chord([Act.s("a"), Act.s("b")], Act.si("body"))
    canvas.freeze()
    for _ in range(2):
        dispatch(canvas), each_storage.jobs.process()
    assert each_storage.order() == ["a", "b", "body"] * 2


def add_to_a_batch(calls):
    with batch() as members:
        list(map(members.add, calls))


@pytest.mark.parametrize(
    "send", [dispatch_many, add_to_a_batch, lambda calls: dispatch(chord(calls, Act.si("body")))]
)
def test_an_id_is_refused_where_it_could_not_tell_two_calls_apart(site, send):
    with pytest.raises(ConfigurationError, match=r"'x'.*its own"):
        send([DistinctByData.s(str(n), data=n).set(task_id="x") for n in range(2)])
    assert waiting(site) == []
