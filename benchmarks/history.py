"""Times pages with a full history, in milliseconds, and searches, in jobs a second."""

import json
import logging
import time

from benchmarks import work
from benchmarks.operations import milliseconds
from benchmarks.systems.celery_app import app, jobs, send_many
from celery_jobs.admin.web.app import create
from celery_jobs.execution.outcome import as_failed
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import HistoryEntry, NewJob

FAILED, WAITING = 10_000, 20_000


def fill():
    """Copies of real entries, until the oldest of them have had to go."""
    real = list(jobs.history())
    data, room = (
        [one.data for one in jobs.storage.history()],
        runtime_of(app).settings.retention_bytes,
    )
    count = -1
    while count < (count := jobs.storage.count_history()):
        for _ in range(5):
            entries = [HistoryEntry(job.id, one, room) for job, one in zip(real, data, strict=True)]
            jobs.storage.add_history(entries)
    return count, real[0].id


def fail():
    """Copies of real failures, each with one traceback."""
    jobs.dispatch_many(app.tasks["doomed"].s(data) for data in work.items(100))
    jobs.process(100)
    real = [
        as_failed(
            NewJob(job.id, job.name, job.queue, 0, job.message), 1, job.errors, prunable=False
        )
        for job in jobs.storage.failed()
    ]
    for _ in range(FAILED // len(real) - 1):
        jobs.storage.push(real)


def rate(listing, size):
    began = time.perf_counter()
    assert not list(listing(search="no such order"))
    return size / (time.perf_counter() - began)


def measure():
    logging.disable()
    send_many(work.items(1000))
    jobs.process(1000)
    entries, id = fill()
    fail()
    send_many(work.items(WAITING))
    client = create(runtime_of(app), None).test_client()
    yield "entries", entries
    pages = ["/", "/history", "/history?page=20", "/history?name=usual", "/names?hours=24"]
    for path in [*pages, "/failed", "/pending", "/running", "/metrics", f"/job?id={id}"]:
        yield f"GET {path.removesuffix(id)}", milliseconds(lambda: client.get(path).data)  # noqa: B023
    yield (
        "GET /history?name=doomed, to its end",
        milliseconds(lambda: client.get("/history?name=doomed").data),
    )
    yield "search of history /s", rate(jobs.history, entries)
    yield "search of waiting jobs /s", rate(jobs.pending, WAITING)
    yield "search of failed jobs /s", rate(jobs.failed, FAILED)


if __name__ == "__main__":
    print(json.dumps(dict(measure())))
