"""One test's deployment: its settings, its app, its workers and their ledger."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from celery import signals

import celery_jobs
from tests.support import shop
from tests.support.processes import Process, until

ROOT = Path(__file__).parents[2]
KEY_A, KEY_B = "a" * 32, "b" * 40


@signals.worker_ready.connect
def announce(**_):
    print("SHOP IS READY", file=sys.__stdout__, flush=True)


class Worker(Process):
    def ready(self):
        until(lambda: "SHOP IS READY" in self.logs() or not self.alive, 60, self.logs)
        assert self.alive, self.logs()
        return self


class Site:
    def __init__(self, folder, settings, name="sqlite", dump=None):
        self.folder, self.name, self._dump = folder, name, dump
        self.ledger = folder / "ledger"
        self.ledger.touch()
        self.settings = {
            "shop_ledger": str(self.ledger),
            "include": ["tests.support.site"],
            "jobs_lease": 2,
            "jobs_key": KEY_A,
            "result_backend": "jobs",
            **settings,
        }
        self.processes, self.apps = [], []
        #: The pool of the workers that name none.
        self.pool = "prefork"
        self.configure()

    def configure(self, **settings):
        """Change the settings, for a new app here and for the workers that start from now on."""
        self.settings |= settings
        self.app = self.other_app()
        self.app.set_current()
        self.jobs = celery_jobs.install(self.app)
        return self

    def other_app(self, **settings):
        self.apps.append(shop.make_app(self.settings | settings))
        getattr(self, "app", self.apps[-1]).set_current()
        return self.apps[-1]

    @property
    def queue(self):
        return self.app.conf.task_default_queue

    @property
    def own_url(self):
        """The broker URL, for a program that does not have the other settings."""
        url = self.settings["broker_url"]
        prefix = self.settings.get("broker_transport_options", {}).get("global_keyprefix")
        return f"{url}?global_keyprefix={prefix}" if url.startswith("jobs+redis") else url

    def environment(self, **settings):
        return {
            **os.environ,
            "SHOP_SETTINGS": json.dumps(self.settings | settings),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(self.folder)]),
            "C_FORCE_ROOT": "1",
        }

    def spawn(self, *arguments, kind=Process, **settings):
        log = self.folder / f"process-{len(self.processes)}.log"
        command = [sys.executable, *arguments]
        self.processes.append(kind(command, log, self.environment(**settings), cwd=self.folder))
        return self.processes[-1]

    def worker(self, *options, pool=None, concurrency=2, app="tests.support.shop", **settings):
        pool = pool or self.pool
        if pool == "jobs":
            settings["worker_pool"] = "celery_jobs:Pool"
        named = () if pool in ("jobs", "default") else ("-P", pool)
        return self.spawn(
            *("-m", "celery", "-A", app, "worker", "-n", f"w{len(self.processes)}@x"),
            *(*named, "-c", str(concurrency), "--without-mingle", "--without-gossip", *options),
            kind=Worker,
            **settings,
        )

    def celery(self, *arguments, app="tests.support.shop", check=True, **settings):
        process = self.spawn("-m", "celery", *(["-A", app] if app else []), *arguments, **settings)
        code = process.popen.wait(60)
        assert code == 0 or not check, process.logs()
        return process.logs()

    def logs(self):
        return "\n".join(process.logs()[-6000:] for process in self.processes)

    def until(self, condition, seconds=30):
        return until(condition, seconds * float(os.environ.get("JOBS_TEST_PATIENCE", 1)), self.logs)

    def lines(self, event, label=None):
        lines = shop.read(self.ledger)
        return [line for line in lines if line["event"] == event and label in (None, line["label"])]

    def starts(self, label=None):
        return self.lines("start", label)

    def order(self, event="start"):
        return [line["label"] for line in self.lines(event)]

    def started(self, label, times=1):
        return self.until(lambda: len(lines := self.starts(label)) >= times and lines)

    def ended(self, *labels):
        self.until(lambda: set(labels) <= set(self.order("end")))

    def open(self, gate):
        Path(f"{self.ledger}.{gate}").touch()

    def failure(self, result):
        id = getattr(result, "id", result)
        return self.until(lambda: next((job for job in self.jobs.failed() if job.id == id), None))

    def gone(self, *results):
        self.until(lambda: not any(self.jobs.get(result.id) for result in results))

    def stored_bytes(self):
        """Everything that the storage and the broker hold, as they hold it."""
        if self._dump:
            return self._dump()
        # In a child: closing the file here would cancel this process's SQLite locks.
        files = [path for path in self.folder.glob("jobs.db*") if path.is_file()]
        return subprocess.run(["cat", *files], capture_output=True, check=False).stdout

    def close(self):
        for process in self.processes:
            process.kill()
        for app in self.apps:
            with suppress(Exception):
                celery_jobs.install(app).storage.close()
            # Or a result that is collected later would try for 20 s to reach a Redis that is gone.
            if consumer := getattr(app._backend, "result_consumer", None):
                consumer.cancel_for = lambda task_id: None
            app.close()
