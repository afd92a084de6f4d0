import os

import pytest
from hypothesis import settings

from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("CELERY_") or name == "QUEUE_KEY"]:
    del os.environ[name]


@pytest.fixture
def site(tmp_path):
    """A deployment on SQLite."""
    site = Site(tmp_path, {"broker_url": f"jobs+sqlite:///{tmp_path}/jobs.db"})
    yield site
    site.close()


@pytest.fixture
def anywhere(site):
    """Each deployment in turn."""
    return site
