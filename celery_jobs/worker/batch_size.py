"""Sizes a claim by how quickly the last one's jobs went."""

import time

#: A claim is sized to take this long, which bounds the wait of an urgent job, a pause or a cancel.
CLAIM_SECONDS = 0.025
MAX_CLAIM = 500


class BatchSize:
    def __init__(self) -> None:
        #: How many jobs the next claim should take.
        self.size = 1
        self._jobs, self._since = 0, time.monotonic()

    def restart(self, jobs: int) -> None:
        """A claim has been made. `jobs` counts all that have been dealt with so far."""
        self._jobs, self._since = jobs, time.monotonic()

    def measure(self, jobs: int) -> None:
        if jobs > self._jobs:
            fits = CLAIM_SECONDS * (jobs - self._jobs) / max(time.monotonic() - self._since, 1e-9)
            # Growing by steps keeps one quick job from pulling in a crowd of slow ones.
            self.size = int(max(1, min(fits, self.size * 4, MAX_CLAIM)))
            self.restart(jobs)
