"""Installs the library on the apps of Celery's own integration tests."""

import pytest

import celery_jobs


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    value = yield
    if fixturedef.argname in ("celery_app", "celery_session_app"):
        celery_jobs.install(value)
    return value
