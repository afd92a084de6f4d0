"""Taskiq on Redis streams, with an async task: a blocking one would go through a thread pool."""

import asyncio
from itertools import islice

import uvloop
from taskiq_redis import RedisStreamBroker

from benchmarks import work

broker = RedisStreamBroker(work.SETUP["url"], consumer_id="0")
WORKERS = [
    [
        "taskiq",
        "worker",
        f"{__name__}:broker",
        "-w",
        "2",
        "--no-parse",
        "--log-level",
        "ERROR",
        "--max-prefetch",
        "100",
    ]
]
loop = uvloop.new_event_loop()


@broker.task(task_name="run")
async def run(data):
    if work.SLEEP:
        await asyncio.sleep(work.SLEEP)
    work.finish(data)


def send_each(items):
    async def send():
        await broker.startup()
        for data in items:
            await run.kiq(data)

    loop.run_until_complete(send())


def send_many(items):
    """It has no bulk call, so many are in flight at once."""

    async def send():
        await broker.startup()
        while chunk := list(islice(items, 50)):
            await asyncio.gather(*map(run.kiq, chunk))

    loop.run_until_complete(send())
