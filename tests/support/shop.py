"""The app under test. Its tasks follow a script, and write what they do to a ledger."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

from celery import Celery, shared_task
from celery.exceptions import Ignore, Reject

import celery_jobs
from celery_jobs import Job
from examples.folder_storage import FolderStorage


def make_app(settings):
    app = Celery("shop", include=settings.get("include"))
    folder = settings.get("shop_folder_storage")
    celery_jobs.install(app, storage=folder and FolderStorage(folder))
    app.conf.update(settings)
    return app


def write(app, event, label, **fields):
    line = {"event": event, "label": label, "time": time.time(), "pid": os.getpid(), **fields}
    with open(app.conf.shop_ledger, "a") as ledger:
        ledger.write(json.dumps(line) + "\n")


def read(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


class Unpicklable(Exception):
    def __init__(self, text, *, lock):
        super().__init__(text)
        self.lock = lock


def act(task, label, *script, data=None):
    """Do the n-th step of the script on the n-th start. The last step repeats."""
    app, request = task.app, task.request
    starts = len(script) > 1 and sum(
        line["event"] == "start" and line["label"] == label for line in read(app.conf.shop_ledger)
    )
    write(app, "start", label, retries=request.retries, headers=request.headers, id=request.id)
    for step in (script or ["ok"])[min(starts, len(script) - 1)].split():
        verb, _, argument = step.partition(":")
        if verb == "sleep":
            time.sleep(float(argument))
        elif verb == "wait":
            while not Path(f"{app.conf.shop_ledger}.{argument}").exists():
                time.sleep(0.01)
        elif verb == "log":
            logging.getLogger("shop").warning("%s logs %s", label, argument or data)
        elif verb == "progress":
            celery_jobs.context().progress(*map(int, argument.split("/")))
        elif verb == "send":
            celery_jobs.dispatch(Act.s(argument), task_id=argument)
        elif verb == "retry":
            task.retry(countdown=float(argument or 0))
        elif verb != "ok":
            MISHAPS[verb](f"{label} went wrong {data or ''}".strip())
    write(app, "end", label)
    return data


def throw(exc):
    raise exc


MISHAPS = {
    "raise": lambda text: throw(ValueError(text)),
    "expected": lambda text: throw(KeyError(text)),
    "unpicklable": lambda text: throw(Unpicklable(text, lock=(n for n in ()))),
    "memory": lambda text: throw(MemoryError(text)),
    "reject": lambda text: throw(Reject(text)),
    "requeue": lambda text: throw(Reject(text, requeue=True)),
    "ignore": lambda text: throw(Ignore()),
    "exit": lambda text: sys.exit(3),
    "kill": lambda text: os.kill(os.getpid(), signal.SIGKILL),
    "kill-worker": lambda text: os.killpg(0, signal.SIGKILL),
}


class Act(Job):
    name = "act"
    retry_delay = 0.2
    throws = (KeyError,)

    def handle(self, label, *script, data=None):
        return act(self, label, *script, data=data)


class Once(Act):
    name = "once"
    max_attempts = 1


class Limited(Act):
    name = "limited"
    max_attempts = 2
    time_limit = 1


def scripted(name, **options):
    @shared_task(name=name, bind=True, **options)
    def task(self, label, *script, data=None):
        return act(self, label, *script, data=data)

    return task


decorated = scripted("decorated", base=Job, max_attempts=2, retry_delay=0)
plain = scripted("plain")
plain_late = scripted("plain_late", acks_late=True)
plain_limited = scripted("plain_limited", time_limit=1)
plain_retrying = scripted(
    "plain_retrying", autoretry_for=(ValueError,), max_retries=2, default_retry_delay=0.1
)


@shared_task(base=Job, name="add", retry_delay=0)
def add(a, b):
    return a + b


@shared_task(name="echo")
def echo(value=None):
    return value


@shared_task(name="note", bind=True)
def note(self, value=None, label="note"):
    write(self.app, "end", label, value=value, priority=self.request.delivery_info["priority"])
    return value


if "SHOP_SETTINGS" in os.environ:
    app = make_app(json.loads(os.environ["SHOP_SETTINGS"]))
