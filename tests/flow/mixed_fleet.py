"""Jobs that the last release and today's code run side by side."""

import celery_jobs
from celery_jobs import Concurrency, Throttle
from tests.upgrade.app import Collect, Work, app, variant

__all__ = ["app"]

Triple = variant("triple", concurrency=Concurrency(3))
Limited = variant("limited", throttle=Throttle(60, per=3600), concurrency=Concurrency(50))


def send():
    for n in range(150):
        Triple.delay(f"triple {n}", seconds=0.02)
        Limited.delay(f"limited {n}")
    for name in range(10):
        callbacks = {when: Collect.s(f"{when} {name}") for when in ("then", "catch", "always")}
        with celery_jobs.batch(**callbacks) as batch:
            for n in range(60):
                batch.add(Work.s(f"member {name}.{n}", needs="never" if name == n == 0 else None))
