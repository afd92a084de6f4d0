"""Jobs that report on their own life: callbacks, hooks, middleware and events."""

import asyncio
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

from celery import current_app
from celery.exceptions import SoftTimeLimitExceeded
from pydantic import BaseModel, SecretStr

import celery_jobs
from celery_jobs import Abort, Job, JobResult, Release, events
from tests.support import shop

shop.MISHAPS |= {
    "abort": lambda text: shop.throw(Abort(text)),
    "release": lambda text: shop.throw(Release(0.05)),
}


def tell(event, label, **fields):
    shop.write(current_app, event, label, **fields)


def kind(exc):
    return exc and type(exc).__name__


class Watched(Job):
    """Follows a script. A step that names a `JobResult` returns it."""

    name = "watched"
    retry_delay = 0

    def handle(self, label, *script):
        context = self.context

        def note(name):
            def callback(given, exc=None):
                state = getattr(context.storage.get(given.job.id), "state", None)
                tell("callback", label, what=[name, kind(exc)], same=given is context, state=state)
                if "bad-callback" in label:
                    raise RuntimeError("the callback broke")

            return callback

        context.on_success(note("replaced"))
        context.on_success(note("success"))
        context.on_temporary_failure(note("temporary"))
        context.on_failure(note("failure"))
        if "cleared" in label:
            context.on_success(None)
        starts = sum(
            line["label"] == label and line["event"] == "start"
            for line in shop.read(self.app.conf.shop_ledger)
        )
        step = script[min(starts, len(script) - 1)]
        returned = JobResult.__members__.get(step)
        shop.act(self, label, "ok" if returned else step)
        return returned

    def failed(self, exc, job):
        tell("hook", job.args[0] if job.args else job.id, what=[kind(exc), job.attempts, job.state])


class Touchy(Watched):
    name = "touchy"
    max_attempts = 10
    max_exceptions = 2


class Single(Watched):
    name = "single"
    max_attempts = 1


class Timed(Watched):
    name = "timed"
    max_attempts = 2
    timeout = 0.5
    autoretry_for = (KeyError,)


class Stubborn(Timed):
    name = "stubborn"
    max_attempts = 1

    def handle(self, label):
        try:
            time.sleep(30)
        except SoftTimeLimitExceeded:
            time.sleep(30)


class Awaited(Job):
    name = "awaited"
    retry_delay = 0
    max_attempts = 2
    timeout = 3

    async def handle(self, label, seconds=0.0, fail=False):
        tell("start", label)
        await asyncio.sleep(seconds)
        ids = {celery_jobs.context().job.id, self.request.id}
        tell("end", label, loop=id(asyncio.get_running_loop()), ids=list(ids))
        if fail:
            raise self.retry(exc=ValueError(label))
        return label


class Size(Enum):
    SMALL = "s"


@dataclass
class Line:
    size: Size
    price: Decimal


class Customer(BaseModel):
    id: UUID
    token: SecretStr


class Order(Job):
    name = "order"

    def handle(
        self, lines: list[Line], who: Customer, *ids: UUID, at: datetime | None = None
    ) -> str:
        return repr((lines, who.id, who.token.get_secret_value(), ids, at))


def outer(context, call_next):
    tell("layer", "app")
    return call_next()


def record(signal, sender=None, **fields):
    if current_app.conf.get("shop_events"):
        tell(signal.name, fields.get("id"), **fields)


def record_events():
    for signal in (
        events.job_processing,
        events.job_completed,
        events.job_failed,
        events.queue_empty,
    ):
        signal.connect(record)


def __getattr__(name):
    if name == "app":  # For `celery -A`, with receivers for the events.
        record_events()
        return shop.app
    raise AttributeError(name)


class Blocking(Job):
    name = "blocking"
    max_attempts = 1
    timeout = 0.5

    async def handle(self):
        time.sleep(4)
        shop.write(self.app, "end", "blocking")
