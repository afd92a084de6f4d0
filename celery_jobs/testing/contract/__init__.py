"""The tests that a storage must pass. Subclass a suite, and give it a `storage` fixture."""

import pytest

from celery_jobs.storage import FullStorage, Storage
from celery_jobs.testing.contract.core import CoreContract
from celery_jobs.testing.contract.counters import CounterContract
from celery_jobs.testing.contract.history import HistoryContract
from celery_jobs.testing.contract.listings import ListingContract
from celery_jobs.testing.contract.maintenance import MaintenanceContract
from celery_jobs.testing.contract.outcomes import OutcomeContract
from celery_jobs.testing.contract.transactions import TransactionContract

__all__ = ["CoreContract", "FullContract", "StorageContract"]


class FullContract(
    ListingContract,
    OutcomeContract,
    TransactionContract,
    CounterContract,
    MaintenanceContract,
    HistoryContract,
):
    """What a `FullStorage` must do besides `CoreContract`."""


class StorageContract(CoreContract, FullContract):
    """Both suites. The full one is skipped for a storage that has only the core interface."""

    @pytest.fixture(autouse=True)
    def _skip_what_the_storage_lacks(
        self, request: pytest.FixtureRequest, storage: Storage
    ) -> None:
        if hasattr(FullContract, request.function.__name__) and not isinstance(
            storage, FullStorage
        ):
            pytest.skip(f"{type(storage).__name__} has only the core interface")
