"""The app that both the release and today's code run. It uses only what the release documents.

Jobs append what they do to a log file, in the form that `Site.lines` reads.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from celery import Celery, current_app, shared_task, signals

import celery_jobs
from celery_jobs import Concurrency, Debounce, Job, Throttle, Unique
from examples.folder_storage import FolderStorage

HOUR = 3600


def log(event, label, **fields):
    line = {"event": event, "label": label, "time": time.time(), **fields}
    line |= {"version": os.environ.get("UPGRADE_VERSION"), "worker": os.getpgid(0)}
    with open(current_app.conf.shop_ledger, "a") as file:
        file.write(json.dumps(line) + "\n")


def ended():
    lines = map(json.loads, Path(current_app.conf.shop_ledger).read_text().split("\n")[:-1])
    return {line["label"] for line in lines if line["event"] == "end"}


def is_open(gate):
    return Path(f"{current_app.conf.shop_ledger}.{gate}").exists()


def queue(name):
    """Tests share a RabbitMQ, where each has a default queue of its own."""
    return f"{current_app.conf.task_default_queue}-{name}"


def by_key(label, key="", **_):
    return key


class Work(Job):
    """Returns its label. It waits for the gate `waits_for`, and fails until `needs` is open."""

    name = "upgrade.work"
    max_attempts = 2
    retry_delay = 0

    def handle(self, label, key="", *, waits_for=None, needs=None, pauses=None, seconds=0):
        log("start", label, key=key, attempt=self.context.attempt)
        while waits_for and not is_open(waits_for):
            time.sleep(0.02)
        time.sleep(seconds)
        if pauses and self.context.attempt == 1:
            celery_jobs.pause(pauses)
        if needs and not is_open(needs):
            raise LookupError(f"{label} needs {needs}")
        log("end", label, key=key)
        return label


def variant(name, **options):
    return type(name, (Work,), {"name": f"upgrade.{name}", **options})


Once = variant("once", max_attempts=1)
Distinct = variant("distinct", unique=Unique(key=by_key))
OncePerHour = variant("once_per_hour", unique=Unique(key=by_key, period=HOUR))
Debounced = variant("debounced", debounce=Debounce(0.2, key=by_key))
Serial = variant("serial", concurrency=Concurrency(1, key=by_key))
TwoPerHour = variant("two_per_hour", throttle=Throttle(2, per=HOUR, key=by_key))
Gated = variant("gated", minimum_count=3)


class Collect(Job):
    """Logs what the step before it, a chord or a batch has passed on."""

    name = "upgrade.collect"

    def handle(self, given, label):
        log("start", label)
        log("end", label, given=given)
        return given


class Bulk(Job):
    name = "upgrade.bulk"
    bulk = True

    def handle(self, labels: dict[str, str]) -> None:
        for label in labels.values():
            log("start", label)
            log("end", label)


@dataclass
class Item:
    name: str
    price: Decimal


class Total(Job):
    name = "upgrade.total"

    def handle(self, label: str, items: list[Item]) -> str:
        log("start", label)
        log("end", label)
        return repr(sum(item.price for item in items))


@shared_task(name="upgrade.plain")
def plain(label, needs=None):
    log("start", label)
    if needs and not is_open(needs):
        raise LookupError(f"{label} needs {needs}")
    log("end", label)
    return label


def make_app(settings):
    code = Path(os.environ["UPGRADE_CODE"])
    assert Path(celery_jobs.__file__).parents[1] == code, f"{celery_jobs.__file__} is not in {code}"
    app, folder = Celery("shop"), settings.get("shop_folder_storage")
    celery_jobs.install(app, storage=folder and FolderStorage(folder))
    app.conf.update(settings)
    if folder:  # A worker refuses to start with flow rules on a storage that cannot keep them.
        for job in (Distinct, OncePerHour, Debounced, Serial, TwoPerHour, Gated, Bulk):
            app.tasks.unregister(job.name)
    return app


if "UPGRADE_CODE" in os.environ:
    app = make_app(json.loads(os.environ["SHOP_SETTINGS"]))

    @signals.worker_ready.connect
    def announce(**_):
        print("SHOP IS READY", file=sys.__stdout__, flush=True)
