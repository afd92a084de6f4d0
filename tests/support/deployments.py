"""Fixtures for the servers, and for the five ways to deploy the library on them.

JOBS_TEST_REDIS_URL, JOBS_TEST_POSTGRES_URL and JOBS_TEST_RABBITMQ_URL point the tests at servers
that are already running. Each test keeps to a key prefix, schema or queues of its own there.
"""

import fcntl
import json
import os
import secrets
import shutil
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from kombu import Connection

from tests.support import servers
from tests.support.site import Site

DEPLOYMENTS = ["sqlite", "jobs+redis", "jobs+postgresql", "redis-broker", "rabbitmq-broker"]
WITH_OWN_POOL = [f"{name}/jobs" for name in DEPLOYMENTS[:3]]


@contextmanager
def needed():
    """A missing server skips a test on a developer's machine, and fails it in CI."""
    try:
        yield
    except servers.Missing as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        os.environ["JOBS_TEST_SHARED"] = tempfile.mkdtemp(prefix="jobs-tests-")


def pytest_unconfigure(config):
    """RabbitMQ is slow to start, so the test processes share one, and it is stopped here."""
    if hasattr(config, "workerinput"):
        return
    shared = Path(os.environ["JOBS_TEST_SHARED"])
    if (note := shared / "rabbitmq.json").exists():
        server = json.loads(note.read_text())
        for pid in server["pids"]:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                    process.kill()
        shutil.rmtree(server["folder"], ignore_errors=True)
    shutil.rmtree(shared)


@pytest.fixture(scope="session")
def rabbitmq_url():
    if url := os.environ.get("JOBS_TEST_RABBITMQ_URL"):
        return url
    note = Path(os.environ["JOBS_TEST_SHARED"], "rabbitmq.json")
    with note.with_suffix(".lock").open("w") as lock, needed():
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not note.exists():
            server = servers.RabbitMQ()
            pids = [server.process.pid, server.epmd.pid]
            note.write_text(
                json.dumps({"url": server.url, "pids": pids, "folder": str(server.folder)})
            )
    return json.loads(note.read_text())["url"]


@pytest.fixture
def start():
    """Start a server that this test has to itself."""
    started = []

    def start(kind, *arguments, **options):
        with needed():
            started.append(kind(*arguments, **options))
        return started[-1]

    yield start
    for server in reversed(started):
        server.close()


@pytest.fixture
def unique():
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def redis_server_url(start):
    return os.environ.get("JOBS_TEST_REDIS_URL") or start(servers.Redis).url


@pytest.fixture
def redis_url(redis_server_url, unique):
    return f"{redis_server_url}?global_keyprefix={unique}"


@pytest.fixture(scope="session")
def postgres():
    with needed():
        server = servers.Postgres()
    with closing(server):
        yield server


@pytest.fixture
def postgres_server_url(request):
    return os.environ.get("JOBS_TEST_POSTGRES_URL") or request.getfixturevalue("postgres").url


@pytest.fixture
def postgres_url(postgres_server_url, unique):
    import psycopg

    yield f"{postgres_server_url}?schema={unique}"
    with psycopg.connect(postgres_server_url, autocommit=True) as connection:
        connection.execute(f"DROP SCHEMA IF EXISTS {unique} CASCADE")


def dump_redis(url, prefix):
    import base64
    import re

    import redis

    with redis.Redis.from_url(url) as client:
        readers = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"list": lambda key: client.lrange(key, 0, -1),
            b"zset": lambda key: client.zrange(key, 0, -1),
            b"stream": client.xrange,
            b"none": str,
        }
        keys = client.keys(f"{prefix}*")
        text = repr([(key, readers[client.type(key)](key)) for key in keys]).encode()
    # kombu keeps the bodies of its own messages in base64.
    return text + b"".join(map(base64.b64decode, re.findall(rb'"body": "([\w+/=]+)"', text)))


def dump_postgres(url, schema):
    import psycopg

    with psycopg.connect(url) as connection:
        tables = ("jobs", "vals", "members", "notices", "history")
        rows = [connection.execute(f"SELECT * FROM {schema}.{t}").fetchall() for t in tables]
    return repr(rows).encode()


def deploy(name, folder, fixture):
    unique, sqlite = fixture("unique"), f"sqlite:///{folder}/jobs.db"
    if name == "sqlite":
        return Site(folder, {"broker_url": f"jobs+{sqlite}"})
    if name == "jobs+postgresql":
        settings = {"broker_url": f"jobs+{fixture('postgres_url')}"}
        url = fixture("postgres_server_url")
        return Site(folder, settings, name, lambda: dump_postgres(url, unique))
    if "redis" in name:
        url = fixture("redis_server_url")
        settings = {
            "broker_url": f"jobs+{url}" if name == "jobs+redis" else url,
            "broker_transport_options": {"global_keyprefix": unique},
        }
        return Site(folder, settings, name, lambda: dump_redis(url, unique))
    names = ("task_default_queue", "control_exchange", "event_exchange")
    settings = {
        "broker_url": fixture("rabbitmq_url"),
        "jobs_database_url": sqlite,
        **{setting: f"{unique}-{setting.split('_')[0]}" for setting in names},
    }
    return Site(folder, settings, name)


def deployed(name, request):
    name, _, pool = name.partition("/")
    site = deploy(name, request.getfixturevalue("tmp_path"), request.getfixturevalue)
    site.pool = pool or site.pool
    yield site
    site.close()
    if name == "rabbitmq-broker":
        with Connection(request.getfixturevalue("rabbitmq_url")) as connection:
            connection.default_channel.queue_delete(site.queue)


def deployment_fixture(names, doc):
    def fixture(request):
        yield from deployed(request.param if len(names) > 1 else names[0], request)

    fixture.__doc__ = doc
    return pytest.fixture(params=names if len(names) > 1 else None)(fixture)


site = deployment_fixture(DEPLOYMENTS[:1], "A deployment on SQLite.")
each_storage = deployment_fixture(DEPLOYMENTS[:3], "Each storage in turn, as the broker.")
beside = deployment_fixture(DEPLOYMENTS[3:], "Each stock broker in turn.")
rabbit = deployment_fixture(DEPLOYMENTS[4:], "RabbitMQ as the broker, with SQLite as the storage.")
own_pool = deployment_fixture(WITH_OWN_POOL, "celery_jobs:Pool on each storage in turn.")
both_pools = deployment_fixture(["sqlite", "sqlite/jobs"], "Prefork and celery_jobs:Pool in turn.")
on_a_server = deployment_fixture(DEPLOYMENTS[1:] + WITH_OWN_POOL[1:], "Each but SQLite.")
anywhere = deployment_fixture(DEPLOYMENTS + WITH_OWN_POOL, "Each deployment and process pool.")


@pytest.fixture(params=["processes", "threads", "solo"])
def pool(request):
    """Each kind of pool in turn. None stands for the deployment's own pool of processes."""
    return None if request.param == "processes" else request.param
