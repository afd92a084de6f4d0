"""Sizes a claim by how quickly the jobs of the last one went."""

import time

#: A claim is sized to take this long, which bounds the wait of an urgent job, a pause or a cancel.
CLAIM_SECONDS = 0.025
MAX_CLAIM = 500


class BatchSize:
    def __init__(self, finished: int = 0) -> None:
        """`finished` is a count of the consumer's jobs that only ever grows."""
        self._size = 1
        self.restart(finished)

    def restart(self, finished: int) -> None:
        """Measure from now on."""
        self._finished, self._since = finished, time.monotonic()

    def next(self, finished: int) -> int:
        """How many jobs the next claim should take."""
        if finished > self._finished:
            seconds = max(time.monotonic() - self._since, 1e-9)
            fits = CLAIM_SECONDS * (finished - self._finished) / seconds
            # Growing by steps keeps one quick job from pulling in a crowd of slow ones.
            self._size = int(max(1, min(fits, self._size * 4, MAX_CLAIM)))
            self.restart(finished)
        return self._size
