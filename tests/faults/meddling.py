"""Loaded into senders and workers: clock jumps, and the sabotage that the checker must notice."""

import os
import random
import time

import time_machine
from celery import signals

from celery_jobs.flow.unique import Unique
from celery_jobs.publish import outbox
from celery_jobs.transport.claims import Claims

SABOTAGES = ("lose", "repeat", "leak")


@signals.task_prerun.connect
def follow_the_clock(task, state={}, **_):  # noqa: B006
    """A file named after the worker holds its clock's error."""
    path = f"{task.app.conf.shop_ledger}.clock.{os.getpgid(0)}"
    if os.path.exists(path) and not state:
        with open(path) as file:
            state["travel"] = time_machine.travel(time.time() + float(file.read())).start()


sabotage, push, settle = os.environ.get("SABOTAGE"), outbox.push, Claims.settle
if sabotage == "lose":
    outbox.push = lambda runtime, target, jobs: push(runtime, target, jobs[:19])
elif sabotage == "repeat":

    def sometimes_release(self, outcome, tied=None):
        again = outcome.action == "complete" and not tied and random.random() < 0.05
        settle(self, outcome._replace(action="release") if again else outcome, tied)

    Claims.settle = sometimes_release
elif sabotage == "leak":
    Unique.ended = classmethod(lambda *arguments: None)
