"""A lease follows its job: one that runs keeps it, and one that a stuck worker holds does not."""

import os
import signal
import subprocess
import sys
import time

import pytest

from celery_jobs import dispatch, dispatch_many
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Outcome
from celery_jobs.worker.claims import Claims
from tests.support.shop import Act
from tests.support.twins import APP, sync_and_async

pytestmark = pytest.mark.slow


@sync_and_async
@pytest.mark.parametrize("kind", ["prefork", "jobs", "threads", "solo", "gevent"])
def test_a_job_that_holds_the_gil_keeps_its_lease(site, job, kind):
    for worker in [site.worker(app=APP, pool=kind, concurrency=1) for _ in range(2)]:
        worker.ready()
    site.gone(dispatch(job.s("job", "hold-gil")))
    assert site.order() == site.order("end") == ["job"]


def test_that_holds_on_each_storage_and_through_term(each_storage):
    site, result = each_storage, dispatch(Act.s("job", "wait:go hold-gil"))
    worker = site.worker(app=APP, pool="threads")
    site.started("job")
    site.worker(app=APP).ready()
    worker.send(signal.SIGTERM)
    site.open("go")
    site.gone(result)
    assert (site.order(), worker.popen.wait(20)) == (["job"], 0)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_the_lease_ends_if_the_main_process_alone_freezes_or_dies(site, number):
    dispatch(Act.s("job", "wait:never", "ok"))
    worker = site.worker(pool="solo")
    site.started("job")
    os.kill(worker.pid, number)
    site.worker()
    site.ended("job")


@pytest.mark.parametrize("kind", ["prefork", "jobs", "threads", "solo"])
def test_the_claims_of_a_worker_that_is_stuck_on_its_log_go_to_others(site, kind):
    labels = [str(n) for n in range(600)]
    dispatch_many(map(Act.s, labels))
    options = ["worker", "-c2", "-lINFO", "--without-mingle", *["-P", kind] * (kind != "jobs")]
    stuck = subprocess.Popen(
        [sys.executable, "-m", "celery", "-A", APP, *options],
        env=site.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        site.until(site.starts)
        count = 0
        while count != (count := len(site.starts())):
            time.sleep(1)
        assert count < len(labels)
        site.worker()
        # The fast pool logs a job's arrival as the first step of running it.
        site.until(lambda: len(site.lines("end")) >= len(labels) - 2 * (kind == "jobs"))
        os.set_blocking(stuck.stdout.fileno(), False)
        site.until(lambda: not stuck.stdout.read() and not site.jobs.storage.queue_counts())
        assert sorted(site.order()) == sorted(labels)
    finally:
        os.killpg(stuck.pid, signal.SIGKILL)
        stuck.communicate()


def test_a_renewal_that_crosses_an_outcomes_write_does_not_cost_its_event(site, monkeypatch):
    storage, heard = site.jobs.storage, []
    claims = Claims(storage, runtime_of(site.app).settings)
    claims.on_stored = heard.extend
    dispatch(Act.s("job"))
    [job] = claims.take([site.queue], 1, 0)
    write = storage.finish

    def write_and_renew(outcomes):
        write(outcomes)
        claims.leases._renewed = 0
        claims.leases._renew_if_due()

    monkeypatch.setattr(storage, "finish", write_and_renew)
    claims.finish(job, Outcome(job.claim, "complete", reason="completed"))
    claims.close()
    assert [one.record for one in heard] == [job]
