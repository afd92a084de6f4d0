"""The mixed load. Senders and jobs write what they do to a log that the library never sees."""

import os
import random
import sys
import time

from celery import current_app

import celery_jobs
from celery_jobs import Concurrency, Job, QueueUnavailable, Throttle, Unique, dispatch

KEYS = 20


def write(event, label, attempt=0):
    """The process group is the worker."""
    with open(current_app.conf.shop_ledger, "a") as log:
        log.write(f"{event} {label} {attempt} {os.getpgid(0)} {time.monotonic():.3f}\n")


class Simple(Job):
    name = "simple"
    max_attempts = 30
    retry_delay = [0.2]
    ignore_result = True
    throws = (KeyError,)

    def handle(self, label, key=0):
        write("start", label, attempt := self.request.retries)
        kind = label.split("-")[0]
        if kind == "doomed" or (kind == "retried" and not attempt):
            raise ValueError(label)
        if kind == "slow":
            time.sleep(0.5)
        write("end", label, attempt)


class Doomed(Simple):
    name = "doomed"
    max_attempts = 2


class Single(Simple):
    name = "single"
    max_attempts = 1


class Distinct(Simple):
    name = "distinct"
    unique = Unique(key=lambda label, key: key)


class Limited(Simple):
    name = "limited"
    concurrency = Concurrency(1, key=lambda label, key: key)
    throttle = Throttle(500)


class Bulk(Simple):
    name = "bulk"
    bulk = True

    def handle(self, labels):
        for event in ("start", "end"):
            for label in labels.values():
                write(event, label)


def send_one(kind, stem, rng):
    """Return the labels that must now run."""
    label, key = f"{kind}-{stem}", rng.randrange(KEYS)
    if kind in ("simple", "bulk"):
        labels = [f"{label}.{n}" for n in range(20)]
        celery_jobs.dispatch_many(map((Bulk if kind == "bulk" else Simple).s, labels))
        return labels
    if kind == "chain":
        dispatch(Simple.si(label) | Simple.si(f"{label}>next"))
        return [label, f"{label}>next"]
    if kind == "batch":
        labels = [f"{label}.{n}" for n in range(5)]
        with celery_jobs.batch(then=Simple.si(f"{label}.then")) as batch:
            for one in labels:
                batch.add(Simple.s(one))
        return [*labels, f"{label}.then"]
    job = {"doomed": Doomed, "once": Single, "unique": Distinct, "limited": Limited}.get(
        kind, Simple
    )
    delay = rng.uniform(0.1, 2) if kind == "delayed" else None
    priority = 9 if kind == "slow" else rng.choice([0, 0, 0, 5])
    result = dispatch(job.s(label, key), delay=delay, priority=priority)
    return [] if result.duplicate else [label]


WEIGHTS = {"simple": 40, "bulk": 10, "retried": 10, "delayed": 10, "chain": 8, "once": 6}
WEIGHTS |= {"unique": 6, "limited": 6, "batch": 2, "doomed": 1, "slow": 1}


def produce(name, rate):
    rng, began, sent = random.Random(name), time.monotonic(), 0
    for n in range(sys.maxsize):
        [kind] = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        try:
            labels = send_one(kind, f"{name}.{n}", rng)
        except QueueUnavailable:
            time.sleep(0.1)
            continue
        for label in labels:
            write("sent", label)
        sent += len(labels)
        time.sleep(max(0, began + sent / rate - time.monotonic()))
