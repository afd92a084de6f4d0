"""Jobs in a SQLite file."""

from pathlib import Path
from urllib.parse import unquote

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.sqlite.storage import SQLiteStorage

__all__ = ["SQLiteStorage", "from_url"]


def from_url(url: str, timeout: float, options: object) -> SQLiteStorage:
    path = url.removeprefix("sqlite:///")
    if path == url or path in ("", ":memory:") or "?" in path:
        raise ConfigurationError(
            "A SQLite URL names a file and takes no options; use three slashes and then an "
            "absolute path, as in sqlite:////srv/shop/jobs.db"
        )
    return SQLiteStorage(Path(unquote(path)).expanduser(), timeout)
