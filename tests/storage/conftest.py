"""Direct access to a SQL storage's tables, as an administrator or an earlier release has it."""

import json
import sqlite3
from contextlib import closing

import psycopg
import pytest

from celery_jobs.storage import open_storage
from celery_jobs.storage.sql import queries


class SQLite:
    jobs, versions = "celery_jobs", "celery_jobs_schema"

    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"

    def run(self, sql, *values):
        with closing(sqlite3.connect(self.path, isolation_level=None, timeout=30)) as connection:
            return connection.execute(sql, values).fetchall()

    def make_version_1(self):
        with closing(sqlite3.connect(self.path)) as connection:
            script = queries.load("celery_jobs.storage.sqlite", "schema.sql")["version_1"]
            connection.executescript(f"PRAGMA journal_mode = WAL; {script}")

    def push_as_version_1(self, id, locks=""):
        self.run(
            "INSERT INTO celery_jobs (id, name, queue, priority, message, state, attempts, errors, "
            "prunable, error, ties, created_at, available_at) "
            "VALUES (?, 'task', 'q', 0, x'00', 'ready', 0, '', 0, '', ?, 1, 1)",
            id,
            locks,
        )


class Postgres:
    def __init__(self, url):
        self.url = url
        self.address, _, self.schema = url.partition("?schema=")
        self.jobs, self.versions = f"{self.schema}.jobs", f"{self.schema}.schema_version"

    def connect(self, **options):
        return psycopg.connect(self.address, **options)

    def run(self, sql, *values):
        with self.connect() as connection:
            cursor = connection.execute(sql, values or None)
            return cursor.fetchall() if cursor.description else []

    def make_version_1(self):
        scripts = queries.load("celery_jobs.storage.postgres", "version_1.sql", schema=self.schema)
        self.run(f"CREATE SCHEMA {self.schema}; {scripts['version_1']}")

    def push_as_version_1(self, id, locks=""):
        rows = json.dumps([[id, "task", "q", 0, "ready", 0, 0, "", False, "", None, locks, 1, 1]])
        self.run(f"SELECT {self.schema}.push(%s, %s, 'q')", rows, b"\0")


@pytest.fixture
def sqlite(tmp_path):
    return SQLite(tmp_path / "jobs.db")


@pytest.fixture
def pg(postgres_url):
    return Postgres(postgres_url)


@pytest.fixture(params=["sqlite", "pg"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def opened():
    """Opens storages, and closes them after the test."""
    storages = []

    def open_one(url, timeout=5):
        storages.append(storage := open_storage(url, timeout))
        return storage

    yield open_one
    for storage in storages:
        storage.close()
