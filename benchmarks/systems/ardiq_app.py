"""ArdiQ, whose worker loop is in Rust, awaiting 500 jobs at once and keeping no results."""

import asyncio
from itertools import islice

import uvloop
from ardiq import Ardiq

from benchmarks import work

#: It times out on hundreds of large jobs at once, in sending and in fetching.
AT_ONCE = work.SETUP.get("chunk", work.AT_ONCE)
app = Ardiq(work.SETUP["url"], concurrency=AT_ONCE, prefetch=2 * AT_ONCE, result_ttl_ms=0)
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
        while chunk := list(islice(items, 2 * AT_ONCE)):
            await app.enqueue_many(map(run.prepare, chunk))

    loop.run_until_complete(send())
