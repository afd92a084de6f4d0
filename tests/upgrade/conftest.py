import pytest

from tests.support.deployments import needed
from tests.upgrade import release as last_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder that holds the last release."""
    with needed():
        return last_release.install(tmp_path_factory.mktemp("release"))
