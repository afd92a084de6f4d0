"""Each Job, sync or async, has a sound connection, and the state that `task_prerun` gave it."""

import psycopg
import pytest

from tests.support.site import Site

PROJECT = "tests.integrations.django_project"
SETTINGS = """
import json, os
DATABASES = {"default": json.loads(os.environ["SHOP_SETTINGS"])["shop_database"]}
INSTALLED_APPS = ["django.contrib.contenttypes", "django_celery_results"]
SECRET_KEY = "x"
"""
NAMES = ("async_query", "query")


@pytest.fixture
def project(tmp_path, postgres_server_url, unique):
    parts = psycopg.conninfo.conninfo_to_dict(postgres_server_url)
    database = {name.upper(): value for name, value in parts.items()}
    database |= {"NAME": unique, "ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None}
    (tmp_path / "project_settings.py").write_text(SETTINGS)
    with psycopg.connect(postgres_server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {unique}")
        site = Site(
            tmp_path,
            {
                "broker_url": f"jobs+sqlite:///{tmp_path}/jobs.db",
                "shop_database": database,
                "jobs_key": None,
            },
        )
        site.settings["result_backend"] = "django-db"  # For the other processes only.
        environment = site.environment
        site.environment = lambda **own: (
            environment(**own) | {"DJANGO_SETTINGS_MODULE": "project_settings"}
        )
        site.cut_connections = lambda: server.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
            [unique],
        )
        assert site.spawn("-m", PROJECT, "migrate").popen.wait(60) == 0, site.logs()
        yield site
        site.close()
        server.execute(f"DROP DATABASE {unique} WITH (FORCE)")


def send(site, count):
    return [site.app.send_task(name, [name]) for name in NAMES for _ in range(count)]


def seen(site):
    return [(line["is_own"], line["rows"], line["zone"]) for line in site.lines("end")]


@pytest.mark.parametrize(
    "how",
    [
        "default",
        *(
            pytest.param(one, marks=pytest.mark.slow)
            for one in ("prefork", "threads", "process", "runner")
        ),
    ],
)
def test_cut_connections_fail_no_later_job(project, how):
    if how in ("process", "runner"):
        project.spawn("-m", PROJECT, how)
    else:
        project.worker(app=f"{PROJECT}:app", pool=how, concurrency=1)
    for _ in range(3):
        project.gone(*send(project, 4))  # A failed attempt would be retried only after 30 s.
        project.cut_connections()
    assert seen(project) == [(True, 0, "Asia/Tokyo")] * 24


@pytest.mark.slow
def test_jobs_see_the_rows_of_a_tests_transaction(project):
    send(project, 1)
    assert project.spawn("-m", PROJECT, "test").popen.wait(60) == 0, project.logs()
    assert seen(project) == [(True, 1, "Asia/Tokyo")] * 2


@pytest.mark.slow
def test_a_timeout_cancels_an_async_jobs_query(project):
    result = project.app.send_task("slow_query")
    project.worker(app=f"{PROJECT}:app", pool="default", concurrency=1)
    assert [error.type for error in project.failure(result).errors] == ["SoftTimeLimitExceeded"] * 2
