import pytest

from celery_jobs.storage import open_storage
from celery_jobs.storage.sqlite import SQLiteStorage
from celery_jobs.testing import StorageContract
from examples.folder_storage import FolderStorage


class TestSQLite(StorageContract):
    @pytest.fixture
    def storage(self, tmp_path):
        return open_storage(f"sqlite:///{tmp_path}/jobs.db")


class TestInMemory(StorageContract):
    @pytest.fixture
    def storage(self):
        return SQLiteStorage(None)


class TestFolderExample(StorageContract):
    @pytest.fixture
    def storage(self, tmp_path):
        return FolderStorage(tmp_path)


class TestRedis(StorageContract):
    @pytest.fixture
    def storage(self, redis_url):
        storage = open_storage(redis_url)
        yield storage
        storage.close()


class TestPostgres(StorageContract):
    @pytest.fixture
    def storage(self, postgres_url):
        storage = open_storage(postgres_url)
        yield storage
        storage.close()
