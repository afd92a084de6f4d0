"""ArdiQ, whose worker loop is in Rust, awaiting 500 jobs at once and keeping no results."""

import asyncio
from itertools import islice

import uvloop
from ardiq import Ardiq

from benchmarks import work

app = Ardiq(work.SETUP["url"], concurrency=work.AT_ONCE, prefetch=1000, result_ttl_ms=0)
WORKERS = [["ardiq", "run", "--quiet", f"{__name__}:app"]] * 2
loop = uvloop.new_event_loop()


@app.task()
async def run(data):
    if work.SLEEP:
        await asyncio.sleep(work.SLEEP)
    work.finish(data)


def send_each(items):
    async def send():
        for data in items:
            await run.enqueue(data)

    loop.run_until_complete(send())


def send_many(items):
    async def send():
        # It times out on a thousand large jobs at once.
        while chunk := list(islice(items, work.SETUP.get("chunk", 1000))):
            await app.enqueue_many(map(run.prepare, chunk))

    loop.run_until_complete(send())
