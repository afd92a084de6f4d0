"""Times everything else that users call, in milliseconds unless the name says otherwise.

The storage holds `size` waiting jobs, and a tenth as many failed ones.
"""

import json
import subprocess
import sys
import time
from itertools import islice

import psutil
import psycopg
from celery import chord

from benchmarks import work
from benchmarks.systems.celery_app import app, jobs, send_copies, task
from celery_jobs import attempt_errors
from celery_jobs.admin import overview
from celery_jobs.admin.plans import Plan
from celery_jobs.admin.selection import Scan, Selection
from celery_jobs.admin.web.app import create
from celery_jobs.execution.outcome import as_failed
from celery_jobs.runtime import runtime_of

PAGES = ["/", "/?hours=24", "/failed", "/failed?error=TimeoutError", "/pending", "/metrics"]
runtime = runtime_of(app)


def milliseconds(call, times=3):
    def once():
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1000

    return sorted(once() for _ in range(times))[times // 2]


ERRORS = [attempt_errors.entry(kind("no"), "", None) for kind in (ValueError, TimeoutError)]


def fail(job, n):
    return as_failed(job._replace(id=f"failed-{n}"), 3, ERRORS[n % 100 == 0], prunable=False)


def await_autovacuum():
    """It comes within a minute. Until then, counting has to visit each new row."""
    unseen = "SELECT n_ins_since_vacuum FROM pg_stat_user_tables WHERE relname = 'jobs'"
    with psycopg.connect(work.SETUP["url"].removeprefix("jobs+"), autocommit=True) as connection:
        while connection.execute(unseen).fetchone()[0] > 20_000:
            time.sleep(1)


def measure(size):
    app.conf.result_backend = "jobs"
    failures = max(10, size // 10)
    send_copies(work.items(size))
    send_copies(work.items(failures), fail)
    client = create(runtime, None).test_client()

    def fetch(path):
        if (status := client.get(path).status_code) != 200:
            raise RuntimeError(f"{path} gave {status}")

    yield "status, straight after loading", milliseconds(lambda: overview.queues(runtime))
    if size > 1000 and work.SETUP["server"] == "PostgreSQL":
        await_autovacuum()
    yield "pending_count()", milliseconds(jobs.pending_count)
    yield "pending(), first 100", milliseconds(lambda: list(islice(jobs.pending(), 100)))
    yield "failed(), first 100", milliseconds(lambda: list(islice(jobs.failed(), 100)))
    yield "status", milliseconds(lambda: overview.queues(runtime))
    for path in [*PAGES, "/job?id=failed-9"]:
        yield f"GET {path}", milliseconds(lambda: fetch(path))  # noqa: B023
    numbers = iter(range(3))
    yield "retry_failed()", milliseconds(lambda: jobs.retry_failed(f"failed-{next(numbers)}"))

    def run(signature, count):
        result = jobs.dispatch(signature, priority=9, ignore_result=False)
        jobs.process(count)
        result.get(timeout=5)

    def call():
        return task.si(next(work.items(1))).set(ignore_result=False)

    yield "dispatch, process() and get()", milliseconds(lambda: run(call(), 1))
    yield (
        "a chord of 20, likewise",
        milliseconds(lambda: run(chord([call() for _ in range(20)], call()), 21)),
    )
    before = psutil.Process().memory_info().rss
    took = milliseconds(
        lambda: Plan.of_selection(Scan(runtime, Selection()), "retry").apply(runtime), 1
    )
    yield "retry all, jobs /s", (failures - 3) / took * 1000
    yield "retry all, MiB gained", max(0, psutil.Process().memory_info().rss - before) / 2**20
    send_copies(work.items(failures), fail)
    yield "flush_failed()", milliseconds(jobs.flush_failed, 1)
    bare, ours = (
        milliseconds(lambda: subprocess.run([sys.executable, "-c", code], check=True))  # noqa: B023
        for code in ("from celery import Celery, Task", "from celery_jobs import Job")
    )
    yield "import, beyond Celery's own", ours - bare


if __name__ == "__main__":
    print(json.dumps(dict(measure(int(sys.argv[1])))))
