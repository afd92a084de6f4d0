"""Sizes a claim by how quickly the jobs of the last one went."""

import time

MAX_CLAIM = 500


class BatchSize:
    def __init__(self, finished: int = 0) -> None:
        """`finished` is a count of the consumer's jobs that only ever grows."""
        self._size = 1
        self.restart(finished)

    def restart(self, finished: int) -> None:
        """Measure from now on."""
        self._finished, self._since = finished, time.monotonic()

    def next(self, finished: int, seconds: float) -> int:
        """How many jobs the next claim should take, to last for these seconds."""
        if finished > self._finished:
            taken = max(time.monotonic() - self._since, 1e-9)
            fits = seconds * (finished - self._finished) / taken
            # Growing by steps keeps one quick job from pulling in a crowd of slow ones.
            self._size = int(max(1, min(fits, self._size * 4, MAX_CLAIM)))
            self.restart(finished)
        return self._size
