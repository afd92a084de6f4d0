"""JOBS_TEST_NO_WAKEUPS=1 runs these tests with every wake-up turned off."""

import os
from importlib import import_module

import pytest

from tests.support.site import Site

NO_WAKEUPS = "tests.support.no_wakeups"


@pytest.fixture(autouse=True)
def _no_wakeups(monkeypatch):
    if os.environ.get("JOBS_TEST_NO_WAKEUPS"):
        import_module(NO_WAKEUPS)
        usual = Site.environment

        def environment(self, **settings):
            return usual(self, **{"include": [*self.settings["include"], NO_WAKEUPS], **settings})

        monkeypatch.setattr(Site, "environment", environment)
