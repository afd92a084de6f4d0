"""What is measured. Each scenario yields (row, column, figure) for one run."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import work
from benchmarks.stage import STORAGES, SYSTEMS, Stage, in_turns

FAST = ("Pool", "ArdiQ", "Taskiq", "PgQueuer")


def backlog_for(name):
    """Enough for about a second or more."""
    return 40_000 if name.startswith(FAST) else 8_000


EVERYDAY = ["Celery, Redis", *(f"Pool, {storage}" for storage in STORAGES)]


def everyday(chosen):
    """Results are kept, the log is at INFO, and four signals have a receiver."""
    for name in filter(chosen, EVERYDAY):
        with Stage(name, around=["everyday"]) as stage:
            jobs = 16_000 if name.startswith("Pool") else 3000
            yield name, "send one /s", stage.send("send_each", singly := 2000)
            stage.send("send_many", jobs - singly)
            yield name, "drain /s", stage.drain(jobs)


def readme(chosen):
    """The settings of the README's first program, and the same without results."""
    for name in filter(chosen, ["Pool, SQLite"]):
        for column, results in (("with results /s", True), ("without /s", False)):
            with Stage(name, results=results) as stage:
                stage.send("send_many", 30_000)
                yield name, column, stage.drain(30_000)


def integrations(chosen):
    """The everyday drain, with more around it."""
    for more in ("sentry", "opentelemetry", "django"):
        for name in filter(chosen, EVERYDAY):
            with Stage(name, around=["everyday", more]) as stage:
                stage.send("send_many", jobs := 5000 if name.startswith("Pool") else 1500)
                yield name, f"{more} /s", stage.drain(jobs)


def canvas(chosen):
    """Everyday settings. A chain has 10 steps, and a chord 99 members and a body."""
    for how, column in (("send_chains", "chain steps /s"), ("send_chords", "chord members /s")):
        for name in filter(chosen, EVERYDAY):
            with Stage(name, around=["everyday"]) as stage:
                stage.send(how, jobs := 4000 if name.startswith("Pool") else 1500)
                yield name, column, stage.drain(jobs)


def rules(chosen):
    """Jobs under a rule that has room, or in a batch: near the server, and 20 ms from it."""
    for storage in filter(chosen, STORAGES):
        for delay in (0,) if storage == "SQLite" else (0, 0.02):
            row = f"{storage}, {delay * 1000:.0f} ms"
            for rule in ("usual", "unique", "throttle", "concurrency", "batch"):
                is_batch, jobs = rule == "batch", 4000 if delay else 10_000
                with Stage(f"Pool, {storage}", task="usual" if is_batch else rule) as stage:
                    stage.send("send_batch" if is_batch else "send_many", jobs)
                    if delay:
                        stage.move_away(delay)
                    yield row, "no rule /s" if rule == "usual" else f"{rule} /s", stage.drain(jobs)


def distance(chosen, children=64):
    """64 children, 100 ms from the server, run jobs of one second."""
    for storage in filter(chosen, STORAGES[1:]):
        with Stage(f"Pool, {storage}", children=children, sleep=1) as stage:
            stage.send("send_many", 100 * children)
            stage.move_away(0.1)
            stage.start()
            (began, first), (ended, last) = stage.reach(3 * children), stage.reach(13 * children)
            yield storage, "share of 64 /s", (last - first) / (ended - began) / children


def queues(chosen):
    for storage in filter(chosen, STORAGES):
        for count in (1, 200):
            with Stage(f"Pool, {storage}", queues=count) as stage:
                stage.send("send_many", 20_000)
                yield storage, f"{count} queue(s) /s", stage.drain(20_000)


def peers(chosen):
    for name in filter(chosen, SYSTEMS):
        with Stage(name) as stage:
            if not name.startswith("Pool"):  # Sending is the same under either pool.
                yield name, "send one /s", stage.send("send_each", singly := 3000)
            else:
                singly = 0
            rate = stage.send("send_many", backlog_for(name) - singly)
            yield name, "send many /s", rate
            yield name, "drain /s", stage.drain(backlog_for(name))
            time.sleep(0.3)
            yield name, "idle latency p50, ms", statistics.median(stage.latencies(25, 0.05))


def idle(chosen):
    for name in filter(
        chosen, ["Celery, Redis", *(f"{p}, {s}" for p in ("Pool", "prefork") for s in STORAGES)]
    ):
        with Stage(name) as stage:
            stage.send("send_each", 10)
            stage.start()
            stage.reach(10)
            time.sleep(3.5)
            yield name, "% of a core", stage.idle_percent(8)


def awaiting(chosen):
    """Jobs that await 5 ms."""
    for name in filter(chosen, SYSTEMS):
        if name.startswith(FAST):
            with Stage(name, sleep=0.005, task="async") as stage:
                stage.send("send_many", backlog_for(name))
                yield name, "drain /s", stage.drain(backlog_for(name))


WORKLOADS = {
    "100 B": ({}, 100, None),
    "10 kB": ({}, 10_000, 5000),
    "1 MB": ({"chunk": 4}, 1_000_000, 200),
    "10 priorities": ({"mixed": True}, 0, None),
}
COMPARED = [
    "Celery, Redis",
    "Huey, SQLite",
    "Taskiq, Redis",
    "ArdiQ, Redis",
    "PgQueuer, PostgreSQL",
    *(f"Pool, {s}" for s in STORAGES),
]


def workloads(chosen):
    for name in filter(chosen, COMPARED):
        for column, (setup, size, jobs) in WORKLOADS.items():
            if "mixed" in setup and name.startswith(("Taskiq", "ArdiQ")):
                continue  # They have no numeric priorities.
            jobs = jobs or backlog_for(name) // 2
            with Stage(name, **setup) as stage:
                stage.send("send_many", jobs, size=size)
                yield name, f"{column} /s", stage.drain(jobs)
        with Stage(name) as stage:
            stage.send("send_each", 1)
            stage.start()
            stage.reach(1)
            waits = stage.latencies(2000, 0.001)
            yield name, "1,000/s: p50, ms", statistics.median(waits)
            yield name, "1,000/s: p99, ms", statistics.quantiles(waits, n=100)[-1]


def backlogs(chosen):
    for name in filter(chosen, (f"Pool, {storage}" for storage in STORAGES)):
        with Stage(name) as stage:
            # Each figure is for the first 90,000 jobs that are drained from a backlog of that size.
            for size in (100_000, 1_000_000):
                stage.send("send_many", size)
                yield name, f"drain of {size:,} /s", stage.drain(100_000)
                yield name, f"MiB at {size:,}", stage.megabytes()
                stage.stop()


def delayed(chosen):
    for name in filter(chosen, ["prefork, SQLite"]):
        for size in (0, 1_000_000):
            with Stage(name) as stage:
                stage.send("send_copies", size, {"delay": 86_400})
                stage.send("send_each", 1)
                stage.start()
                stage.reach(1)
                time.sleep(1)
                row = f"{name}, {size:,} delayed"
                yield row, "latency of a due job, ms", statistics.median(stage.latencies(25, 0.05))
                yield row, "worker MiB", stage.megabytes()


def flow(chosen):
    def rate(name, task, sent, timed, blocked=0):
        with Stage(name, task=task) as stage:
            if blocked:
                stage.send("send_many", blocked, {"name": "blocked"})
            stage.send("send_many", sent)
            return stage.drain(timed)

    def batch(name, size):
        with Stage(name) as stage:
            return 1 / (1 / stage.send("send_batch", size) + 1 / stage.drain(size))

    for storage in filter(chosen, STORAGES):
        prefork, pool = f"prefork, {storage}", f"Pool, {storage}"
        bulk, usual = rate(prefork, "bulk", 40_000, 40_000), rate(prefork, "usual", 6000, 6000)
        beside = rate(prefork, "usual", 6000, 6000, blocked=100_000)
        few, many = (rate(prefork, keys, 10_000, 2000) for keys in ("10 keys", "10,000 keys"))
        small, large = batch(pool, 10_000), batch(pool, 100_000)
        for row, figure in {
            "ordinary jobs /s": usual,
            "bulk jobs /s": bulk,
            "bulk against ordinary": bulk / usual,
            "beside 100,000 blocked jobs, against none": beside / usual,
            "10 keys /s": few,
            "10,000 keys against 10": many / few,
            "a batch of 10,000, sent and run /s": small,
            "a batch of 100,000 against 10,000": large / small,
        }.items():
            yield row, storage, figure


def operations(chosen):
    for storage in filter(chosen, STORAGES):
        for size in (100, 1_000_000):
            with Stage(f"Pool, {storage}") as stage:
                for row, figure in json.loads(
                    stage.python("-m", "benchmarks.operations", str(size))
                ).items():
                    yield row, f"{storage}, {size:,}", figure


def history_cost(chosen):
    """The everyday drain of Jobs, and the bare drain of plain tasks, with history and without."""
    rows = {f"Pool, {storage}": (["everyday"], 12_000) for storage in STORAGES}
    rows |= {f"plain tasks beside {broker}": ([], 3000) for broker in ("Redis", "RabbitMQ")}
    for name in filter(chosen, rows):
        around, jobs = rows[name]
        with Stage(name, around=around) as on, Stage(name, around=around) as off:
            on.setup["settings"]["jobs_retention_bytes"] = "1 MiB"  # So that it is soon full.
            off.setup["settings"]["jobs_history"] = 0
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda stage: stage.send("send_many", jobs), (on, off)))  # noqa: B023
            rates = in_turns([on, off], jobs)
        yield name, "with /s", rates[0]
        yield name, "without /s", rates[1]
        yield name, "ratio", rates[0] / rates[1]


def history(chosen):
    for storage in filter(chosen, STORAGES):
        with Stage(f"Pool, {storage}") as stage:
            for row, figure in json.loads(stage.python("-m", "benchmarks.history")).items():
                yield row, storage, figure


def arguments(chosen):
    for name in filter(chosen, ["Pool, SQLite"]):
        with Stage(name) as stage:
            yield from json.loads(stage.python("-m", "benchmarks.arguments"))


def statistics_cost(chosen, jobs=80_000):
    for name in filter(chosen, (f"Pool, {storage}" for storage in STORAGES)):
        with Stage(name, module="half_metered") as stage:
            stage.send("send_many", jobs)
            stage.start()
            stage.reach(jobs // 20)
            rates, metered = ([], []), work.next_slice()
            while (before := stage.done) < jobs * 0.9:
                began, following = time.perf_counter(), work.next_slice()
                rates[metered].append((stage.done - before) / (time.perf_counter() - began))
                metered = following
            without, metered = map(statistics.mean, rates)
            yield name, "with /s", metered
            yield name, "without /s", without
            yield name, "ratio", metered / without


SCENARIOS = {
    one.__name__: one
    for one in (
        everyday,
        readme,
        integrations,
        canvas,
        peers,
        rules,
        distance,
        queues,
        awaiting,
        idle,
        workloads,
        backlogs,
        delayed,
        flow,
        operations,
        history_cost,
        history,
        arguments,
        statistics_cost,
    )
}
