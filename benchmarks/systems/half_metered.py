"""This library with its statistics cut out during every other slice of time.

They cost less than two runs differ by, so one run has to show both rates.
"""

import threading

from celery import signals

from benchmarks.systems import celery_app
from benchmarks.systems.celery_app import app, send_many  # noqa: F401
from benchmarks.work import next_slice
from celery_jobs.worker.stats import Stats

WORKERS = [[__name__ if word == celery_app.__name__ else word for word in celery_app.WORKERS[0]]]
REAL = {name: vars(Stats)[name] for name in ("claimed", "ended", "is_due")}


def switch():
    while True:
        metered = next_slice()
        for name, method in REAL.items():
            setattr(Stats, name, method if metered else lambda *args: None)


@signals.worker_process_init.connect
def begin(**_):
    threading.Thread(target=switch, daemon=True).start()
