"""Each way for an attempt to end, on each pool and under `process()`."""

import gc
import logging
import time

import pytest
from celery.exceptions import TaskRevokedError

from celery_jobs import dispatch
from celery_jobs.execution.attempt import Attempt
from tests.support.shop import (
    Act,
    Once,
    decorated,
    plain,
    plain_late,
    plain_limited,
    plain_retrying,
)

pytestmark = pytest.mark.slow

#: label: task, script, starts, and the types of the errors among the failed jobs
ENDINGS = {
    "success": (Act, ["ok"], 1, None),
    "recovers": (Act, ["raise", "raise", "ok"], 3, None),
    "exhausted": (Act, ["raise"], 3, ["ValueError"] * 3),
    "one attempt": (Once, ["raise"], 1, ["ValueError"]),
    "decorator form": (decorated, ["raise"], 2, ["ValueError"] * 2),
    "throws": (Act, ["expected"], 1, ["KeyError"]),
    "reject": (Act, ["reject"], 1, ["Reject"]),
    "requeue": (decorated, ["requeue", "requeue", "requeue", "ok"], 4, None),
    "ignore": (Act, ["ignore"], 1, None),
    "self.retry": (Act, ["retry"], 3, ["Retry", "Retry", "MaxRetriesExceededError"]),
    "unpicklable": (Act, ["unpicklable"], 3, ["Unpicklable"] * 3),
    "memory": (decorated, ["memory"], 2, ["MemoryError"] * 2),
    "plain success": (plain, ["ok"], 1, None),
    "plain failure": (plain, ["raise"], 1, ["ValueError"]),
    "plain late failure": (plain_late, ["raise"], 1, ["ValueError"]),
    "plain unpicklable": (plain, ["unpicklable"], 1, ["Unpicklable"]),
    "plain reject": (plain_late, ["reject"], 1, ["Reject"]),
    "plain requeue": (plain_late, ["requeue", "ok"], 2, None),
    "plain ignore": (plain, ["ignore"], 1, None),
    "plain recovers": (plain_retrying, ["raise", "ok"], 2, None),
    "plain exhausted": (plain_retrying, ["raise"], 3, ["ValueError"] * 3),
}


def check_endings(site, step=lambda: None, **options):
    results = {
        label: dispatch(task.s(label, *script), **options)
        for label, (task, script, _, _) in ENDINGS.items()
    }
    expected = {label: (starts, errors) for label, (_, _, starts, errors) in ENDINGS.items()}

    def seen():
        step()
        jobs = {label: site.jobs.get(result.id) for label, result in results.items()}
        return {
            label: (
                len(site.starts(label)),
                job and (job.state != "failed" or [error.type for error in job.errors]),
            )
            for label, job in jobs.items()
        }

    deadline = time.monotonic() + 30
    while seen() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert seen() == expected, site.logs()
    for label in ("exhausted", "unpicklable", "plain unpicklable", "plain exhausted"):
        job = site.jobs.get(results[label].id)
        assert (job.args[0], job.attempts) == (label, expected[label][0])
        for error in job.errors:
            assert error.message == f"{label} went wrong"
            assert "in act" in error.traceback


def test_endings_under_a_worker(anywhere, pool):
    worker = anywhere.worker(pool=pool)
    check_endings(anywhere)
    assert worker.alive


def test_endings_under_process(anywhere):
    check_endings(anywhere, lambda: anywhere.jobs.process(100))


@pytest.mark.parametrize("settings", [{"result_backend": None}, {"task_ignore_result": True}])
def test_endings_without_results_or_a_key(site, settings):
    site.configure(jobs_key=None, **settings).worker()
    check_endings(site)


def test_endings_on_the_blocking_loop(site, pool):
    (site.folder / "blocking.py").write_text(
        "from tests.support.shop import app\napp.Worker.should_use_eventloop = lambda self: False\n"
    )
    site.worker(pool=pool, app="blocking").ready()
    check_endings(site)
    assert site.app.control.ping(limit=1, timeout=10) == [{"w0@x": {"ok": "pong"}}]


def test_endings_under_the_spawn_start_method(site):
    site.worker(worker_pool_start_method="spawn")
    check_endings(site)
    assert dispatch(Act.s("result", data="secret")).get(timeout=10) == "secret"
    assert b"secret" not in site.stored_bytes()


def test_the_wait_grows_linearly(anywhere):
    anywhere.worker().ready()
    anywhere.failure(dispatch(Act.s("job", "raise")))
    first, second, third = (start["time"] for start in anywhere.starts())
    assert (second - first >= 0.2, third - second >= 0.4) == (True, True)


def test_sys_exit_in_a_job_is_a_crash(both_pools, pool):
    site = both_pools
    worker = site.worker(pool=pool)
    assert site.failure(dispatch(decorated.s("job", "exit"))).attempts == 2
    dispatch(Act.s("next"))
    site.ended("next")
    assert worker.alive


def test_a_plain_task_that_crashes_or_times_out_is_captured_once(anywhere):
    anywhere.worker(worker_lost_wait=0.1)
    killed = dispatch(plain.s("killed", "kill"))
    slow = dispatch(plain_limited.s("slow", "sleep:30"))
    assert [e.type for e in anywhere.failure(killed).errors] == ["WorkerLostError"]
    assert [e.type for e in anywhere.failure(slow).errors] == ["TimeLimitExceeded"]
    assert (len(anywhere.starts()), len(list(anywhere.jobs.failed()))) == (2, 2)


def test_plain_tasks_keep_their_ack_rules_when_the_worker_dies(both_pools):
    site = both_pools
    early = dispatch(plain.s("early", "wait:never"))
    dispatch(plain_late.s("late", "wait:never", "ok"))
    worker = site.worker()
    site.until(lambda: len(site.starts()) == 2 and site.jobs.storage.get(early.id).started)
    worker.kill()
    site.worker()
    assert site.failure(early).errors[0].type == "WorkerLostError"
    site.ended("late")
    assert len(site.starts("early")) == 1


@pytest.mark.parametrize(("keep", "kept"), [(2, ["4", "3", "job"]), ("0", ["job"])])
def test_only_the_latest_failures_of_plain_tasks_are_kept(anywhere, keep, kept):
    anywhere.configure(jobs_task_failures=keep)
    dispatch(Once.s("job", "raise"))
    anywhere.jobs.process()
    for n in range(5):
        dispatch(plain.s(str(n), "raise"))
    assert anywhere.jobs.process() == 5
    assert [job.args[0] for job in anywhere.jobs.failed()] == kept


def test_an_expired_job_is_dropped(anywhere):
    result = dispatch(Act.s("late"), expires=0.01)
    anywhere.worker(pool="solo")
    with pytest.raises(TaskRevokedError):
        result.get(timeout=30)
    anywhere.gone(result)
    assert anywhere.starts() == []


@pytest.mark.parametrize("how", ["raise", "retry", "expected", "reject", "ignore"])
def test_a_failed_attempt_leaves_nothing_for_the_garbage_collector(site, how, monkeypatch):
    monkeypatch.setattr(logging.getLogger("celery"), "propagate", False)  # pytest keeps records.
    monkeypatch.setattr(logging.getLogger("celery"), "handlers", [logging.NullHandler()])
    site.configure(task_annotations={"act": {"retry_delay": 0}})
    dispatch(Act.s("job", how))
    gc.collect()
    before = sum(type(one) is Attempt for one in gc.get_objects())
    gc.disable()
    try:
        assert site.jobs.process()
        assert sum(type(one) is Attempt for one in gc.get_objects()) == before
    finally:
        gc.enable()
