"""This library with its statistics cut out, to show what they cost."""

from benchmarks.systems import celery_app
from benchmarks.systems.celery_app import app, send_copies  # noqa: F401
from celery_jobs.transport.meter import Meter

Meter.claimed = Meter.ended = lambda *args: None
WORKERS = [[__name__ if word == celery_app.__name__ else word for word in celery_app.WORKERS[0]]]
