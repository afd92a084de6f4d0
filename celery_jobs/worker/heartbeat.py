"""Each worker keeps a note in the storage, so that `status` need not wait for a broadcast."""

import json
import time
from collections.abc import Callable
from typing import Any

from celery_jobs.storage import FullStorage, Storage

BEAT_SECONDS = 5
SILENCE_SECONDS = 60


def _roll(instant: float) -> str:
    """A new list for each stretch of time, so that the names of dead workers fall away."""
    return f"workers:{int(instant // 600)}"


class Heartbeat:
    def __init__(self, storage: Storage, name: str, describe: Callable[[], dict[str, Any]]) -> None:
        self._storage = storage if isinstance(storage, FullStorage) else None
        self._name, self._describe = name, describe
        self._started_at, self._next_beat, self._listed_in = time.time(), 0.0, ""

    def beat(self) -> None:
        if self._storage and time.monotonic() >= self._next_beat:
            self._next_beat, now = time.monotonic() + BEAT_SECONDS, time.time()
            note = {"name": self._name, "started_at": self._started_at, "seen_at": now}
            value = json.dumps(note | self._describe()).encode()
            self._storage.set_value(f"worker:{self._name}", value, SILENCE_SECONDS)
            if self._listed_in != _roll(now):
                self._storage.add_member(_roll(now), self._name, 1800)
                self._listed_in = _roll(now)

    def leave(self) -> None:
        if self._storage:
            self._storage.delete_value(f"worker:{self._name}")


def workers(storage: FullStorage) -> list[dict[str, Any]]:
    now = time.time()
    names = sorted(storage.members(_roll(now)) | storage.members(_roll(now - 600)))
    return [json.loads(note) for note in storage.get_values([f"worker:{n}" for n in names]) if note]
