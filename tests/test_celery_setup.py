"""Guarantees through pytest-celery's `celery_setup`, with local processes as its nodes."""

import pytest
from pytest_celery import CeleryTestWorker

from celery_jobs import dispatch
from tests.support.shop import Act


class LocalContainer:
    """What a pytest-celery node asks of its Docker container, from a process of this machine."""

    def __init__(self, process):
        self.process, self.name = process, f"pid {process.pid}"
        self.logs, self.teardown = process.logs, process.kill

    @property
    def status(self):
        return "running" if self.process.alive else "exited"

    def ready(self):
        return self.process.ready().alive

    def kill(self, signal):
        assert signal == "SIGKILL"
        self.process.kill()

    def restart(self, timeout):
        self.process.kill()
        self.process.start()

    def reload(self):
        self.process.popen.poll()


@pytest.fixture
def celery_setup_app(anywhere):
    return anywhere.app


@pytest.fixture
def celery_worker(anywhere):
    worker = CeleryTestWorker(LocalContainer(anywhere.worker("-l", "INFO")), anywhere.app)
    assert worker.ready()
    return worker


@pytest.fixture
def celery_broker_cluster():
    """The deployment has started its own."""


@pytest.fixture
def celery_backend_cluster():
    """Results are in the job storage."""


def test_a_job_outlives_its_worker(anywhere, celery_setup):
    result = dispatch(Act.s("a", "wait:never", "ok", data=7))
    anywhere.started("a")
    celery_setup.worker.kill()
    celery_setup.worker.restart()
    assert result.get(timeout=60) == 7
    assert len(anywhere.starts("a")) == 2


def test_the_log_shows_no_argument_or_result(anywhere, celery_setup):
    assert dispatch(Act.s("a", data="s3cret")).get(timeout=30) == "s3cret"
    celery_setup.worker.assert_log_exists("succeeded in")
    assert "s3cret" not in celery_setup.worker.logs()
    assert b"s3cret" not in anywhere.stored_bytes()
