"""A SQLite file or a PostgreSQL schema that is deleted, replaced or restored while in use."""

import os
import select
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from celery_jobs.errors import QueueUnavailable
from celery_jobs.testing.helpers import claim, ids, job, notifications

PUSH = """
import os, sys
from celery_jobs.storage import NewJob, open_storage
storage = open_storage(sys.argv[1])
storage.push([NewJob("from another process", "task", "q", 0, b"")])
storage.publish("topic", b"new")
os._exit(0)  # This leaves the job in the log.
"""


def in_use(storage):
    """Leave jobs and messages in it, and return a cursor that is past them."""
    storage.push([job(f"old {n}") for n in range(50)])
    for _ in range(3):
        storage.publish("topic", b"old")
    cursor, _ = storage.read_published("topic", None)
    return cursor


def replace(sqlite, how, backup):
    if how == "moved over":
        os.replace(backup, sqlite.path)
    elif how == "deleted":
        sqlite.path.unlink()
    else:
        shutil.rmtree(f"{sqlite.path}-wake", ignore_errors=True)
        for path in sqlite.path.parent.glob("jobs.db*"):
            path.unlink()


@pytest.mark.parametrize("how", ["deleted", "deleted with its log", "moved over"])
@pytest.mark.parametrize("first", ["this process", "a new process"])
def test_a_process_goes_on_with_the_new_file(sqlite, opened, caplog, how, first):
    backup = opened(f"sqlite:///{sqlite.path.parent}/backup.db")
    backup.push([job("restored")])
    backup.close()
    storage, second = opened(sqlite.url), opened(sqlite.url)
    cursor, _ = in_use(storage), second.count()
    replace(sqlite, how, backup.path)
    expected = ["restored"] * (how == "moved over")
    if first == "a new process":
        subprocess.run([sys.executable, "-c", PUSH, sqlite.url], check=True)
        expected.append("from another process")
    else:
        storage.publish("topic", b"new")
    storage.push([job("new")])
    assert ids(claim(second)) == [*expected, "new"]
    cursor, messages = storage.read_published("topic", cursor)
    assert (messages, storage.read_published("topic", cursor)) == ([b"new"], (cursor, []))
    assert caplog.text.count("was deleted, replaced or restored") == 2
    storage.close(), second.close()
    assert sqlite.run("PRAGMA integrity_check") == [("ok",)]


def test_closing_the_old_file_takes_its_log_away(sqlite, opened):
    backup, storage = opened(f"sqlite:///{sqlite.path.parent}/backup.db"), opened(sqlite.url)
    backup.push([job("restored")]), backup.close(), in_use(storage)
    replace(sqlite, "moved over", backup.path)
    storage.close()
    assert ids(claim(opened(sqlite.url))) == ["restored"]


def test_a_backup_keeps_the_log_that_was_copied_with_it(sqlite, opened, tmp_path):
    storage = opened(sqlite.url)
    in_use(storage)
    copies = {path: path.read_bytes() for path in tmp_path.glob("jobs.db*")}
    storage.push([job("after the backup")])
    for path, content in copies.items():
        path.unlink()
        path.write_bytes(content)
    assert storage.count() == 50


def test_a_backup_of_schema_1_is_restored_into_the_open_file(sqlite, opened, tmp_path):
    backup = type(sqlite)(tmp_path / "backup.db")
    backup.make_version_1(), backup.push_as_version_1("restored")
    in_use(storage := opened(sqlite.url))
    with (
        closing(sqlite3.connect(backup.path)) as old,
        closing(sqlite3.connect(sqlite.path)) as live,
    ):
        old.backup(live)
    storage.push([job("new")])
    assert ids(claim(storage)) == ["restored", "new"]


def test_a_watcher_whose_pipe_was_deleted_asks_to_be_opened_again(sqlite, opened):
    storage = opened(sqlite.url)
    with closing(storage.watch()) as watcher:
        replace(sqlite, "deleted with its log", None)
        claim(storage)
        assert select.select([watcher], [], [], 0) == ([watcher], [], [])
        with pytest.raises(QueueUnavailable):
            watcher.drain()
    with closing(storage.watch()) as watcher:
        opened(sqlite.url).push([job("a")])
        notifications(watcher, "q")


@pytest.mark.parametrize("how", ["dropped", "made again", "restored as schema 1"])
def test_a_process_goes_on_with_the_new_schema(pg, opened, caplog, how):
    storage = opened(pg.url)
    cursor, _ = in_use(storage), claim(storage)
    with closing(storage.watch()) as watcher, pg.connect() as application:
        storage.within(application), application.commit()
        pg.run(f"DROP SCHEMA {pg.schema} CASCADE")
        if how == "made again":
            opened(pg.url).check()
        elif how == "restored as schema 1":
            pg.make_version_1()
        storage.push([job("new")])
        storage.maintain()
        storage.within(application).push([job("in a transaction")])
        application.commit()
        storage.publish("topic", b"new")
        notifications(watcher, "topic")
    assert ids(claim(storage)) == ["new", "in a transaction"]
    assert storage.read_published("topic", cursor)[1] == [b"new"]
    assert caplog.text.count("was dropped, replaced or restored") == 1
