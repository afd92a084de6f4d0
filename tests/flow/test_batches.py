"""Batches."""

import pytest

import celery_jobs
from celery_jobs import ConfigurationError, dispatch, get_batch
from celery_jobs.flow import batches, engine
from tests.support.flows import APP, Alone, Bulk, Distinct, Report
from tests.support.shop import Act, Once, plain


def reported():
    return celery_jobs.batch(**{when: Report.s(when) for when in ("then", "catch", "always")})


def reports(site):
    return sorted((line["label"], line["counts"]) for line in site.lines("report"))


def test_then_and_always_run_when_all_succeed(anywhere):
    with reported() as batch:
        results = [batch.add(Act.s("flaky", "raise", "ok")), batch.add(Alone.s("a"), priority=1)]
        batch.add(Bulk.s("b")), batch.add(Bulk.s("c"))
        assert anywhere.jobs.pending_count() == 0
    assert (get_batch(batch.id).progress, get_batch(batch.id).pending) == (0, 4)
    anywhere.worker(app=APP)
    anywhere.until(lambda: len(reports(anywhere)) == 2)
    assert reports(anywhere) == [("always", [4, 4, 0, 0]), ("then", [4, 4, 0, 0])]
    assert (get_batch(batch.id).finished, results[0].state, get_batch("none")) == (
        True,
        "SUCCESS",
        None,
    )


def test_failed_members_fire_catch_once_and_can_still_complete_the_batch(anywhere):
    with reported() as batch:
        batch.add(Act.s("good"))
        bad = [batch.add(Once.s(name, "raise", "raise", "ok")) for name in "xy"]
    anywhere.jobs.process()
    assert reports(anywhere) == [("always", [3, 1, 2, 0]), ("catch", [3, 1, 2, 0])]
    for _ in range(2):
        assert len(reports(anywhere)) == 2
        for result in bad:
            anywhere.jobs.retry_failed(result.id)
        anywhere.jobs.process()
    assert reports(anywhere)[2:] == [("then", [3, 3, 0, 0])]


def test_counts_are_exact_under_racing_workers_and_a_kill(anywhere):
    anywhere.configure(task_ignore_result=True)
    with reported() as batch:
        for n in range(1200):
            batch.add(Act.s(str(n)))
    workers = [anywhere.worker(app=APP) for _ in range(2)]
    anywhere.until(lambda: get_batch(batch.id).succeeded > 100)
    workers[0].kill()
    anywhere.until(
        lambda: len(reports(anywhere)) == 2 and not anywhere.jobs.storage.queue_counts(), 50
    )
    assert reports(anywhere) == [("always", [1200, 1200, 0, 0]), ("then", [1200, 1200, 0, 0])]


def test_an_empty_batch_finishes_and_duplicates_count_once(site):
    dispatch(Distinct.s("taken"))
    with reported():
        pass
    with celery_jobs.batch() as batch:
        same = Act.s("same").set(task_id="same")
        for signature in (same, same, Distinct.s("new"), Distinct.s("new"), Distinct.s("taken")):
            batch.add(signature)
    site.jobs.process()
    assert reports(site) == [("always", [0] * 4), ("then", [0] * 4)]
    assert (get_batch(batch.id).total, get_batch(batch.id).finished) == (3, True)


def test_a_batch_that_is_stored_in_parts_finishes_only_once_sealed(site, monkeypatch):
    store = engine.store

    def store_and_run(*args):
        found = store(*args)
        site.jobs.process(2000)
        progress.append(len(reports(site)))
        return found

    progress = []
    monkeypatch.setattr(engine, "store", store_and_run)
    monkeypatch.setattr("celery_jobs.publish.buffer.CHUNK_JOBS", 2)
    with reported() as batch:
        for n in range(5):
            batch.add(Act.s(str(n)))
    assert progress == [0, 0, 2]


def test_a_batch_whose_sender_dies_halfway_is_cancelled(site, monkeypatch):
    store = engine.store

    def store_and_die(*args):
        store(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "store", store_and_die)
    monkeypatch.setattr("celery_jobs.publish.buffer.CHUNK_JOBS", 2)
    monkeypatch.setattr(batches, "ABANDONED_SECONDS", 0.2)
    with pytest.raises(KeyboardInterrupt), reported() as batch:  # noqa: PT012
        for n in range(5):
            batch.add(Act.s(str(n)))
    site.until(lambda: site.jobs.process() and reports(site))
    assert ([label for label, _ in reports(site)], get_batch(batch.id).cancelled) == (
        ["always"],
        True,
    )


def test_an_exception_in_the_block_leaves_nothing(site):
    with pytest.raises(ConfigurationError, match="base=Job"), reported() as batch:  # noqa: PT012
        for n in range(1100):
            batch.add(Act.s(str(n)))
        batch.add(plain.s("no Job"))
    assert (site.jobs.pending_count(), get_batch(batch.id)) == (0, None)
    with pytest.raises(ConfigurationError, match="has ended"):
        batch.add(Act.s("late"))


def test_cancel_drops_what_has_not_started(anywhere):
    with reported() as batch:
        for n in range(4):
            batch.add(Act.s(str(n), data="hush"))
    assert b"hush" not in anywhere.stored_bytes()
    anywhere.jobs.process(1)
    get_batch(batch.id).cancel()
    anywhere.jobs.process()
    assert (anywhere.order(), reports(anywhere)) == (["0"], [("always", [4, 1, 0, 3])])


def test_a_batch_runs_at_once_in_eager_mode(site):
    site.configure(task_always_eager=True)
    with reported() as batch:
        batch.add(Act.s("a"))
    assert [label for label, _ in reports(site)] == ["always", "then"]


def test_members_that_had_ended_when_their_child_died_count_once(own_pool):
    site = own_pool.configure(task_ignore_result=True)
    with reported() as batch:
        for n in range(300):
            batch.add(Act.s(str(n), *(["kill", "ok"] if n == 250 else [])))
    site.worker(app=APP, concurrency=1)
    site.until(lambda: len(reports(site)) == 2)
    assert (reports(site)[1], len(site.starts())) == (("then", [300, 300, 0, 0]), 301)
