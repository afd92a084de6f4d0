"""One durable write per call through the storage's usual driver: the limit for one dispatch."""

import json
import sqlite3
from functools import cache

from benchmarks.work import SETUP


@cache
def writer():
    url = SETUP["url"]
    if url.startswith("redis"):
        import redis

        client = redis.Redis.from_url(url)
        return lambda data: client.lpush("bare", data)
    if url.startswith("sqlite"):
        db = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE bare (data)"
        )
        return lambda data: db.execute("INSERT INTO bare VALUES (?)", [data])
    import psycopg

    connection = psycopg.connect(url, autocommit=True)
    connection.execute("CREATE TABLE bare (key bigserial PRIMARY KEY, data bytea)")
    return lambda data: connection.execute("INSERT INTO bare (data) VALUES (%s)", [data])


def send_each(items):
    write = writer()
    for data in items:
        write(json.dumps(data).encode())
