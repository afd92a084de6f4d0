"""A deployment of its own, with two workers and a sender, and the faults that can hit it."""

import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from celery_jobs import QueueUnavailable, dispatch
from tests.faults import load
from tests.faults.checker import LEASE
from tests.faults.disk import Disk
from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.site import KEY_A, KEY_B, Site

ON_SQLITE = ("sqlite", "rabbitmq-broker")
SERVERS = {
    "redis": servers.ReplicatedRedis,
    "postgres": servers.Postgres,
    "rabbit": servers.RabbitMQ,
}
SEND = (
    "import tests.support.shop, tests.faults.patches, tests.faults.load as m; m.produce({!r}, {})"
)


class Fault(NamedTuple):
    kind: str
    #: The worker that it hit. None where it hit the storage or the broker, and so all of them.
    worker: int | None
    began: float
    ended: float


class Fleet:
    def __init__(self, deployment, folder, stack, rng, rate):
        self.name, _, pool = deployment.partition("/")
        self._rng, self._rate, self.faults, self._senders = rng, rate, [], 0
        #: The logs of workers that did not stop when they were told to.
        self.hung = []
        self.disk = stack.enter_context(closing(Disk()))
        self.sqlite = self.disk.path / "jobs.db" if self.name in ON_SQLITE else None
        kind = next((SERVERS[word] for word in SERVERS if word in self.name), None)
        where = {} if self.sqlite else {"parent": self.disk.path}
        self.server = kind and stack.enter_context(closing(kind(**where)))
        sqlite, self._clock_error = f"sqlite:///{self.sqlite}", 0
        url = self.server.url if kind else sqlite
        if kind is servers.RabbitMQ:
            self.proxy = stack.enter_context(closing(Proxy(url)))
            url = self.proxy.url
        settings = {
            "broker_url": url if self.name.endswith("broker") else f"jobs+{url}",
            "broker_transport_options": {"master_name": "main"} if "redis" in self.name else {},
            "jobs_database_url": sqlite if kind is servers.RabbitMQ else None,
            "include": ["tests.support.site", "tests.faults.load", "tests.faults.patches"],
            "jobs_lease": LEASE,
            "jobs_key": f"{KEY_A},{KEY_B}",
        }
        self.site = stack.enter_context(closing(Site(folder, settings, self.name)))
        self.site.pool = pool or "prefork"
        self.workers = [worker.ready() for worker in [self.site.worker(), self.site.worker()]]
        self.sender = self._new_sender()

    def _new_sender(self):
        self._senders += 1
        return self.site.spawn("-c", SEND.format(f"{self._rng.random():.6f}"[2:], self._rate))

    def inject(self, kind):
        """It returns once the fleet is whole again."""
        which, began = self._rng.randrange(2), time.monotonic()
        worker = self.workers[which]
        hit = getattr(self, kind)(worker)
        self.faults.append(
            Fault(kind, worker.pid if hit is worker else hit, began, time.monotonic())
        )
        if not worker.alive:
            self.workers[which] = self.site.worker().ready()

    def dead_processes(self):
        return [one for one in (*self.workers, self.sender) if not one.alive]

    # Each returns the worker that may now repeat a job, None for all of them, or 0 for none.

    def kill_child(self, worker):
        with suppress(psutil.NoSuchProcess, IndexError):
            self._rng.choice(psutil.Process(worker.pid).children()).kill()
        return worker

    def kill_worker(self, worker):
        with suppress(QueueUnavailable):  # So that it dies in the middle of a job.
            for n in range(4):
                [label] = load.send_one("slow", f"{len(self.faults)}.{n}", self._rng)
                load.write("sent", label)
        time.sleep(0.2)
        worker.kill()
        return worker

    def freeze_worker(self, worker):
        worker.send(signal.SIGSTOP)
        time.sleep(LEASE + 1)
        worker.send(signal.SIGCONT)
        # It may have held SQLite's write lock meanwhile.
        return None if self.sqlite else worker

    def deploy(self, worker):
        try:
            worker.stop()
        except subprocess.TimeoutExpired:
            worker.popen.send_signal(signal.SIGUSR1)  # Celery prints its threads' stacks.
            time.sleep(1)
            self.hung.append(worker.logs()[-6000:])
            return self.kill_worker(worker)
        return 0

    def rotate_key(self, worker):
        self.site.configure(jobs_key=",".join(self.site.settings["jobs_key"].split(",")[::-1]))
        self.kill_sender(worker)
        return self.deploy(worker)

    def kill_sender(self, worker):
        self.sender.kill()
        self.sender = self._new_sender()
        return 0

    def jump_clock(self, worker):
        """SQLite's clock is the machine's own, so there it jumps for every process."""
        self._clock_error += 3600
        error = self._clock_error if self.sqlite else self._rng.choice([-3600, 3600])
        draft = Path(f"{self.site.ledger}.draft")
        draft.write_text(str(error))
        draft.rename(f"{self.site.ledger}.clock.{'all' if self.sqlite else worker.pid}")
        time.sleep(LEASE / 2)
        return 0

    def fill_disk(self, worker):
        with self.disk.full():
            try:
                for n in range(100):  # The storage may have room to spare in its files.
                    label = f"large-{len(self.faults)}.{n}"
                    dispatch(load.Simple.s(label, "x" * 4_000_000), priority=1, delay=LEASE)
                    load.write("sent", label)
                raise AssertionError("The full disk took 400 MB")
            except QueueUnavailable:
                time.sleep(LEASE + 1)
        if "redis" in self.name:
            self.server.recover_from_full_disk()
        elif self.server:
            self.server.start()  # It may have given up.

    def fail_over(self, worker):
        self.server.fail_over()

    def crash_master(self, worker):
        self.server.fail_over(crash=True)

    def freeze_server(self, worker):
        if self.server:
            self.server.send(signal.SIGSTOP)
            time.sleep(LEASE + 1)
            self.server.send(signal.SIGCONT)
            return
        with closing(sqlite3.connect(self.sqlite, timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            time.sleep(LEASE + 1)

    def restart_server(self, worker):
        self.server.stop()
        self.server.start()

    def cut_connections(self, worker):
        if "redis" in self.name:
            for kind in ("normal", "pubsub"):
                self.server.master.command("CLIENT", "KILL", "TYPE", kind)
            return
        if "rabbit" in self.name:
            self.proxy.cut()
            return
        import psycopg

        with psycopg.connect(self.server.url) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE pid <> pg_backend_pid() AND backend_type = 'client backend'"
            )

    def kinds(self):
        """As often as each should happen."""
        kinds = ["kill_child"] * 4 + ["kill_worker"] * 3 + ["kill_sender", "deploy", "rotate_key"]
        kinds += ["freeze_worker", "freeze_server", "jump_clock"]
        kinds += ["fill_disk"] * self.disk.can_fill
        kinds += ["restart_server", "cut_connections", "cut_connections"] * bool(self.server)
        return kinds + ["fail_over", "crash_master"] * ("redis" in self.name)

    def footprint(self):
        mains = [psutil.Process(worker.pid) for worker in self.workers]
        everyone = [one for main in mains for one in (main, *main.children())]
        return {
            "worker MiB": sum(one.memory_info().rss for one in everyone) / 2**20,
            "open files and connections": sum(one.num_fds() for one in everyone),
            "storage MiB": self._stored_bytes() / 2**20,
        }

    def _stored_bytes(self):
        if self.sqlite:
            return sum(file.stat().st_size for file in self.disk.path.glob("jobs.db*"))
        if "redis" in self.name:
            return int(re.search(rb"used_memory:(\d+)", self.server.master.command("INFO"))[1])
        import psycopg

        with psycopg.connect(self.server.url) as connection:
            return connection.execute("SELECT pg_database_size('postgres')").fetchone()[0]
