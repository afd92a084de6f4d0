"""A deployment of its own, with two workers and a sender."""

import re
import time
from contextlib import closing

import psutil

from tests.faults import load
from tests.faults.checker import LEASE, Fault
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
PATCHES = ["tests.faults.clock", "tests.faults.patches"]
SEND = f"import tests.support.shop, {', '.join(PATCHES)}; tests.faults.load.produce({{!r}}, {{}})"


class Fleet:
    def __init__(self, deployment, folder, stack, rng, rate, **settings):
        self.name, _, pool = deployment.partition("/")
        self.rng, self._rate, self.faults = rng, rate, []
        #: The logs of workers that did not stop when they were told to.
        self.hung = []
        self.disk = stack.enter_context(closing(Disk()))
        self.sqlite = self.disk.path / "jobs.db" if self.name in ON_SQLITE else None
        kind = next((SERVERS[word] for word in SERVERS if word in self.name), None)
        where = {} if self.sqlite else {"parent": self.disk.path}
        self.server = kind and stack.enter_context(closing(kind(**where)))
        sqlite = f"sqlite:///{self.sqlite}"
        url = self.server.url if kind else sqlite
        if kind is servers.RabbitMQ:
            self.proxy = stack.enter_context(closing(Proxy(url)))
            url = self.proxy.url
        settings |= {
            "broker_url": url if self.name.endswith("broker") else f"jobs+{url}",
            "broker_transport_options": {"master_name": "main"} if "redis" in self.name else {},
            "jobs_database_url": sqlite if kind is servers.RabbitMQ else None,
            "include": ["tests.support.site", "tests.faults.load", *PATCHES],
            "jobs_lease": LEASE,
            "jobs_key": f"{KEY_A},{KEY_B}",
        }
        self.site = stack.enter_context(closing(Site(folder, settings, self.name)))
        self.site.pool = pool or "prefork"
        self.workers = [worker.ready() for worker in [self.site.worker(), self.site.worker()]]
        self.start_sender()

    def start_sender(self):
        self.sender = self.site.spawn("-c", SEND.format(f"{self.rng.random():.6f}"[2:], self._rate))

    def inject(self, fault):
        """Call `fault(fleet, worker)`, and return once the fleet is whole again."""
        which, began = self.rng.randrange(2), time.monotonic()
        worker = self.workers[which]
        fault(self, worker)
        self.faults.append(Fault(fault.__name__, worker.pid, began, time.monotonic()))
        if not worker.alive:
            self.workers[which] = self.site.worker().ready()

    def label(self, kind, part=0):
        """A label for a job that the present fault sends."""
        return f"{kind}-{len(self.faults)}.{part}"

    def send(self, job, label, key=0, *, seconds=0, **options):
        """Dispatch a job that must then run, even if the library takes it for a duplicate."""
        self.site.jobs.dispatch(job.s(label, key, seconds), **{"priority": 9} | options)
        load.write("sent", label)

    def wait_for(self, event, labels, seconds=20):
        """Wait for these lines in the log, and leave it to the checker if they do not come."""
        deadline, missing = time.monotonic() + seconds, [f"{event} {one} " for one in labels]
        while missing and time.monotonic() < deadline:
            time.sleep(0.05)
            text = self.site.ledger.read_text()
            while missing and missing[-1] in text:
                missing.pop()

    def dead_processes(self):
        return [one for one in (*self.workers, self.sender) if not one.alive]

    def footprint(self):
        mains = [psutil.Process(worker.pid) for worker in self.workers]
        everyone = [one for main in mains for one in (main, *main.children())]
        return {
            "worker MiB": sum(one.memory_info().rss for one in everyone) / 2**20,
            "open files and connections": sum(one.num_fds() for one in everyone),
            "storage MiB": self.stored_bytes() / 2**20,
        }

    def stored_bytes(self):
        if self.sqlite:
            return sum(file.stat().st_size for file in self.disk.path.glob("jobs.db*"))
        if "redis" in self.name:
            return int(re.search(rb"used_memory:(\d+)", self.server.master.command("INFO"))[1])
        import psycopg

        with psycopg.connect(self.server.url) as connection:
            return connection.execute("SELECT pg_database_size('postgres')").fetchone()[0]
