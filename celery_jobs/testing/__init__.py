"""A pytest plug-in with the `job_queue` fixture, and the contract suites for storages."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.contract")

from celery_jobs.testing.contract import CoreContract, FullContract, StorageContract  # noqa: E402
from celery_jobs.testing.fixture import QueueUnderTest, job_queue, jobs_app  # noqa: E402

__all__ = [
    "CoreContract",
    "FullContract",
    "QueueUnderTest",
    "StorageContract",
    "job_queue",
    "jobs_app",
]
