"""What SQLite's files show, and to whom."""

import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from celery_jobs import dispatch, dispatch_many
from celery_jobs.storage import open_storage
from celery_jobs.testing.helpers import ids, job
from tests.support.shop import Act, Once


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def modes(folder):
    """Of a new or existing database's files, while a worker watches it."""
    storage = open_storage(f"sqlite:///{folder}/jobs.db")
    storage.push([job("one")])
    with closing(storage), closing(storage.watch()):
        found = {path: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}
        assert storage.warnings() == []
    assert len(found) == 6
    return {mode & ~0o110 for mode in found.values()}


@pytest.mark.parametrize(("mask", "mode"), [(0, 0o660), (0o022, 0o640), (0o077, 0o600)])
def test_others_have_no_access_whatever_the_umask(tmp_path, umask, mask, mode):
    umask(mask)
    assert modes(tmp_path) == {mode}


@pytest.mark.parametrize(("folder", "mode"), [(0o2770, 0o660), (0o775, 0o660), (0o1777, 0o640)])
def test_a_folder_that_a_group_shares_gives_it_the_files(tmp_path, umask, folder, mode):
    tmp_path.chmod(folder)
    assert modes(tmp_path) == {mode}


def test_an_existing_file_is_closed_to_others(tmp_path, umask):
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as earlier:
        earlier.executescript("PRAGMA journal_mode = WAL; CREATE TABLE mine (x)")
        (tmp_path / "jobs.db-wake").mkdir()
        assert modes(tmp_path) == {0o640}


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_two_users_share_the_files_through_the_folders_group(tmp_path, umask):
    os.chown(tmp_path, 0, 5000)
    tmp_path.chmod(0o770)
    program = """
import os, sys
from celery_jobs.storage.sqlite import SQLiteStorage
from celery_jobs.testing.helpers import job
user = int(sys.argv[1])
os.chroot("."), os.setgroups([5000]), os.setgid(user), os.setuid(user)
storage = SQLiteStorage("/jobs.db")
watcher = storage.watch()
storage.push([job(str(user), str(user))])
print(flush=True), sys.stdin.read(), print(*sorted(watcher.drain()))
"""
    users = []
    for user in ("5001", "5002"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        users.append(subprocess.Popen([sys.executable, "-c", program, user], cwd=tmp_path, **pipes))
        users[-1].stdout.readline()
    assert [user.communicate()[0].split() for user in users] == [["5001", "5002"], ["5002"]]


def test_nothing_of_a_completed_job_stays_once_a_worker_is_idle(both_pools):
    site = both_pools.configure(jobs_key=None, task_ignore_result=True)
    site.worker().ready()
    dispatch_many(Act.s(str(n), data="hunter2" * 10 ** (n % 5)) for n in range(50))
    site.until(lambda: len(site.lines("end")) == 50)
    site.until(lambda: b"hunter2" not in site.stored_bytes(), 8)
    assert site.jobs.pending_count() == 0


def test_nothing_stays_after_process_or_a_deletion(site):
    site.configure(jobs_key=None, task_ignore_result=True)
    dispatch(Act.s("job", data="hunter2" * 10_000))
    dispatch(Once.s("job", "raise", data="swordfish" * 10_000))
    site.jobs.process()
    assert (b"hunter2" in site.stored_bytes(), b"swordfish" in site.stored_bytes()) == (False, True)
    site.jobs.storage.flush()
    assert b"swordfish" not in site.stored_bytes()


def test_pages_that_were_freed_without_overwriting_are_cleaned(site):
    storage = site.jobs.storage
    storage.push([job("kept"), job("gone", message=b"hunter2" * 1_000_000)])
    with closing(sqlite3.connect(site.folder / "jobs.db")) as earlier:
        earlier.executescript(
            "PRAGMA secure_delete = FAST; DELETE FROM celery_jobs WHERE id = 'gone'"
        )
    site.until(lambda: storage.erase_deleted() or b"hunter2" not in site.stored_bytes())
    assert ids(storage.pending()) == ["kept"]
