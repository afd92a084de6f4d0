"""How much of a Redis's `maxmemory` results may take. lua/results.lua applies these limits."""

from typing import NamedTuple

from celery_jobs.storage.paging import STEP_ROWS

#: What Redis spends on a result besides its value, and on the marker of a dropped one.
OVERHEAD_BYTES = 300
MAX_HEADROOM_BYTES = 16 * 1024 * 1024


class Memory(NamedTuple):
    #: 0 for no limit.
    limit: int
    #: Whether Redis makes room by itself, and so is always close to its limit.
    evicts: bool

    def result_limits(self) -> dict[str, float]:
        headroom = min(self.limit * 0.1, MAX_HEADROOM_BYTES)
        return {
            # While Redis holds more than `crowded`, the oldest results beyond `share` go.
            "crowded": self.limit * 0.75,
            "share": self.limit * 0.25,
            # Above `ceiling`, only a `small` result is stored: it takes less than its job frees.
            "ceiling": self.limit * 1.01 if self.evicts else self.limit - headroom,
            "small": 1024,
            "markers": max(1, self.limit * 0.1 // OVERHEAD_BYTES),
            "marker_bytes": 32,
            "overhead": OVERHEAD_BYTES,
            "steps": STEP_ROWS,
        }
