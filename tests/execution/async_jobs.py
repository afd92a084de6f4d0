"""Jobs that report what Celery's state looks like from inside them."""

import asyncio
import logging
import threading
import time
from contextvars import ContextVar

from celery import current_task, signals
from celery.app.log import TaskFormatter

import celery_jobs
from celery_jobs import Job
from tests.support import life, shop

tenant = ContextVar("tenant", default=None)


def enter_tenant(task_id, **_):
    tenant.set(task_id)


def look():
    record = logging.makeLogRecord({})
    return [TaskFormatter("%(task_name)s[%(task_id)s]").format(record), tenant.get()]


async def look_later():
    await asyncio.sleep(0.05)
    return look()


class Looks(Job):
    name = "looks"

    async def handle(self):
        self.update_state(state="PROGRESS", meta={"done": 1})
        state = await asyncio.to_thread(lambda: self.AsyncResult(self.request.id).state)
        views = await asyncio.gather(look_later(), asyncio.to_thread(look))
        Child.delay()
        await celery_jobs.adispatch(Child.s())
        return {"views": [look(), *views], "state": state, "task": current_task.name}


class Child(Job):
    name = "child"

    def handle(self):
        life.tell("child", self.request.parent_id)


async def awaits(context, call_next):
    life.tell("layer", "async in", id=current_task.request.id)
    try:
        return ["async", await call_next()]
    finally:
        life.tell("layer", "async out", id=context.job.id)


def blocks(context, call_next):
    with ONE_AT_A_TIME:
        return ["sync", call_next()]


ONE_AT_A_TIME = threading.RLock()


class Layered(Job):
    name = "layered"
    middleware = [awaits, blocks, awaits]

    def handle(self):
        return current_task.name


class AsyncLayered(Layered):
    name = "async_layered"

    async def handle(self):
        await asyncio.sleep(0.05)
        return current_task.name


class OnlyAsync(AsyncLayered):
    name = "only_async"
    middleware = [awaits]


async def forgets_to_await(context, call_next):
    return call_next()


class Hooked(Job):
    name = "async_hooked"
    timeout = 1
    middleware = [forgets_to_await]

    async def before_start(self, *_):
        life.tell("hook", "before_start")

    async def handle(self):
        return "done"


class SlowCallback(Job):
    name = "slow_callback"
    timeout = 1

    async def handle(self):
        life.tell("start", "job")
        self.context.on_success(lambda context: time.sleep(4))


def __getattr__(name):
    if name != "app":
        raise AttributeError(name)
    signals.task_prerun.connect(enter_tenant)
    return shop.app
