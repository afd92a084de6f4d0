"""Stock Celery, and Celery with this library."""

import asyncio
import time
from contextlib import nullcontext
from itertools import batched, islice

from celery import Celery, chain, chord

from benchmarks import work
from benchmarks.systems import surroundings
from benchmarks.work import SETUP

surroundings.set_up()
app = Celery("bench", broker=SETUP["url"])
app.conf.update(task_acks_late=True, **SETUP.get("settings", {}))
options = ["-c", str(SETUP.get("children", 2)), "--without-mingle", "--without-gossip"]
if "everyday" in SETUP.get("around", ()):
    app.conf.result_backend = "jobs" if SETUP.get("library") else SETUP["url"]
    options += ["-l", "INFO"]
elif SETUP.get("results"):
    app.conf.result_backend = "jobs"
else:
    app.conf.task_ignore_result = True
if QUEUES := [f"queue-{n}" for n in range(SETUP.get("queues", 0))]:
    options += ["-Q", ",".join(QUEUES)]
WORKERS = [["celery", "-q", "-A", __name__, "worker", *options]]


def run(data):
    if work.SLEEP:
        time.sleep(work.SLEEP)
    work.finish(data)


async def run_async(data):
    await asyncio.sleep(work.SLEEP)
    work.finish(data)


def send_chains(items):
    for steps in batched(items, 10, strict=True):
        chain(map(task.si, steps)).delay()


def send_chords(items):
    for *members, body in batched(items, 100, strict=True):
        chord(list(map(task.si, members)), task.si(body)).delay()


def refuse(data):
    raise LookupError(f"no order {data['n']}")


def run_bulk(payloads):
    for data in payloads.values():
        work.finish(data)


if SETUP.get("library"):
    import celery_jobs
    from celery_jobs import Concurrency, Job, Throttle
    from celery_jobs.publish import buffer
    from celery_jobs.publish.job_sender import new_id

    app.conf.update(jobs_key="k" * 32, jobs_async_concurrency=work.AT_ONCE)
    jobs = celery_jobs.install(app)

if SETUP.get("library") == "jobs":
    TASKS = {
        "usual": (run, {}),
        "async": (run_async, {}),
        "bulk": (run_bulk, {"bulk": True}),
        "doomed": (refuse, {"max_attempts": 1}),
        "blocked": (run, {"throttle": Throttle(1, per=86_400)}),
        "unique": (run, {"unique": True}),
        "throttle": (run, {"throttle": Throttle(1_000_000)}),
        "concurrency": (run, {"concurrency": Concurrency(10_000)}),
        "10 keys": (run, {"concurrency": Concurrency(1, key=lambda data: data["n"] % 10)}),
        "10,000 keys": (run, {"concurrency": Concurrency(1, key=lambda data: data["n"] % 10_000)}),
    }
    tasks = {
        name: app.task(base=Job, name=name, **options)(f) for name, (f, options) in TASKS.items()
    }
    task = tasks[SETUP.get("task", "usual")]

    def send_each(items):
        jobs.pending_count()
        for data in items:
            celery_jobs.dispatch(task.s(data), priority=work.priority_of(data))

    def send_many(items, name=None, **options):
        jobs.pending_count()
        chosen = tasks[name] if name else task
        if SETUP.get("mixed"):
            jobs.dispatch_many(
                chosen.s(data).set(priority=work.priority_of(data)) for data in items
            )
        elif QUEUES:
            jobs.dispatch_many(
                chosen.s(data).set(queue=QUEUES[data["n"] % len(QUEUES)]) for data in items
            )
        else:
            jobs.dispatch_many(map(chosen.s, items), **options)

    def send_copies(items, change=lambda job, n: job, **options):
        """A large backlog, quickly: one real message under many ids, so that no worker runs it."""
        held = buffer.DispatchBuffer()
        held.collect(jobs.dispatch_many, map(task.s, work.items(1)), **options)
        [(_, [job])] = held.chunks()
        copies = (change(job._replace(id=new_id()), data["n"]) for data in items)
        while chunk := list(islice(copies, 1000)):
            jobs.storage.push(chunk)

    def send_batch(items):
        with jobs.batch() as batch:
            for data in items:
                batch.add(task.s(data))

else:
    task = app.task(name="usual")(run)

    def send_each(items):
        for data in items:
            task.apply_async([data], priority=work.priority_of(data)) if SETUP.get(
                "mixed"
            ) else task.delay(data)

    def send_many(items):
        """One connection for all, and on Redis with kombu 5.7 a pipeline."""
        with app.producer_or_acquire() as producer, getattr(producer, "batch", nullcontext)():
            for data in items:
                task.apply_async([data], producer=producer, priority=work.priority_of(data))
