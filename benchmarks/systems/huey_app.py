"""Huey on SQLite, with its defaults: WAL, synced commits. It deletes a job as it fetches it."""

import time

from huey import SqliteHuey

from benchmarks import work

huey = SqliteHuey(filename=work.SETUP["url"].removeprefix("sqlite:///"), results=False, timeout=60)
# Its default backs off to ten seconds between polls.
WORKERS = [
    ["huey.bin.huey_consumer", f"{__name__}.huey", "-w2", "-kprocess", "-q", "-d0.01", "-m0.01"]
]


@huey.task()
def run(data):
    if work.SLEEP:
        time.sleep(work.SLEEP)
    work.finish(data)


def send_each(items):
    for data in items:
        run(data, priority=work.priority_of(data))


def send_many(items):
    send_each(items) if work.SETUP.get("mixed") else run.map((data,) for data in items)
