"""Ended jobs in Redis. lua/lib/history.lua describes how they are kept."""

import math
from collections.abc import Sequence
from typing import Any

from celery_jobs.storage.records import BLOCK_BYTES, HistoryEntry, StoredEntry
from celery_jobs.storage.redis.base import RedisBase
from celery_jobs.storage.redis.encoding import Payload


class RedisHistory(RedisBase):
    def add_history(self, entries: Sequence[HistoryEntry]) -> None:
        payload = Payload()
        self._send("add_history", self._history(payload, entries), payload)

    def _history(self, payload: Payload, entries: Sequence[HistoryEntry]) -> dict[str, Any]:
        return payload.history(entries, self._history_blocks(entries[-1].room))

    def history_page(self, id: str | None, before: float, limit: int) -> list[StoredEntry]:
        last = None if before == math.inf else str(before)
        if id is None:
            start = f"({last}" if last else "+inf"
            options = "WITHSCORES", "LIMIT", 0, limit
            reply = self._server.run(
                "ZREVRANGEBYSCORE", f"{self._prefix}history", start, "-inf", *options
            )
        else:
            reply = self._run("history_of_id", id=id, before=last, limit=limit)
        return list(map(_to_entry, reply[::2], reply[1::2], strict=True))

    def count_history(self) -> int:
        return int(self._server.run("ZCARD", f"{self._prefix}history"))

    def trim_history(self, room: int, seconds: float, limit: int) -> int:
        blocks = self._history_blocks(room)
        return int(self._run("trim_history", blocks=blocks, seconds=seconds, limit=limit))

    def _history_blocks(self, room: int) -> int:
        return self.within_capacity(room) // BLOCK_BYTES

    def rewrite_history(self, entries: Sequence[StoredEntry]) -> int:
        payload = Payload()
        request = [
            {"position": str(position), "stored_at": f"{at:.6f}", "data": payload.blob(data)}
            for position, at, data in entries
        ]
        return int(self._send("rewrite_history", request, payload))


def _to_entry(member: bytes, position: bytes) -> StoredEntry:
    head, _, data = member.partition(b"\n")
    return StoredEntry(int(position), float(head.partition(b" ")[0]), data)
