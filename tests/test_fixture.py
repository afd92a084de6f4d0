"""The `job_queue` fixture, as a user's tests see it."""

from datetime import date, timedelta

import pytest
from celery import Celery, chord

import celery_jobs
from celery_jobs import Job, Throttle, dispatch
from celery_jobs.testing import job_queue  # noqa: F401
from tests.support.servers import free_port

# ruff: noqa: F811


@pytest.fixture(params=["redis", "amqp", "django"])
def jobs_app(request):
    """Nothing listens on its broker's port."""
    app, where = Celery("user"), f"127.0.0.1:{free_port()}"
    celery_jobs.install(app)
    if request.param == "django":
        settings = {"CELERY_BROKER_URL": f"redis://{where}", "CELERY_TASK_ALWAYS_EAGER": True}
        app.config_from_object(settings, namespace="CELERY")
    else:
        app.conf.update(broker_url=f"{request.param}://{where}", result_backend=f"redis://{where}")
    app.conf.jobs_key = "k" * 32
    before = app.conf.broker_write_url, app.conf.task_always_eager
    yield app
    assert (app.conf.broker_write_url, app.conf.task_always_eager) == before
    assert app.backend.as_uri() != "jobs://"


def test_a_retry_timeline_follows_the_clock(job_queue):
    @job_queue.app.task(base=Job, shared=False)
    def flaky():
        raise ValueError("no")

    result = dispatch(flaky.s())
    runs = [job_queue.run()]
    for seconds in (25, 5, 55, timedelta(seconds=5), 1000):
        job_queue.advance(seconds)
        runs.append(job_queue.run())
    assert runs == [1, 0, 1, 0, 1, 0]
    times = [error.time for error in job_queue.get(result).errors]
    assert 90 <= (times[2] - times[0]).total_seconds() < 95


def test_drain_skips_delays_and_throttles_and_runs_canvases(job_queue):
    @job_queue.app.task(base=Job, shared=False, throttle=Throttle(1, per=3600))
    def slow(n):
        return n

    @job_queue.app.task(shared=False)
    def total(numbers):
        return sum(numbers)

    result = dispatch(chord([slow.s(n) for n in range(4)], total.s()), delay=86_400)
    assert job_queue.run() == 0
    assert job_queue.drain() == 5
    assert result.get(timeout=1) == 6


def test_assertions_on_what_was_dispatched(job_queue):
    @job_queue.app.task(base=Job, shared=False, unique=True)
    def remind(who: str, day: date, loud: bool = False):
        pass

    job_queue.assert_not_dispatched()
    for _ in range(2):
        dispatch(remind.s("ada", date(2030, 1, 2)), priority=4)
    assert job_queue.run() == len(job_queue.dispatched(remind)) == 1
    assert job_queue.assert_dispatched(remind, day=date(2030, 1, 2), who="ada").priority == 4
    with pytest.raises(AssertionError, match=r"These were:\n.*remind \('ada'"):
        job_queue.assert_dispatched(remind, "bob", date(2030, 1, 2))
    with pytest.raises(AssertionError, match="remind"):
        job_queue.assert_not_dispatched(remind.name)
