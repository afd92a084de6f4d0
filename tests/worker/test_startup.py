"""What a worker, `status` and `doctor` say about the storage."""

import pytest

from tests.support import servers


@pytest.mark.parametrize(
    "setting", ["broker_url", pytest.param("jobs_database_url", marks=pytest.mark.slow)]
)
def test_a_relative_path_is_shown_in_full_and_draws_a_warning(site, setting):
    site.settings |= {"broker_url": "memory://", setting: "jobs+sqlite:///relative.db"}
    path, worker = str(site.folder / "relative.db"), site.worker(pool="solo").ready()
    banner, _, log = worker.logs().partition("The SQLite path is relative")
    assert (path in banner, f"use sqlite:///{path}" in log) == (True, True)
    if setting == "broker_url":
        assert f"Storage: {path}" in site.celery("jobs", "status")
        assert f"the file is {path}" in site.celery("jobs", "doctor")


@pytest.mark.parametrize("scheme", ["jobs+", pytest.param("", marks=pytest.mark.slow)])
def test_a_worker_warns_of_a_redis_without_persistence(site, start, scheme):
    server = start(servers.Redis, "--appendonly", "no")
    worker = site.configure(broker_url=scheme + server.url).worker(pool="solo").ready()
    assert worker.logs().count("set appendonly yes") == 1


@pytest.mark.slow
def test_the_warning_waits_for_a_storage_that_is_down(site, start):
    broker, server = start(servers.Redis), start(servers.Redis, "--appendonly", "no")
    server.stop()
    worker = site.configure(broker_url=broker.url, jobs_database_url=server.url).worker().ready()
    server.start()
    assert site.until(lambda: "set appendonly yes" in worker.logs())
