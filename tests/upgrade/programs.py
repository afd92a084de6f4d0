"""What the tests run in a process of either version. It keeps to API that both have."""

import inspect
import os
import random
import resource
import signal
import time
import traceback
from decimal import Decimal
from itertools import count

from celery import chord, group

import celery_jobs
from celery_jobs import dispatch
from tests.support.migrations import finish_migration
from tests.support.processes import until
from tests.upgrade import app
from tests.upgrade.app import HOUR, Collect, Serial, Work, log, queue


def call(job, label, *args, to=None, **kwargs):
    """A signature whose task id is its label, for the queue `to` or the default one."""
    signature = job.si(label, *args, **kwargs).set(task_id=label)
    return signature.set(queue=queue(to)) if to else signature


def collect(label, to=None):
    signature = Collect.s(label).set(task_id=label)
    return signature.set(queue=queue(to)) if to else signature


def store_batch(name, *members):
    callbacks = {when: Collect.s(f"{name}.{when}") for when in ("then", "catch", "always")}
    with celery_jobs.batch(name=name, **callbacks) as batch:
        for member in members:
            batch.add(member)
    log("batch", name, id=batch.id)
    return batch.id


def store_everything():
    """The release's worker serves the default queue and "retries", and none serves "later"."""
    # What the worker ends.
    dispatch(call(Work, "done"))
    dispatch(call(Work, "failed", needs="repair"))
    dispatch(call(app.plain, "plain-failed", needs="repair"))
    dispatch(call(Work, "failed-step", needs="repair") | collect("after-failed-step"))
    dispatch(call(app.OncePerHour, "period"))
    for n in range(3):
        dispatch(call(app.TwoPerHour, f"spent.{n}", "spent"))
    dispatch(call(app.TwoPerHour, "half-spent", "half"))

    # What it leaves half done.
    dispatch(call(Work, "retried", to="retries", pauses=queue("retries"), needs="upgrade"))
    dispatch(call(Work, "step.1") | collect("step.2", "later") | collect("step.3"))
    members = [call(Work, f"member.{n}", to="later" if n % 2 else None) for n in range(4)]
    dispatch(chord(members, collect("body")))
    saved = dispatch(group(call(Work, "group.0"), call(Work, "group.1", to="later")))
    saved.save()
    log("group", "group", id=saved.id)
    store_batch("good", call(Work, "good.0"), call(Work, "good.1", to="later"))
    store_batch("bad", call(Work, "bad.0", needs="repair"), call(Work, "bad.1", to="later"))

    # What it is running when it is killed, and what is blocked behind that.
    dispatch(call(Work, "running", waits_for="upgrade"))
    dispatch(call(app.Once, "running-once", waits_for="upgrade"))
    for n in range(3):
        dispatch(call(Serial, f"serial.{n}", waits_for="upgrade", seconds=0.05))

    # What it never sees.
    dispatch(call(Work, "waiting", to="later"), link=collect("linked"), priority=7)
    dispatch(call(app.plain, "plain", to="later"))
    items = [app.Item("tea", Decimal("2.10")), app.Item("cake", Decimal("3.20"))]
    dispatch(call(app.Total, "typed", items, to="later"))
    log("due", "soon", at=time.time() + 5)
    dispatch(call(Work, "soon", to="later"), delay=5)
    log("due", "next-hour", at=time.time() + HOUR)
    dispatch(call(Work, "next-hour", to="later"), delay=HOUR)
    dispatch(call(Work, "expired", to="later"), expires=0.1)
    dispatch(call(app.Distinct, "unique", to="later"))
    for label in ("replaced", "debounced"):
        dispatch(call(app.Debounced, label, label, to="later"))
    for n in range(2):
        dispatch(call(app.Bulk, f"bulk.{n}", to="later"))
        dispatch(call(app.Gated, f"gated.{n}", to="later"))
    for label in ("cancelled", "reused"):
        celery_jobs.cancel(dispatch(call(Work, label, to="later")).id)
    stopped = store_batch("stopped", call(Work, "stopped.0", to="later"))
    celery_jobs.get_batch(stopped).cancel()
    celery_jobs.pause(queue("paused"))
    dispatch(call(Work, "paused", to="paused"))


def wait_until_settled(failed, ended):
    """Return once the storage has the outcomes of what the release's worker can finish."""

    def is_settled():
        serial = [celery_jobs.get(f"serial.{n}") for n in range(3)]
        spent = [job.state for n in range(3) if (job := celery_jobs.get(f"spent.{n}"))]
        retried = celery_jobs.get("retried")
        return (
            sorted(job.id for job in celery_jobs.failed()) == failed
            and all(serial)
            and sorted(job.state for job in serial) == ["blocked", "blocked", "running"]
            and spent in (["blocked"], ["scheduled"])
            and (retried and retried.attempts == 1)
            and set(ended) <= app.ended()
            and len(list(jobs.storage.pending(None, ["running"]))) == 3
        )

    jobs = celery_jobs.install(app.app)
    until(is_settled, 60)


def send_one(kind, label, rng):
    """Return the labels that must each run once."""
    parts = [f"{label}.{n}" for n in range(3)]
    if kind == "chain":
        dispatch(call(Work, parts[0]) | call(app.Once, parts[1]) | collect(parts[2]))
        return parts
    if kind == "chord":
        dispatch(chord([call(Work, part) for part in parts], collect(label)))
        return [*parts, label]
    if kind == "batch":
        store_batch(label, *(call(Work, part) for part in parts))
        return [*parts, f"{label}.then", f"{label}.always"]
    if kind == "serial":
        celery_jobs.dispatch_many(call(Serial, part, "one", seconds=0.01) for part in parts)
        return parts
    job = {"unique": app.Distinct, "once": app.Once}.get(kind, Work)
    result = dispatch(call(job, label, rng.randrange(3)), delay=0.5 if kind == "delayed" else None)
    return [] if result.duplicate else [label]


def send_until(gate):
    """Send each kind of job in turn, with under 50 jobs of this sender unfinished at a time."""
    name, rng, unfinished = os.getpid(), random.Random(0), set()
    kinds = ["simple", "delayed", "once", "unique", "serial", "chain", "chord", "batch"]
    numbers = count()
    while not app.is_open(gate):
        time.sleep(0.02)
        if len(unfinished) >= 50:
            unfinished -= app.ended()
            continue
        kind = kinds[(n := next(numbers)) % len(kinds)]
        for label in send_one(kind, f"{kind}-{name}.{n}", rng):
            log("sent", label)
            unfinished.add(label)


def store_many(jobs):
    """Of each hundred, ten are members of a batch and one has a limit; those are in the queue
    "later". The rest, ten of them delayed, are in "backlog"."""
    for first in range(0, jobs, 10_000):
        size = min(10_000, jobs - first)
        labels = [f"many.{n}" for n in range(first, first + size)]
        tenth, limited = size // 10, size // 5 + size // 100
        store_batch(f"many-{first}", *(call(Work, one, to="later") for one in labels[:tenth]))
        for part, job, to, delay in [
            (labels[tenth : 2 * tenth], Work, "backlog", 1),
            (labels[2 * tenth : limited], Serial, "later", None),
            (labels[limited:], Work, "backlog", None),
        ]:
            celery_jobs.dispatch_many(map(job.si, part), queue=queue(to), delay=delay)


def migrate():
    """The first use of a storage migrates it. Log how long that takes, and the memory it adds."""
    storage = celery_jobs.install(app.app).storage  # This imports the driver.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    finish_migration(storage)
    seconds, peak = time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    log("migrated", "", seconds=seconds, before_kib=before, peak_kib=peak)


def migrate_and_be_killed():
    """Kill each attempt to migrate a little later than the one before, until one succeeds."""
    storage, seconds = celery_jobs.install(app.app).storage, 0.002
    while True:
        if not (child := os.fork()):
            try:
                finish_migration(storage)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            raise SystemExit(code)
        log("killed", "", seconds=seconds)
        seconds *= 1.25


def store_for_a_core_storage():
    """Only what needs no more than the core interface."""
    dispatch(call(Work, "failed", needs="repair"))
    dispatch(call(Work, "step.1") | collect("step.2", "later"))
    dispatch(call(Work, "running", waits_for="upgrade"))
    dispatch(call(Work, "waiting", to="later"))
    dispatch(call(Work, "soon", to="later"), delay=1)
    dispatch(call(Work, "next-hour", to="later"), delay=HOUR)


def wait_for_a_failure():
    until(lambda: any(celery_jobs.failed()))


def print_folder_storage():
    print(inspect.getfile(app.FolderStorage))
