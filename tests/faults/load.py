"""The mixed load. Senders and jobs write what they do to a log that the library never sees."""

import asyncio
import os
import random
import sys
import time

from celery import chord, current_app

import celery_jobs
from celery_jobs import Concurrency, Debounce, Job, QueueUnavailable, Throttle, Unique, dispatch

KEYS = 20
LARGE_RESULT = "x" * 50_000


def write(event, label, attempt=0, copy="-"):
    """The process group is the worker."""
    with open(current_app.conf.shop_ledger, "a") as log:
        log.write(f"{event} {label} {attempt} {os.getpgid(0)} {time.monotonic():.3f} {copy}\n")


def label_of(job):
    if job.args is None:
        return job.fail_reason
    return job.kwargs.get("label") or job.args[0]


def by_key(label, key=0, seconds=0):
    return key


class Simple(Job):
    name = "simple"
    max_attempts = 30
    retry_delay = [0.2]
    ignore_result = True
    throws = (KeyError,)

    def handle(self, label, key=0, seconds=0):
        attempt = self.request.retries
        copy = self.context.job.key if ">" in label else "-"
        write("start", label, attempt, copy)
        if label.startswith("doomed") or (label.startswith("retried") and not attempt):
            raise ValueError(label)
        if seconds:
            time.sleep(seconds)
        write("end", label, attempt)


class Awaiting(Simple):
    name = "awaiting"

    async def handle(self, label, key=0, seconds=0.05):
        write("start", label, self.request.retries)
        await asyncio.sleep(seconds)
        write("end", label, self.request.retries)


class Doomed(Simple):
    name = "doomed"
    max_attempts = 2


class Single(Simple):
    name = "single"
    max_attempts = 1


class Distinct(Simple):
    name = "distinct"
    unique = Unique(key=by_key)


class Debounced(Simple):
    name = "debounced"
    debounce = Debounce(0.2, key=by_key)


class Limited(Simple):
    name = "capped"
    concurrency = Concurrency(1, key=by_key)
    throttle = Throttle(500)


class Returning(Simple):
    """Stores a result: its label, or `LARGE_RESULT`."""

    name = "returning"
    ignore_result = False

    def handle(self, given=None, *, label, large=False):
        if label.endswith(">body") and given != members_of(label.removesuffix(">body")):
            raise KeyError(f"{label} was given {given}")
        super().handle(label)
        return LARGE_RESULT if large else label


class Bulk(Simple):
    name = "bulk"
    bulk = True

    def handle(self, labels):
        for event in ("start", "end"):
            for label in labels.values():
                write(event, label)


def members_of(label, count=5):
    return [f"{label}.{n}" for n in range(count)]


def send_one(kind, stem, rng):
    """Return the labels that must now run."""
    label, key = f"{kind}-{stem}", rng.randrange(KEYS)
    if kind in ("simple", "bulk"):
        labels = members_of(label, 20)
        celery_jobs.dispatch_many(map((Bulk if kind == "bulk" else Simple).s, labels))
        return labels
    if kind == "chain":
        job, second = rng.choice([(Simple, f"{label}>next"), (Single, f"{label}>once")])
        dispatch(Simple.si(label) | job.si(second))
        return [label, second]
    if kind == "linked":
        dispatch(Simple.s(label), link=Simple.si(f"{label}>callback"))
        return [label, f"{label}>callback"]
    if kind == "chord":
        members = [Returning.s(label=member) for member in members_of(label)]
        dispatch(chord(members, Returning.s(label=f"{label}>body")))
        return [*members_of(label), f"{label}>body"]
    if kind == "batch":
        with celery_jobs.batch(then=Simple.si(f"{label}>then")) as batch:
            for member in members_of(label):
                batch.add(Simple.s(member))
        return [*members_of(label), f"{label}>then"]
    if kind == "debounced":
        dispatch(Debounced.s(f"{label}.replaced", label))
        dispatch(Debounced.s(label, label))
        return [label]
    if kind == "slow":
        dispatch(Simple.s(label, seconds=0.5), priority=9)
        return [label]
    job = {
        "doomed": Doomed,
        "once": Single,
        "unique": Distinct,
        "limited": Limited,
        "async": Awaiting,
    }
    delay = rng.uniform(0.1, 2) if kind == "delayed" else None
    priority = rng.choice([0, 0, 0, 5])
    result = dispatch(job.get(kind, Simple).s(label, key), delay=delay, priority=priority)
    return [] if result.duplicate else [label]


WEIGHTS = {"simple": 30, "bulk": 10, "retried": 10, "delayed": 10, "chain": 16, "once": 6}
WEIGHTS |= {"unique": 6, "limited": 6, "chord": 4, "linked": 4, "debounced": 2, "batch": 2}
WEIGHTS |= {"doomed": 1, "slow": 1, "async": 10}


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
