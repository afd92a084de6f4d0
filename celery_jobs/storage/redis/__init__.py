"""Jobs in Redis or Valkey."""

from collections.abc import Mapping
from typing import Any

from celery_jobs.storage.redis.server import Server
from celery_jobs.storage.redis.storage import RedisStorage

__all__ = ["RedisStorage", "from_url"]


def from_url(url: str, timeout: float, options: Mapping[str, Any]) -> RedisStorage:
    return RedisStorage(Server(url, timeout, options))
