"""Rules in combination with retries, cancels and expiry, on the fixture's clock."""

import pytest

import celery_jobs
from celery_jobs import ConfigurationError, Debounce, Job, Release, Unique, dispatch
from celery_jobs.testing import job_queue  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def jobs_app(site):
    return site.app


@pytest.fixture
def define(job_queue):
    def define(**options):
        @job_queue.app.task(base=Job, bind=True, shared=False, name="job", **options)
        def job(self, value):
            define.runs.append(value)
            if value == "flaky" and not self.request.retries:
                raise ValueError(value)
            if value == "never":
                raise Release(10)

        return job

    define.runs = []
    return define


@pytest.mark.parametrize("how", ["cancelled", "expired"])
def test_a_job_that_will_never_run_refuses_no_duplicate(job_queue, define, how):
    job = define(unique=True)
    first = job.apply_async([1], countdown=3600, expires=60)
    assert dispatch(job.s(1)).duplicate
    job_queue.cancel(first) if how == "cancelled" else job_queue.advance(61)
    second = dispatch(job.s(1), delay=7200)
    job_queue.advance(3600)
    assert job_queue.run() == 0
    assert dispatch(job.s(1)).id == second.id != first.id
    assert job_queue.drain() == 1


def test_a_retry_does_not_wait_for_the_minimum_again(job_queue, define):
    job = define(minimum_count=2)
    celery_jobs.dispatch_many([job.s("flaky"), job.s("fine")])
    job_queue.drain()
    dispatch(job.s("alone"))
    job_queue.drain()
    assert define.runs == ["flaky", "fine", "flaky"]


def test_a_debounced_retry_never_follows_a_later_dispatch(job_queue, define):
    job = define(debounce=Debounce(5, key=lambda value: 1))
    dispatch(job.s("flaky"))
    job_queue.advance(5)
    job_queue.run()
    dispatch(job.s("new"))
    job_queue.drain()
    dispatch(job.s("flaky"))
    job_queue.drain()
    assert define.runs == ["flaky", "new", "flaky", "flaky"]


def test_a_cancelled_batch_does_not_wait_for_delayed_members(job_queue, define):
    job = define(unique=True)
    original = dispatch(job.s("original"), delay=999)
    with job_queue.batch(always=job.si("always")) as batch:
        batch.add(job.s("late"), delay=999)
        repeat = batch.add(job.s("original"))
    assert (repeat.duplicate, repeat.id) == (True, original.id)
    job_queue.get_batch(batch.id).cancel()
    job_queue.run()
    assert (define.runs, job_queue.get_batch(batch.id).dropped) == (["always"], 2)
    assert [one.id for one in job_queue.pending()] == [original.id]
    job_queue.drain()
    assert (define.runs, job_queue.get_batch(batch.id).pending) == (["always", "original"], 0)


@pytest.mark.parametrize("until", ["finished", "started"])
def test_batches_wait_for_the_job_that_their_duplicate_repeats(job_queue, define, until):
    broken = [True]

    class Shared(Job):
        name = f"shared until {until}"
        unique, max_attempts = Unique(until=until), 1

        def handle(self):
            assert not broken

    job, original = define(), dispatch(Shared.s(), delay=999)
    for name in "ab":
        with job_queue.batch(then=job.si(f"then {name}"), catch=job.si(f"catch {name}")) as batch:
            batch.add(Shared.s()), batch.add(Shared.s())
    assert (job_queue.run(), job_queue.get_batch(batch.id).total) == (0, 1)
    job_queue.drain()
    assert define.runs == ["catch a", "catch b"]
    broken.clear()
    job_queue.retry_failed(original)
    job_queue.drain()
    assert define.runs[2:] == ["then a", "then b"]


@pytest.mark.parametrize("delay", [0, 999])
@pytest.mark.parametrize("other", ["sender", "batch", "cancelled batch", "sender afterwards"])
def test_cancelling_a_batch_spares_a_member_that_others_rely_on(job_queue, define, other, delay):
    job = define(unique=True)
    with job_queue.batch() as owner:
        owner.add(job.s("shared"), delay=delay)
    if other == "sender":
        assert dispatch(job.s("shared")).duplicate
    elif "batch" in other:
        with job_queue.batch(then=job.si("then")) as borrower:
            borrower.add(job.s("shared"))
        if other == "cancelled batch":
            job_queue.get_batch(borrower.id).cancel()
    job_queue.get_batch(owner.id).cancel()
    if other == "sender afterwards":
        assert not dispatch(job.s("shared")).duplicate
    job_queue.drain()
    assert define.runs == {"batch": ["shared", "then"], "cancelled batch": []}.get(
        other, ["shared"]
    )
    assert job_queue.get_batch(owner.id).finished


def test_a_failed_member_of_a_cancelled_batch_can_be_retried(job_queue, define):
    job = define(max_attempts=1)
    with job_queue.batch() as batch:
        failed = batch.add(job.s("flaky"))
        batch.add(job.s("late"), delay=999)
    job_queue.run()
    job_queue.get_batch(batch.id).cancel()
    job_queue.retry_failed(failed)
    job_queue.drain()
    assert (define.runs, job_queue.get(failed).state) == (["flaky", "flaky"], "failed")


def test_a_duplicate_of_a_failed_job_fails_its_batch(job_queue, define):
    job = define(unique=Unique(period=60), max_attempts=1)
    dispatch(job.s("flaky"))
    job_queue.run()
    with job_queue.batch(then=job.si("then"), catch=job.si("catch")) as batch:
        batch.add(job.s("flaky"))
    job_queue.drain()
    assert (define.runs, job_queue.get_batch(batch.id).failed) == (["flaky", "catch"], 1)


def test_delay_works_as_a_signatures_option(job_queue, define):
    job = define()
    dispatch(job.s(1).set(delay=500))
    job.apply_async([2], delay="500")
    dispatch(job.s(3).set(delay=500), delay=0)
    assert (job_queue.run(), job_queue.drain()) == (1, 2)


def test_mistakes_are_named(job_queue, define):
    job = define(unique=Unique(key=lambda self, value: value))
    with pytest.raises(ConfigurationError, match="unique key of job must take"):
        dispatch(job.s(1))
    with pytest.raises(LookupError, match="no task 'Job'"):
        job_queue.assert_not_dispatched("Job")


@pytest.mark.slow
def test_drain_gives_up_on_a_job_without_end(job_queue, define):
    dispatch(define().s("never"))
    with pytest.raises(AssertionError, match="job seems to run without end"):
        job_queue.drain()
