"""The contract suite for storages. It needs pytest.

class TestMyStorage(StorageContract):
    @pytest.fixture
    def storage(self, tmp_path):
        return MyStorage(tmp_path)
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{part}" for part in ("core", "optional", "coordination"))
)

from celery_jobs.testing.coordination import CoordinationContract  # noqa: E402
from celery_jobs.testing.core import CoreContract  # noqa: E402
from celery_jobs.testing.optional import OptionalContracts  # noqa: E402

__all__ = ["StorageContract"]


class StorageContract(CoreContract, OptionalContracts, CoordinationContract):
    """Subclass it and give it a `storage` fixture. Parts that the storage lacks are skipped."""
