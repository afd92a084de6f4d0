"""An async Job gets all that a sync one does, however it is run."""

import logging
import signal
import threading

import pytest
from celery import signals

from celery_jobs import dispatch
from tests.execution.async_jobs import (
    AsyncLayered,
    Hooked,
    Layered,
    Looks,
    OnlyAsync,
    SlowCallback,
    enter_tenant,
)
from tests.support import servers
from tests.support.life import Blocking, Stubborn, Timed
from tests.support.shop import plain
from tests.support.twins import AsyncAct

APP = "tests.execution.async_jobs:app"
SLOW_POOLS = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("prefork", "threads", "solo", "gevent")
]


@pytest.fixture(params=["process", "runner", "jobs", *SLOW_POOLS])
def run(request, site):
    """Runs the jobs that have been dispatched, until none is left."""

    def run():
        if request.param == "process":
            site.jobs.process(limit=100)
        elif request.param == "runner":
            request.addfinalizer(site.jobs.runner().start().stop)
        else:
            site.worker(app=APP, pool=request.param)
        site.until(lambda: not site.jobs.storage.queue_counts() or list(site.jobs.failed()))
        assert [job.errors[-1].traceback for job in site.jobs.failed()] == []

    signals.task_prerun.connect(enter_tenant)
    yield run
    signals.task_prerun.disconnect(enter_tenant)


def assert_saw_itself(site, results):
    for result in results:
        views = [[f"looks[{result.id}]", result.id]] * 3
        assert result.get(timeout=10) == {"views": views, "state": "PROGRESS", "task": "looks"}
    assert sorted(site.order("child")) == sorted(result.id for result in results * 2)


def test_it_has_its_current_task_log_context_and_children(site, run):
    results = [dispatch(Looks.s()) for _ in range(3)]
    run()
    assert_saw_itself(site, results)


def test_so_it_has_in_eager_mode(site):
    site.configure(task_always_eager=True, task_store_eager_result=True)
    result = Looks.delay()
    assert [view for view, _ in result.get()["views"]] == [f"looks[{result.id}]"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["redis", "database"])
def test_update_state_with_another_result_backend(both_pools, start, backend):
    site = both_pools
    url = start(servers.Redis).url if backend == "redis" else f"db+sqlite:///{site.folder}/r.db"
    site.configure(result_backend=url, result_serializer="json")
    results = [dispatch(Looks.s()) for _ in range(3)]
    assert results[0].state == "PENDING"  # This makes the database's tables.
    site.worker(app=APP)
    site.until(lambda: len(site.order("child")) == 6)
    assert_saw_itself(site, results)


def test_middleware_of_both_kinds_wraps_handlers_of_both_kinds(site, run):
    results = [dispatch(job.s()) for job in (Layered, AsyncLayered, AsyncLayered, OnlyAsync)]
    run()
    layered = [["async", ["sync", ["async", name]]] for name in ("layered", *["async_layered"] * 2)]
    assert [result.get(timeout=10) for result in results] == [*layered, ["async", "only_async"]]
    steps = [line["label"] for line in site.lines("layer") if line["id"] == results[1].id]
    assert steps == ["async in", "async in", "async out", "async out"]


@pytest.mark.parametrize(
    ("parts", "attempts", "state"),
    [
        ("release", 0, "scheduled"),
        ("abort", 1, "failed"),
        ("abort+raise", 1, "failed"),
        ("release+raise", 1, "scheduled"),
    ],
)
def test_a_verdict_keeps_its_meaning_in_a_task_group(site, parts, attempts, state):
    result = dispatch(AsyncAct.s("job", f"group:{parts}"))
    site.jobs.process(limit=1)
    job = site.jobs.get(result.id)
    assert (job.attempts, job.state.replace("ready", "scheduled")) == (attempts, state)


def test_process_enforces_a_timeout_and_keeps_its_callers_alarm(site):
    results = [dispatch(Timed.s("slow", "sleep:30")), dispatch(Stubborn.s("deaf"))]
    handler, (left, _) = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    site.jobs.process()
    errors = [[error.type for error in site.failure(result).errors] for result in results]
    assert errors == [["SoftTimeLimitExceeded"] * 2, ["TimeLimitExceeded"]]
    assert signal.getsignal(signal.SIGALRM) is handler
    assert signal.getitimer(signal.ITIMER_REAL)[0] == pytest.approx(max(0, left - 3), abs=2)


def test_off_the_main_thread_it_says_that_it_cannot(site, caplog):
    dispatch(Timed.s("slow", "sleep:0.6"))
    with caplog.at_level(logging.WARNING):
        (thread := threading.Thread(target=site.jobs.process)).start()
        thread.join()
    assert site.order("end") == ["slow"]
    assert "The time limit of timed does not apply here" in caplog.text


def test_process_gives_up_on_an_async_job_that_blocks_the_loop(site):
    result = dispatch(Blocking.s())
    site.jobs.process()
    assert site.failure(result).errors[0].type == "TimeLimitExceeded"
    site.ended("blocking")  # Or it would hold up the next test.


def test_celerys_hooks_may_be_async_too(site):
    result = dispatch(Hooked.s())
    site.jobs.process()
    assert (result.get(timeout=1), site.order("hook")) == ("done", ["before_start"])


@pytest.mark.slow
def test_a_callback_that_overruns_the_timeout_leaves_the_outcome(both_pools):
    result = dispatch(SlowCallback.s())
    both_pools.worker(app=APP)
    both_pools.gone(result)
    assert (result.state, both_pools.order()) == ("SUCCESS", ["job"])


SENTRY = """
from tests.support.shop import app, write
import sentry_sdk
class Note(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            write(app, "sentry", event["exception"]["values"][-1]["mechanism"]["type"])
sentry_sdk.init("http://key@localhost/1", transport=Note)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threads", "jobs"])
def test_sentry_hears_of_errors_though_it_was_set_up_after_install(site, kind):
    (site.folder / "watched.py").write_text(SENTRY)
    plain.delay("job", "raise")
    site.worker(app="watched", pool=kind)
    site.until(lambda: "celery" in site.order("sentry"))
