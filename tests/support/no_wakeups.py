"""Importing this turns off every wake-up in the process, but those of `WaitQueueCheck`.

tests/flow/conftest.py imports it, and has workers import it, if JOBS_TEST_NO_WAKEUPS is set.

Each storage has one routine that wakes a wait queue, whatever the occasion. It is changed to ignore
a wake-up unless its number of jobs carries a mark, which only the check adds.
"""

import hashlib

from celery_jobs.flow import wait_queues
from celery_jobs.storage import Wake
from celery_jobs.storage.postgres import schema
from celery_jobs.storage.postgres.storage import PostgresStorage
from celery_jobs.storage.redis import scripts
from celery_jobs.storage.redis.storage import RedisStorage
from celery_jobs.storage.sqlite import SQLiteStorage, transaction

MARK = 1_000_000


def replaced(text, old, new):
    assert text.count(old) == 1, f"the wake-up routine has changed, and lacks {old!r}"
    return text.replace(old, new)


def postgres_scripts(name, load=schema._scripts):
    loaded = load(name)
    limit = "ORDER BY priority DESC, key LIMIT {} FOR UPDATE SKIP LOCKED\n    ));\n    IF FOUND"
    marked = limit.format(f"greatest(wanted - {MARK}, 0)")
    return loaded | {"functions_2": replaced(loaded["functions_2"], limit.format("wanted"), marked)}


def redis_scripts():
    header = "local function wake(wait_queue, queue, count, delay)\n"
    check = f"  count = count - {MARK}\n  if count <= 0 then return end\n"
    found = {}
    for name, (_, source) in scripts.SCRIPTS.items():
        if header in source:
            source = replaced(source, header, header + check)
            found[name] = hashlib.sha1(source.encode()).hexdigest(), source
    assert "commit" in found, "the wake-up routine has changed"
    return found


wait_queues.Wake = lambda wait_queue, queue, jobs: Wake(wait_queue, queue, jobs + MARK)
transaction.SQL["wake"] = replaced(
    transaction.SQL["wake"], "LIMIT $jobs", f"LIMIT max($jobs - {MARK}, 0)"
)
schema._scripts = postgres_scripts
scripts.SCRIPTS.update(redis_scripts())
for storage in (SQLiteStorage, PostgresStorage, RedisStorage):
    storage.watch = lambda self: None
