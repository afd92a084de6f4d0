"""Each worker describes itself in the storage, so that `status` need not wait for a broadcast."""

import json
import time
from collections.abc import Callable
from typing import Any

from celery_jobs.storage import FullStorage

BEAT_SECONDS = 5
SILENCE_SECONDS = 60
#: The workers' names are kept in a new set for each such period, so that dead ones fall away.
PERIOD_SECONDS = 600


def _names_at(instant: float) -> str:
    return f"workers:{int(instant // PERIOD_SECONDS)}"


class Heartbeat:
    def __init__(
        self, storage: FullStorage, name: str, describe: Callable[[], dict[str, Any]]
    ) -> None:
        self._storage, self._name, self._describe = storage, name, describe
        self._started_at, self._next_beat = time.time(), 0.0

    def beat_if_due(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat, now = time.monotonic() + BEAT_SECONDS, time.time()
            fields = {"name": self._name, "started_at": self._started_at, "seen_at": now}
            value = json.dumps(fields | self._describe()).encode()
            self._storage.set_value(f"worker:{self._name}", value, SILENCE_SECONDS)
            self._storage.add_member(_names_at(now), self._name, 3 * PERIOD_SECONDS)

    def leave(self) -> None:
        self._next_beat = float("inf")
        self._storage.delete_value(f"worker:{self._name}")


def workers(storage: FullStorage) -> list[dict[str, Any]]:
    now = time.time()
    names = storage.members(_names_at(now)) | storage.members(_names_at(now - PERIOD_SECONDS))
    values = storage.get_values([f"worker:{name}" for name in sorted(names)])
    return [json.loads(value) for value in values if value]
