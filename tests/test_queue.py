"""Listing, retrying and deleting jobs, and running them with `process`."""

import dataclasses
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, SoftTimeLimitExceeded

import celery_jobs
from celery_jobs import ChordFailed, JobNotFound, NotListable, dispatch, dispatch_many
from celery_jobs.message import Message
from tests.support.shop import Act, Once, add, echo, note, plain


def test_a_queued_job_describes_itself(site):
    before = datetime.now(UTC)
    result = dispatch(Act.s("job", data={"k": 1}), priority=3, delay=60, queue="mail")
    job = celery_jobs.get(f" {result.id}\n")
    assert (job.id, job.name, job.queue, job.priority) == (result.id, "act", "mail", 3)
    assert (job.state, job.attempts, job.max_attempts) == ("scheduled", 0, 3)
    assert (job.args, job.kwargs) == (("job",), {"data": {"k": 1}})
    assert (job.failed_at, job.fail_reason, job.errors) == (None, None, ())
    assert before <= job.created_at <= datetime.now(UTC)
    assert abs(job.available_at - job.created_at - timedelta(seconds=60)) < timedelta(seconds=1)
    assert "data" not in repr(job)
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.priority = 4
    assert celery_jobs.get("unknown") is None


def test_pending_is_by_priority_then_age(site):
    for label, priority, delay, queue in [
        ("a", 0, 60, "x"),
        ("b", 5, 0, "y"),
        ("c", 0, 0, "y"),
        ("d", -1, 0, "x"),
    ]:
        dispatch(Act.s(label), priority=priority, delay=delay, queue=queue)
    assert [job.args[0] for job in celery_jobs.pending()] == ["b", "a", "c", "d"]
    assert [job.args[0] for job in celery_jobs.pending("x")] == ["a", "d"]
    assert (celery_jobs.pending_count(), celery_jobs.pending_count("y")) == (4, 2)


def test_jobs_are_listed_beside_any_broker(beside):
    result = dispatch(Act.s("job"), delay=60)
    assert [job.id for job in beside.jobs.pending()] == [result.id]


def test_failed_jobs_filter_delete_and_flush(site):
    first = dispatch(Once.s("1", "raise"))
    dispatch(plain.s("2", "raise"))
    celery_jobs.process()
    dispatch(Once.s("3", "raise"), queue="other")
    celery_jobs.process()

    def labels(**filters):
        return [job.args[0] for job in celery_jobs.failed(**filters)]

    assert (labels(), labels(queue="other"), labels(name=Once)) == (list("321"), ["3"], list("31"))
    celery_jobs.delete_failed(first.id)
    assert (labels(), celery_jobs.flush_failed(), labels()) == (["3", "2"], 2, [])
    waiting = dispatch(Act.s("waiting"))
    for action in (celery_jobs.retry_failed, celery_jobs.delete_failed):
        for id in (first.id, waiting.id):
            with pytest.raises(JobNotFound, match=id):
                action(id)


@pytest.mark.parametrize("task", [Once, plain])
def test_a_retry_keeps_all_but_the_attempts_expiry_and_result(anywhere, task):
    options = {"priority": 7} if task is Once else {}
    script = task.s("job", "raise", "ok", data="x" * 5000)
    result = dispatch(script, headers={"tenant": 9}, expires=1.5, **options)
    anywhere.jobs.process()
    assert result.state == "FAILURE"

    def retry(_):
        try:
            return anywhere.jobs.retry_failed(result.id) is None
        except JobNotFound:
            return False

    with ThreadPoolExecutor(2) as operators:
        assert sorted(operators.map(retry, range(2))) == [False, True]
    job = anywhere.jobs.get(result.id)
    assert (job.state, job.attempts, len(job.errors)) == ("ready", 0, 1)
    assert (job.queue, job.priority) == (anywhere.queue, options.get("priority", 0))
    result = anywhere.app.AsyncResult(result.id)
    assert result.state == "PENDING"
    time.sleep(1.5)
    assert anywhere.jobs.process() == 1
    assert result.get(timeout=1) == "x" * 5000
    assert [start["headers"] for start in anywhere.starts()] == [{"tenant": 9}] * 2


def test_a_time_limit_that_lands_while_a_payload_is_read_reaches_the_caller(site, monkeypatch):
    result = dispatch(Once.s("job", "raise"))
    site.jobs.process()

    def interrupted(*args):
        raise SoftTimeLimitExceeded

    monkeypatch.setattr(Message, "payload", interrupted)
    for call in (lambda: site.jobs.get(result).args, lambda: site.jobs.retry_failed(result)):
        with pytest.raises(SoftTimeLimitExceeded):
            call()
    assert site.jobs.get(result).state == "failed"


def test_a_retried_step_carries_its_chain_on(anywhere):
    result = dispatch(chain(Once.s("job", "raise", "ok", data=1), add.s(2)))
    anywhere.jobs.process()
    assert anywhere.app.AsyncResult(result.id).state == "FAILURE"
    anywhere.jobs.retry_failed(result.parent.id)
    assert anywhere.app.AsyncResult(result.id).state == "PENDING"
    anywhere.jobs.process()
    assert result.get(timeout=5) == 3


def test_a_member_of_a_failed_chord_is_retried_only_alone(anywhere):
    result = dispatch(chord([Once.s("job", "raise", "ok"), add.s(1, 1)], note.s(label="body")))
    anywhere.jobs.process()
    with pytest.raises(ChordError, match="job went wrong"):
        anywhere.app.AsyncResult(result.id).get(timeout=5)
    [job] = anywhere.jobs.failed()
    with pytest.raises(ChordFailed, match="alone=True"):
        anywhere.jobs.retry_failed(job.id)
    anywhere.jobs.retry_failed(job.id, alone=True)
    assert anywhere.jobs.process() == 1
    assert anywhere.order("end") == ["job"]


def test_results_groups_and_chords_need_no_other_server(anywhere):
    anywhere.worker()
    flaky = Act.s("flaky", "raise", "ok", data=5)
    assert dispatch(group(add.s(n, n) for n in range(4))).get(timeout=30) == [0, 2, 4, 6]
    nested = chord(
        [flaky, add.s(1, 1) | add.s(1), chord([echo.s(1), echo.s(2)], echo.s())], echo.s()
    )
    assert dispatch(nested | add.s([0])).get(timeout=30) == [5, 3, [1, 2], 0]
    result = dispatch(echo.s("kept"))
    assert pickle.loads(pickle.dumps(result)).get(timeout=30) == "kept"


def test_a_chord_member_that_runs_twice_counts_once(site):
    result = dispatch(chord([echo.s(1), echo.s(2).set(countdown=0.5)], note.s()))
    first = next(site.jobs.storage.pending())
    again = celery_jobs.storage.NewJob(
        first.id, first.name, first.queue, first.priority, first.message
    )
    site.jobs.storage.push([again])
    assert (site.jobs.process(), site.lines("end")) == (2, [])
    site.until(site.jobs.process)
    site.jobs.storage.push([again])
    site.jobs.process()
    assert (result.get(timeout=1), len(site.lines("end"))) == ([1, 2], 1)


def test_results_expire(site):
    site.configure(result_expires=0.2)
    id = dispatch(echo.s(1)).id
    site.jobs.process()
    site.until(lambda: site.other_app().AsyncResult(id).state == "PENDING", 5)


def test_process_runs_up_to_its_limit_from_the_queues_given(site):
    dispatch_many(Act.s(str(n)) for n in range(12))
    dispatch(Act.s("mail"), queue="mail")
    dispatch(Act.s("later"), delay=60)
    assert (celery_jobs.process(0), celery_jobs.process(queues=[site.queue])) == (0, 10)
    assert celery_jobs.process(queues=" mail, nothing") == 1
    assert (celery_jobs.process(), celery_jobs.process(), site.jobs.pending_count()) == (2, 0, 1)


def test_process_serves_queues_that_only_other_processes_have_named(site):
    site.other_app().send_task("act", ["job"], queue="mail")
    assert site.jobs.process() == 1


def test_process_keeps_its_lease_and_takes_over_ended_ones(site):
    site.configure(jobs_lease=1)
    dispatch(Act.s("long", "sleep:2.5"))
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(celery_jobs.process)
        site.started("long")
        while not running.done():
            assert site.jobs.process() == 0
            time.sleep(0.1)
    dispatch(Act.s("orphan"))
    site.jobs.storage.claim(celery_jobs.storage.ClaimRequest([site.queue], 1, 0.01))
    site.until(site.jobs.process)
    assert site.order() == ["long", "orphan"]


def test_a_storage_with_only_the_core_runs_jobs(site):
    site.configure(
        broker_url="jobs://", shop_folder_storage=str(site.folder / "jobs"), result_backend=None
    )
    site.worker()
    result = dispatch(Act.s("job", "raise", "raise", "raise", "ok"))
    assert site.failure(result) == site.jobs.get(result.id)
    site.jobs.retry_failed(result.id)
    site.ended("job")
    with pytest.raises(NotListable, match="FolderStorage"):
        site.jobs.pending()
