"""PgQueuer on asyncpg and uvloop, fetching 100 at a time, or 4 large jobs."""

import asyncio
import json
from functools import cache
from itertools import islice

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks import work

WORKERS = [["benchmarks.systems.pgqueuer_app"]] * 2
loop = uvloop.new_event_loop()


@cache
def queries():
    async def connect():
        found = Queries(AsyncpgDriver(await asyncpg.connect(work.SETUP["url"])))
        if not await found.has_table("pgqueuer"):
            await found.install()
        return found

    return loop.run_until_complete(connect())


def send_each(items):
    async def send(enqueue):
        for data in items:
            await enqueue("run", json.dumps(data).encode(), work.priority_of(data))

    loop.run_until_complete(send(queries().enqueue))


def send_many(items):
    async def send(enqueue):
        while chunk := list(islice(items, 1000)):
            payloads = [json.dumps(data).encode() for data in chunk]
            await enqueue(["run"] * len(chunk), payloads, list(map(work.priority_of, chunk)))

    loop.run_until_complete(send(queries().enqueue))


async def serve(found):
    manager = QueueManager(found)

    @manager.entrypoint("run")
    async def run(job):
        if work.SLEEP:
            await asyncio.sleep(work.SLEEP)
        work.finish(json.loads(job.payload))

    await manager.run(batch_size=work.SETUP.get("chunk", 100))


if __name__ == "__main__":
    loop.run_until_complete(serve(queries()))
