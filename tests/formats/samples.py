"""Loads stored samples. `python -m tests.formats.samples NAME` saves today's formats as a new set.

A set is never changed once it is released: every later release must open it.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from celery_jobs import Job, dispatch
from tests.support import servers
from tests.support.shop import Act, Once
from tests.support.site import Site

HERE = Path(__file__).parent
FILES = {"sqlite": "sqlite.sql", "jobs+redis": "redis.json", "jobs+postgresql": "postgres.sql"}


class Sole(Job):
    name = "formats.sole"
    unique = True
    concurrency = 1

    def handle(self, key):
        return key


def fill(site):
    dispatch(Act.s("done", data={"n": 1}), task_id="done")
    dispatch(Once.s("failed", "raise", "ok", data="é"), task_id="failed", priority=3)
    site.jobs.process()
    dispatch(Act.s("later"), task_id="later", delay=90 * 365 * 86_400)
    dispatch(Act.si("first") | Act.si("second"), priority=9)
    dispatch(Act.s("packed"), compression="zlib", priority=-9)
    dispatch(Sole.s("key"), task_id="sole")
    with site.jobs.batch(then=Act.si("then")) as batch:
        batch.add(Act.s("member"))


def load(site, folder, unique):
    text, url = (folder / FILES[site.name]).read_text(), site.settings["broker_url"][5:]
    if site.name == "sqlite":
        with closing(sqlite3.connect(site.folder / "jobs.db")) as connection:
            connection.executescript(text)
    elif site.name == "jobs+redis":
        import redis

        with redis.Redis.from_url(url) as client:
            for key, value in json.loads(text).items():
                client.restore(unique + key, 0, bytes.fromhex(value))
    else:
        import psycopg

        with psycopg.connect(url.partition("?")[0]) as connection:
            connection.execute(text.replace("sample_schema", unique))


def save(folder):
    import redis

    folder.mkdir()
    with (
        closing(servers.Redis()) as cache,
        closing(servers.Postgres()) as postgres,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for url in (
            f"sqlite:///{scratch}/jobs.db",
            cache.url,
            f"{postgres.url}?schema=sample_schema",
        ):
            with closing(
                Site(Path(scratch), {"broker_url": f"jobs+{url}", "result_expires": None})
            ) as site:
                fill(site)
            site.ledger.unlink()
        with closing(sqlite3.connect(f"{scratch}/jobs.db")) as connection:
            (folder / "sqlite.sql").write_text("\n".join(connection.iterdump()) + "\n")
        client = redis.Redis.from_url(cache.url)
        keys = {key.decode(): client.dump(key).hex() for key in sorted(client.keys())}
        (folder / "redis.json").write_text(json.dumps(keys, indent=1) + "\n")
        command = [
            servers.program("pg_dump", "/usr/lib/postgresql/*/bin"),
            "--inserts",
            "-O",
            "-n",
            "sample_schema",
            postgres.url,
        ]
        lines = subprocess.check_output(command, text=True).splitlines()
        (folder / "postgres.sql").write_text(
            "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))
        )


if __name__ == "__main__":
    save(HERE / sys.argv[1])
