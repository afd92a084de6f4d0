"""Migrating SQLite and PostgreSQL, beside processes that know only schema 1."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_jobs.errors import ConfigurationError, Contention
from celery_jobs.storage import Outcome
from celery_jobs.storage.postgres import schema as postgres_schema
from celery_jobs.storage.sql import storage as sql_storage
from celery_jobs.testing.helpers import claim, ids, job, stored
from tests.support.migrations import finish_migration


def in_batch(id):
    return json.dumps({"unique": ["batch"], "batch": [f"batch:{id}"]})


def batches(database):
    return dict(database.run(f"SELECT id, batch FROM {database.jobs}"))


def test_racing_processes_migrate_once_and_lose_nothing(database, opened):
    database.make_version_1()
    for id, locks in {"a": in_batch('é"1'), "b": "", "c": '{"unique": ["batch"]}'}.items():
        database.push_as_version_1(id, locks)
    storages = [opened(database.url, 30) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(finish_migration, storages))
    assert batches(database) == {"a": 'é"1', "b": "", "c": ""}
    assert database.run(f"SELECT version, applied FROM {database.versions}") == [(1, 2)]
    assert ids(claim(storages[0])) == ["a", "b", "c"]


def test_a_sender_of_schema_1_gets_a_fresh_key_and_its_batch(database, opened):
    storage = opened(database.url)
    storage.push([job("new", scope="tenant", batch="7")])
    assert database.run(f"SELECT scope, batch, rank FROM {database.jobs}") == [("tenant", "7", 0)]
    [gone] = claim(storage)
    storage.finish([Outcome(gone.claim, "complete")])
    database.push_as_version_1("first")
    database.push_as_version_1("second", in_batch(8))
    assert gone.key < stored(storage, "first").key < stored(storage, "second").key
    assert batches(database) == {"first": "", "second": "8"}


def test_a_backfill_holds_up_no_dispatch_and_goes_on_where_it_stopped(
    database, opened, monkeypatch
):
    monkeypatch.setattr(sql_storage, "BACKFILL_ROWS", 2)
    database.make_version_1()
    for n in range(5):
        database.push_as_version_1(str(n), in_batch(n))
    first = opened(database.url)
    first.push([job("new")])
    first.check()
    first.maintain()
    assert {id for id, batch in batches(database).items() if batch} == {"3", "4"}
    finish_migration(opened(database.url))
    assert batches(database) == {"new": "", **{str(n): str(n) for n in range(5)}}


def test_a_later_schema_is_used_unless_it_says_that_this_release_is_too_old(database, opened):
    opened(database.url).check()
    database.run(f"UPDATE {database.versions} SET applied = 9, version = 2")
    assert opened(database.url).count() == 0
    database.run(f"UPDATE {database.versions} SET version = 3")
    with pytest.raises(ConfigurationError, match=r"schema version 3.*upgrade celery-jobs"):
        opened(database.url).check()


def test_a_migration_gives_way_to_an_open_transaction_and_resumes(pg, opened):
    pg.make_version_1()
    storage = opened(pg.url, 0.5)
    with pg.connect() as backup:
        backup.execute(f"SELECT 1 FROM {pg.jobs}")
        with pytest.raises(Contention, match="cannot be migrated"):
            storage.check()
        pg.push_as_version_1("meanwhile")
    assert ids(claim(storage)) == ["meanwhile"]


def test_a_claim_of_schema_1_that_waits_for_the_migration_succeeds(pg, opened, monkeypatch):
    pg.make_version_1()
    statement = f"SELECT key, id, message FROM {pg.schema}.turn(NULL, NULL, '{{q}}', 1, 60, TRUE, 0, 9, 't')"
    scripts = postgres_schema._scripts(pg.schema)
    scripts["version_2"] += "; SELECT pg_sleep(0.2)"
    monkeypatch.setattr(postgres_schema, "_scripts", lambda schema: scripts)
    is_migrated = threading.Event()

    def keep_claiming():
        with pg.connect(autocommit=True) as worker:
            while not is_migrated.is_set():
                worker.execute(statement, prepare=True)
                time.sleep(0.002)
            pg.push_as_version_1("a")
            return [id for _, id, _ in worker.execute(statement, prepare=True)]

    with ThreadPoolExecutor(1) as threads:
        claims = threads.submit(keep_claiming)
        try:
            opened(pg.url).check()
        finally:
            is_migrated.set()
        assert claims.result() == ["a"]


def test_a_role_that_cannot_migrate_is_told_the_fix_and_keeps_its_access(pg, opened):
    pg.make_version_1()
    role = pg.schema
    pg.run(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {pg.schema} TO {role}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {pg.schema} TO {role}"
    )
    storage = opened(pg.url.replace("jobs@", f"{role}@"))
    with pytest.raises(ConfigurationError, match="with the role that owns its tables"):
        storage.check()
    opened(pg.url).check()
    storage.push([job("a")])
    [record] = claim(storage, reap=True)
    assert storage.set_job_state(record.claim, "step", b"1")
    storage.finish([Outcome(record.claim, "complete")])
    assert storage.job_state(record.key) == {}
