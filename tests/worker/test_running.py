"""Which jobs count as running, how far they have got, and stopping them."""

import signal
import time
from datetime import UTC, datetime

import pytest

import celery_jobs
from celery_jobs import dispatch, dispatch_many
from tests.admin.conftest import cli, http_client
from tests.support.shop import Act
from tests.support.twins import APP, sync_and_async

SKEWED = """
import time
real = time.time
time.time = lambda: real() + {}
"""


def queue_row(site):
    return next(row for row in cli(site, "status", "--json") if row["queue"] == site.queue)


def running(site, count):
    return site.until(lambda: len(jobs := site.jobs.running()) == count and jobs)


def test_a_job_that_is_only_claimed_counts_as_waiting(anywhere):
    results = dispatch_many(Act.s(str(n), "wait:go") for n in range(20))
    began = datetime.now(UTC)
    anywhere.worker(concurrency=2)
    jobs = running(anywhere, 2)
    assert {job.id for job in jobs} == {start["id"] for start in anywhere.starts()}
    assert {(job.state, job.worker) for job in jobs} == {("running", "w0@x")}
    assert all(began < job.started_at < datetime.now(UTC) for job in jobs)
    row = queue_row(anywhere)
    assert (row["ready"], row["running"], anywhere.jobs.pending_count()) == (18, 2, 18)
    assert [job.state for job in anywhere.jobs.pending()] == ["ready"] * 18
    assert (
        sorted(anywhere.jobs.get(one).state for one in results) == ["ready"] * 18 + ["running"] * 2
    )
    assert len(cli(anywhere, "pending", "--state", "ready", "--json")) == 18
    assert len(cli(anywhere, "running", "--json")) == 2
    assert http_client(anywhere).get("/api/status").json["workers"][0]["running"] == 2


def test_cancelling_reaches_prefetched_jobs_and_says_what_runs_on(anywhere):
    dispatch(Act.s("busy", "wait:go"))
    anywhere.worker(concurrency=1, worker_prefetch_multiplier=8)
    running(anywhere, 1)
    results = dispatch_many(Act.s(str(n)) for n in range(10))
    time.sleep(0.3)
    assert cli(anywhere, "cancel", "--name", "act", "--yes").strip() == "10 cancelled"
    report = cli(anywhere, "cancel", "--state", "running", "--yes")
    assert report.startswith("0 cancelled; 1 already running, which will go on")
    assert cli(anywhere, "running", "--json")[0]["is_cancelled"]
    anywhere.open("go")
    anywhere.gone(*results)
    assert anywhere.order() == anywhere.order("end") == ["busy"]


def test_progress_and_the_log_show_while_it_runs(anywhere, pool):
    result = dispatch(Act.s("job", "log:begun progress:1 wait:more progress:5/8 wait:never"))
    anywhere.worker(pool=pool)
    anywhere.until(lambda: anywhere.jobs.get(result).progress == (1, None))
    anywhere.open("more")
    anywhere.until(lambda: [job.progress for job in anywhere.jobs.running()] == [(5, 8)])
    anywhere.until(lambda: anywhere.jobs.get(result).logs[0].endswith("job logs begun\n"))
    assert "5 of 8" in cli(anywhere, "running")
    assert b"logs begun" not in anywhere.stored_bytes()


def test_the_runners_job_is_running_but_the_runner_is_no_worker(site):
    dispatch(Act.s("job", "progress:1/2 wait:go"))
    with site.jobs.runner():
        site.until(lambda: [job.progress for job in celery_jobs.running()] == [(1, 2)])
        assert queue_row(site)["workers"] == 0
        assert "cannot be stopped" in cli(
            site, "cancel", "--state", "running", "-y", "--terminate", code=1
        )
        site.open("go")
    assert (site.jobs.running(), site.order("end")) == ([], ["job"])


@pytest.mark.parametrize("done", [-1, float("nan"), "3", 10**30])
def test_progress_takes_only_amounts(site, done):
    @site.app.task(base=celery_jobs.Job, name="counts", max_attempts=1, shared=False)
    def counts():
        celery_jobs.context().progress(done)

    assert "use a number from 0" in str(counts.apply().result)


@sync_and_async
def test_terminate_stops_exactly_that_job(anywhere, job):
    for label in ("other", "stopped"):
        dispatch(job.s(label, "wait:go"), task_id="same")
        label == "other" and anywhere.worker(app=APP)
        anywhere.started(label)
    [target] = [one for one in running(anywhere, 2) if one.args[0] == "stopped"]
    assert anywhere.jobs.cancel(target, terminate=True)
    [past] = anywhere.until(lambda: list(anywhere.jobs.history()))
    assert (past.key, past.state, past.attempts, past.worker) == (
        target.key,
        "cancelled",
        1,
        "w0@x",
    )
    anywhere.open("go")
    anywhere.until(lambda: not anywhere.jobs.get("same"))
    assert (anywhere.order("end"), list(anywhere.jobs.failed())) == (["other"], [])


def test_a_plain_task_is_listed_and_stopped_too(anywhere):
    result = anywhere.app.tasks["plain"].delay("task", "wait:never")
    anywhere.worker()
    [job] = running(anywhere, 1)
    assert (job.id, job.name, job.queue) == (result.id, "plain", anywhere.queue)
    assert queue_row(anywhere)["running"] == 1
    assert "1 being stopped" in cli(anywhere, "cancel", result.id, "--terminate")
    assert anywhere.until(lambda: list(anywhere.jobs.history()))[0].state == "cancelled"
    anywhere.until(lambda: not anywhere.jobs.running())


def test_run_now(each_storage):
    jobs, result = each_storage.jobs, dispatch(Act.s("job"), delay=3600)
    other = dispatch(Act.s("other"), delay=3600, queue="mail")
    assert (celery_jobs.run_now(result), jobs.run_now(result)) == (True, False)
    assert (jobs.process(), each_storage.order()) == (1, ["job"])
    assert "No delayed job" in cli(each_storage, "run-now", result.id, code=1)
    assert cli(each_storage, "run-now", "--queue", "mail").strip() == "1 made due"
    assert jobs.get(other).state == "ready"


@pytest.mark.slow
def test_a_killed_worker_is_lost_and_one_that_shuts_down_is_not(site):
    site.configure(jobs_lease=60)
    workers = []
    for n in range(2):
        dispatch(Act.s(str(n), "wait:go"), queue=f"q{n}")
        workers.append(site.worker("-Q", f"q{n}", concurrency=1))
    running(site, 2)
    workers[0].kill()
    workers[1].popen.send_signal(signal.SIGTERM)

    def states():
        rows = http_client(site).get("/api/status").json["workers"]
        return [(row["name"], row["lost"], row["running"]) for row in rows]

    site.until(lambda: states() == [("w0@x", True, 0), ("w1@x", False, 1)])
    assert "w0@x is lost" in (status := cli(site, "status"))
    assert "no worker serves this queue" in status
    site.open("go")
    site.until(lambda: states() == [("w0@x", True, 0)])


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-7200, 7200])
def test_times_are_the_storages_whatever_a_workers_clock_says(on_a_server, skew):
    site = on_a_server
    if site.name == "rabbitmq-broker":
        pytest.skip("Its storage is SQLite, whose clock is the worker's")
    (site.folder / "skewed.py").write_text(SKEWED.format(skew))
    result = dispatch(Act.s("job", "raise", "wait:go"))
    site.worker(include=["tests.support.site", "skewed"])
    site.started("job", 2)
    assert abs(site.starts()[0]["time"] - time.time() - skew) < 100
    [job] = running(site, 1)
    [worker] = http_client(site).get("/api/status").json["workers"]
    site.open("go")
    [past] = site.until(lambda: list(site.jobs.history(id=result, since="5 min")))
    seen = datetime.fromisoformat(worker["seen_at"])
    instants = job.started_at, seen, past.started_at, past.finished_at, past.errors[0].time
    assert [abs(one.timestamp() - time.time()) < 100 for one in instants] == [True] * 5
    client = http_client(site)
    [row] = site.until(lambda: client.get("/api/names").json["names"])
    assert (worker["lost"], row["wait_p95"] < 100) == (False, True)
    assert float(client.get("/metrics").text.split("waited_seconds_total{")[1].split()[1]) < 100
