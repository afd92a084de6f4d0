"""A deployment of its own, with two workers and a sender, and the faults that can hit it."""

import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from celery_jobs import QueueUnavailable
from tests.faults import load
from tests.support import servers
from tests.support.site import KEY_A, KEY_B, Site

LEASE = 3
SEND = (
    "import tests.support.shop, tests.faults.meddling, tests.faults.load as m; m.produce({!r}, {})"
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
        kinds = {"redis": servers.Redis, "postgres": servers.Postgres, "rabbit": servers.RabbitMQ}
        kind = next((kinds[word] for word in kinds if word in self.name), None)
        self.server = kind and stack.enter_context(closing(kind()))
        sqlite = f"sqlite:///{folder}/jobs.db"
        url = self.server.url if kind else sqlite
        settings = {
            "broker_url": url if self.name.endswith("broker") else f"jobs+{url}",
            "jobs_database_url": sqlite if kind is servers.RabbitMQ else None,
            "include": ["tests.support.site", "tests.faults.load", "tests.faults.meddling"],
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
        time.sleep(0.1)
        worker.kill()
        return worker

    def freeze_worker(self, worker):
        worker.send(signal.SIGSTOP)
        time.sleep(LEASE + 1)
        worker.send(signal.SIGCONT)
        # It may have held SQLite's write lock meanwhile.
        return None if self.name in ("sqlite", "rabbitmq-broker") else worker

    def deploy(self, worker):
        worker.stop()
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
        if self.name not in ("sqlite", "rabbitmq-broker"):  # SQLite's clock is the machine's own.
            draft = Path(f"{self.site.ledger}.draft")
            draft.write_text(str(self._rng.choice([-3600, 3600])))
            draft.rename(f"{self.site.ledger}.clock.{worker.pid}")
        return 0

    def freeze_server(self, worker):
        if self.server:
            self.server.send(signal.SIGSTOP)
            time.sleep(LEASE + 1)
            self.server.send(signal.SIGCONT)
            return
        with closing(sqlite3.connect(self.site.folder / "jobs.db", timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            time.sleep(LEASE + 1)

    def restart_server(self, worker):
        self.server.stop()
        self.server.start()

    def cut_connections(self, worker):
        if isinstance(self.server, servers.Redis):
            import redis

            with redis.Redis.from_url(self.server.url) as client:
                for kind in ("normal", "pubsub"):
                    client.client_kill_filter(_type=kind, skipme=True)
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
        kinds += ["freeze_worker", "freeze_server"]
        if self.server:
            kinds += ["restart_server"]
        if self.name not in ("sqlite", "rabbitmq-broker"):
            kinds += ["cut_connections"] * 2 + ["jump_clock"]
        return kinds

    def footprint(self):
        """The workers' MiB and open files, and the storage's MiB."""
        mains = [psutil.Process(worker.pid) for worker in self.workers]
        everyone = [one for main in mains for one in (main, *main.children())]
        folder = self.server.folder if self.name.startswith("jobs+") else self.site.folder
        files = [f for f in folder.rglob("*") if f.is_file() and not f.match("*.log")]
        stored = sum(file.stat().st_size for file in files if "ledger" not in file.name)
        memory = sum(one.memory_info().rss for one in everyone)
        return (
            round(memory / 2**20),
            sum(one.num_fds() for one in everyone),
            round(stored / 2**20, 1),
        )
