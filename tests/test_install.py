"""`install`, and the settings that it reads later."""

import subprocess
import sys

import pytest
from celery import Celery

import celery_jobs
from celery_jobs import ConfigurationError, dispatch
from tests.support.shop import Act, echo
from tests.support.site import KEY_A, KEY_B


def test_install_is_idempotent_and_reads_no_setting(tmp_path):
    app = Celery("late")
    jobs = celery_jobs.install(app)
    assert (celery_jobs.install(app) is jobs, app.configured, app.finalized) == (True, False, False)

    class DjangoSettings:
        CELERY_BROKER_URL = f"jobs+sqlite:///{tmp_path}/jobs.db"
        CELERY_JOBS_KEY = KEY_A
        JOBS_LEASES = "another library's setting"

    app.config_from_object(DjangoSettings, namespace="CELERY")
    dispatch(Act.s("hush"))
    assert b"hush" not in next(jobs.storage.pending()).message


@pytest.mark.parametrize("part", ["amqp", "backend", "control"])
def test_install_raises_when_it_comes_too_late(part):
    app = Celery("used", broker="memory://")
    getattr(app, part)
    with pytest.raises(ConfigurationError, match=rf"too late: app\.{part}"):
        celery_jobs.install(app)


def test_an_old_style_key_setting_is_not_ignored(site):
    site.configure(jobs_key=None).app.conf["CELERY_JOBS_KEY"] = KEY_A
    dispatch(Act.s("hush"))
    assert b"hush" not in site.stored_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"jobs_lease": "soon"}, "jobs_lease is 'soon'"),
        ({"jobs_lease": 0}, "from 1 seconds"),
        ({"jobs_max_payload": "16MB"}, "jobs_max_payload"),
        ({"jobs_task_failures": -1}, "from 0 to"),
        ({"jobs_encryption": "on"}, "use 'read', 'write' or 'require'"),
        ({"jobs_encrypt_tasks": ["a.*"]}, "map task names"),
        ({"jobs_key": {"a": KEY_A}}, "jobs_key is a dict"),
        ({"jobs_keys": KEY_B}, "did you mean jobs_key"),
        ({"jobs_database_url": "sqlite:///other.db"}, "remove one"),
        ({"broker_url": "jobs+sqlite://jobs.db"}, "three slashes"),
        ({"broker_url": "jobs+sqlite:///:memory:"}, "names a file"),
        ({"broker_url": "jobs+sqlite:///no/such/folder/jobs.db"}, "does not exist"),
        ({"broker_url": "jobs+sqlite:///."}, "is a folder"),
        ({"broker_url": "jobs+mysql://me:hunter2@db/jobs"}, "starts with mysql://; use one of"),
        ({"broker_url": "jobs://"}, "set jobs_database_url"),
        ({"result_backend": "rpc://"}, 'set result_backend = "jobs"'),
    ],
)
def test_a_bad_setting_names_its_cause(site, settings, message):
    site.configure(**settings)
    with pytest.raises(ConfigurationError, match=message) as caught:
        dispatch(echo.s())
    assert "hunter2" not in str(caught.value)


def test_settings_as_people_write_them(site):
    path = site.folder / "my jobs;1.db"
    site.configure(broker_url=f" Jobs+SQLite:///{path}\n", jobs_lease="45", result_backend="Jobs ")
    site.worker(pool="solo")
    assert dispatch(echo.s(1)).get(timeout=30) == 1
    assert path.exists()


@pytest.mark.parametrize(
    "imports",
    ["kombu.serialization", "celery.app.task", "celery_jobs.job", "celery_jobs.storage", "kombu"],
)
def test_the_transport_is_known_under_any_import_order(imports, tmp_path):
    url = f"jobs+sqlite:///{tmp_path}/jobs.db"
    code = f"import {imports}, celery; print(celery.Celery(broker={url!r}).connection().as_uri())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == url


def test_storage_imports_nothing_of_celery():
    code = "import sys, celery_jobs.storage.sqlite; print('celery' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_public_name_resolves():
    assert all(getattr(celery_jobs, name).__name__.endswith(name) for name in celery_jobs.__all__)
