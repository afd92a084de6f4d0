"""Sets one system up on fresh storage, and times it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import cache
from itertools import count
from pathlib import Path

import psutil

from benchmarks.work import RECORD
from tests.support import servers
from tests.support.processes import Process
from tests.support.proxy import Proxy

ROOT = Path(__file__).parents[1]
POOL = {"worker_pool": "celery_jobs:Pool"}
JOB_TABLES = dict.fromkeys(["celery_app", "half_metered"], "celery_jobs.jobs")
JOB_TABLES["pgqueuer_app"] = "pgqueuer"
STORAGES = ("SQLite", "Redis", "PostgreSQL")


def ours(server, pool=False, **setup):
    return {
        "module": "celery_app",
        "server": server,
        "library": "jobs",
        "own": True,
        "settings": POOL if pool else {"worker_pool": "prefork"},
        **setup,
    }


def peer(module, server):
    return {"module": module, "server": server}


#: In the order of a run, in which each stands next to those that it is compared with.
SYSTEMS = {
    "Huey, SQLite": peer("huey_app", "SQLite"),
    "Pool, SQLite": ours("SQLite", True),
    "Taskiq, Redis": peer("taskiq_app", "Redis"),
    "ArdiQ, Redis": peer("ardiq_app", "Redis"),
    "Pool, Redis": ours("Redis", True),
    "PgQueuer, PostgreSQL": peer("pgqueuer_app", "PostgreSQL"),
    "PgQueuer, PostgreSQL, new table": {**peer("pgqueuer_app", "PostgreSQL"), "aged": False},
    "Pool, PostgreSQL": ours("PostgreSQL", True),
    "prefork, SQLite": ours("SQLite"),
    "prefork, Redis": ours("Redis"),
    "Celery, Redis": peer("celery_app", "Redis"),
    "plain tasks beside Redis": ours("Redis", own=False, library="plain"),
    "Jobs beside Redis": ours("Redis", own=False),
    "prefork, PostgreSQL": ours("PostgreSQL"),
    "Jobs beside RabbitMQ": ours("RabbitMQ", own=False),
    "Celery, RabbitMQ": peer("celery_app", "RabbitMQ"),
    "plain tasks beside RabbitMQ": ours("RabbitMQ", own=False, library="plain"),
}

lasting = ExitStack()
_numbers = count()


@cache
def _server(kind):
    return lasting.enter_context(closing(kind()))


class Stage:
    def __init__(self, name, **extra):
        self.name, self.setup = name, {**SYSTEMS[name], **extra}
        self._stack, self.workers = ExitStack(), []
        self.folder = Path(tempfile.mkdtemp(prefix="jobs-bench-"))
        self._stack.callback(shutil.rmtree, self.folder)
        self.output = self.folder / "output"
        self.output.touch()
        self.setup["settings"] = dict(self.setup.get("settings", {}))
        self.url = self._provide(self.setup["server"])
        self.setup |= {
            "url": f"jobs+{self.url}" if self.setup.get("own") else self.url,
            "output": str(self.output),
        }
        if (table := JOB_TABLES.get(self.setup["module"])) and self.setup["server"] == "PostgreSQL":
            self._age(table)

    @property
    def environment(self):
        ours = {"BENCH": json.dumps(self.setup), "PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}
        return os.environ | ours

    def _age(self, table):
        """Leave the table as a healthy queue's is: used, and analysed while empty."""
        import psycopg

        if self.setup.get("aged", True):
            self.send("send_many", 2000)
            with psycopg.connect(self.url, autocommit=True) as connection:
                connection.execute(f"DELETE FROM {table}")
                connection.execute("VACUUM ANALYZE")

    def move_away(self, seconds):
        """Put the server this far away, as a round trip, for what starts from now on."""
        self.proxy = self._stack.enter_context(closing(Proxy(self.url, seconds)))
        self.setup["url"] = self.setup["url"].replace(self.url, self.proxy.url)

    def _provide(self, server):
        sqlite, name = f"sqlite:///{self.folder}/jobs.db", f"bench{next(_numbers)}"
        if server == "Redis":  # With its append-only file, synced each second.
            return self._stack.enter_context(closing(servers.Redis())).url
        if server == "RabbitMQ":
            self.setup["settings"] |= {
                "task_default_queue": name,
                "control_exchange": name,
                "jobs_database_url": sqlite,
            }
            return _server(servers.RabbitMQ).url
        if server == "PostgreSQL":
            import psycopg

            admin = self._stack.enter_context(
                psycopg.connect(_server(servers.Postgres).url, autocommit=True)
            )
            admin.execute(f"CREATE DATABASE {name}")
            self._stack.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
            return f"{_server(servers.Postgres).url.rpartition('/')[0]}/{name}"
        return sqlite

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._stack.close()

    def python(self, *arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    def send(self, how, count, options=None, **shape):
        """Jobs per second."""
        request = json.dumps([how, {"count": count, **shape}, options or {}])
        return count / float(self.python("-m", "benchmarks.produce", request))

    def start(self):
        module = f"benchmarks.systems.{self.setup['module']}"
        for command in json.loads(
            self.python("-c", f"import json, {module} as m; print(json.dumps(m.WORKERS))")
        ):
            log = self.folder / "worker.log"
            self.workers.append(Process([sys.executable, "-m", *command], log, self.environment))

    def stop(self):
        while self.workers:
            self.workers.pop().kill()

    def send_signal(self, number):
        for worker in self.workers:
            worker.send(number)

    @property
    def done(self):
        return self.output.stat().st_size // RECORD.size

    def reach(self, jobs):
        """When that many jobs had run, and how many had by then."""
        deadline = time.monotonic() + 300
        while (done := self.done) < jobs:
            if time.monotonic() > deadline or not all(worker.alive for worker in self.workers):
                raise RuntimeError(f"{self.name} stopped at {done}:\n{self.workers[0].logs()}")
            time.sleep(0.004)
        return time.perf_counter(), done

    def drain(self, jobs):
        """Start the workers, and return the jobs per second from 10% to 100% of `jobs`."""
        before = self.done
        self.start()
        (began, first), (ended, last) = self.reach(before + jobs // 10), self.reach(before + jobs)
        return (last - first) / (ended - began)

    def latencies(self, count, pause):
        """Of jobs that are sent while the workers run, in milliseconds."""
        before = self.done
        self.send("send_each", count, pause=pause)
        self.reach(before + count)
        return [seconds * 1000 for (seconds,) in RECORD.iter_unpack(self.output.read_bytes())][
            before:
        ]

    def _processes(self):
        mains = [psutil.Process(worker.pid) for worker in self.workers]
        return [one for main in mains for one in (main, *main.children(recursive=True))]

    def megabytes(self):
        return sum(process.memory_info().rss for process in self._processes()) / 2**20

    def idle_percent(self, seconds):
        def used():
            return sum(sum(process.cpu_times()[:2]) for process in self._processes())

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds * 100


def in_turns(stages, jobs, seconds=0.25):
    """Drain each stage's backlog, with all but one frozen at any time. Return their rates.

    Two drains that follow each other differ by more than a small cost that is to be measured.
    """
    for stage in stages:
        stage.start()
        stage.reach(jobs // 20)
        stage.send_signal(signal.SIGSTOP)
    before, spent = [stage.done for stage in stages], [0.0] * len(stages)
    while all(stage.done < jobs * 0.85 for stage in stages):
        for n, stage in enumerate(stages):
            began = time.perf_counter()
            stage.send_signal(signal.SIGCONT)
            time.sleep(seconds)
            stage.send_signal(signal.SIGSTOP)
            spent[n] += time.perf_counter() - began
    return [(stage.done - before[n]) / spent[n] for n, stage in enumerate(stages)]
