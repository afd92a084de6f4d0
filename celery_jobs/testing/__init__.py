"""A pytest plug-in with the `job_queue` fixture, and the contract suite for storages."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{part}" for part in ("core", "optional", "coordination"))
)

from celery_jobs.testing.coordination import CoordinationContract  # noqa: E402
from celery_jobs.testing.core import CoreContract  # noqa: E402
from celery_jobs.testing.fixture import QueueUnderTest, job_queue, jobs_app  # noqa: E402
from celery_jobs.testing.optional import OptionalContracts  # noqa: E402

__all__ = ["QueueUnderTest", "StorageContract", "job_queue", "jobs_app"]


class StorageContract(CoreContract, OptionalContracts, CoordinationContract):
    """Subclass it and give it a `storage` fixture. Parts that the storage lacks are skipped."""
