"""What all parts of the Redis storage share: running scripts, and checking the server."""

import logging
import re
import time
from collections.abc import Sequence
from typing import Any

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.storage.full import FullStorage
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.storage.redis.connection import SchemaChanged
from celery_jobs.storage.redis.encoding import (
    Payload,
)
from celery_jobs.storage.redis.memory import Memory
from celery_jobs.storage.redis.schema import backfill, migrate
from celery_jobs.storage.redis.scripts import run_script
from celery_jobs.storage.redis.server import Server

logger = logging.getLogger(__name__)

MIN_SERVER_VERSION = (6, 2)
#: How long a reading of `maxmemory` is trusted.
MEMORY_SECONDS = 1.0
#: Above so many queue names, the empty queues are forgotten, at this interval.
KEPT_QUEUES, FORGET_SECONDS = 100, 60.0
_NO_INFO = re.compile(r"(unknown command|no permissions to run the) .info\b", re.IGNORECASE)


class RedisBase(FullStorage):
    def __init__(self, server: Server) -> None:
        self._server, self._prefix = server, server.prefix
        self._checked, self._has_info = False, True
        self._next_forgetting = 0.0
        self._memory, self._memory_until = Memory(0, False), 0.0
        #: A high key that this process has seen. New keys stay above it if Redis loses its counter.
        self._seen_key = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._server,)

    def _send(
        self, script: str, request: Any, payload: Payload | None = None, *, replicated: bool = False
    ) -> Any:
        blobs = payload.blobs if payload else ()
        self.check()
        try:
            return run_script(self._server, script, request, blobs, replicated)
        except SchemaChanged:
            self._checked = False
        self.check()
        return run_script(self._server, script, request, blobs, replicated)

    def _run(self, script: str, **request: Any) -> Any:
        return self._send(script, {k: v for k, v in request.items() if v is not None})

    def _set(self, name: str) -> set[str]:
        return {member.decode() for member in self._server.run("SMEMBERS", self._prefix + name)}

    def _info(self, *section: str) -> dict[str, str]:
        """Empty on a managed Redis that has taken the command away."""
        if not self._has_info:
            return {}
        try:
            text = self._server.run("INFO", *section).decode(errors="replace")
        except (ConfigurationError, QueueUnavailable) as error:
            if not _NO_INFO.search(str(error)):
                raise
            self._has_info, text = False, ""
        return dict(re.findall(r"(\w+):(\S*)", text))

    def check(self) -> None:
        if self._checked:
            return
        info = self._info()
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise ConfigurationError(
                f"This Redis has maxmemory-policy {policy}, and would drop jobs when it fills up; "
                "set maxmemory-policy to noeviction, or point jobs_database_url at another server"
            )
        version = tuple(map(int, re.findall(r"\d+", info.get("redis_version", ""))))
        if version and version < MIN_SERVER_VERSION:
            raise ConfigurationError(f"This Redis is {info['redis_version']}; use 6.2 or later")
        migrate(self._server)
        self._checked, self.is_backfilled = True, False

    def maintain(self) -> None:
        self.check()
        if not self.is_backfilled:
            self.is_backfilled = backfill(self._server)
        if time.monotonic() >= self._next_forgetting:
            forgotten = self._run("forget_queues", keep=KEPT_QUEUES, limit=STEP_ROWS)
            self._next_forgetting = time.monotonic() + FORGET_SECONDS * (forgotten < STEP_ROWS / 2)

    def warnings(self) -> list[str]:
        info, found = self._info(), []
        if not info:
            found += [
                "This Redis does not allow INFO, so nobody has checked that it keeps jobs when it "
                "fills up or restarts; allow INFO, or see to noeviction and appendonly yourself"
            ]
        if info.get("aof_enabled") == "0":
            found += [
                "A restart of Redis loses the jobs since its last snapshot; set appendonly yes"
            ]
        if info.get("maxmemory_policy", "").startswith("volatile") and info["maxmemory"] != "0":
            found += [
                "When this Redis fills up, it keeps jobs but drops results and the state of "
                "throttles; set maxmemory-policy to noeviction"
            ]
        return found

    def close(self) -> None:
        self._server.close()

    def capacity(self) -> int:
        if time.monotonic() >= self._memory_until:
            info = self._info("memory")
            evicts = info.get("maxmemory_policy", "").startswith("volatile")
            self._memory = Memory(int(info.get("maxmemory", 0)), evicts)
            self._memory_until = time.monotonic() + MEMORY_SECONDS
        return self._memory.limit

    def evicts(self) -> bool:
        return bool(self.capacity()) and self._memory.evicts

    def check_room(self) -> None:
        self._server.run("SETRANGE", f"{self._prefix}nothing", 0, "")  # This makes no key.

    def _result_limits(self) -> dict[str, float] | None:
        return self._memory.result_limits() if self.capacity() else None


def warn_of_dropped(results: Sequence[bytes]) -> None:
    for name in results:
        logger.warning("Redis has no room for the result %s; raise maxmemory", name.decode())
