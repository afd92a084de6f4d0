"""Which job an event loop is running, so that a crash or a blocked loop is put down to that job.

It is kept in shared memory, where the fast pool's main process can read it after a crash.
Jobs go by their key, and 0 stands for none.
"""

import mmap
import time

#: A callback that takes longer than this has blocked the loop.
BLOCKED_SECONDS = 0.01
#: How many of the latest blockages are kept, and how many calls on threads at once.
BLOCKAGES, THREAD_CALLS = 4096, 1024


def _shared(size: int) -> memoryview[float]:
    return memoryview(mmap.mmap(-1, size * 8)).cast("d")


class LoopActivity:
    def __init__(self) -> None:
        #: The job whose callback is running, and when that began by the monotonic clock.
        self.current = _shared(2)
        #: A ring of the job, the beginning and the end of each blockage.
        self._blockages, self._count = _shared(3 * BLOCKAGES), _shared(1)
        self._on_threads, self._free_cells = _shared(THREAD_CALLS), list(range(THREAD_CALLS))

    def note_blockage(self, key: int, began: float) -> None:
        at = 3 * (int(self._count[0]) % BLOCKAGES)
        self._blockages[at], self._blockages[at + 1] = key, began
        self._blockages[at + 2] = time.monotonic()
        self._count[0] += 1

    def enter_thread(self, key: int) -> int | None:
        """Return what to pass to `leave_thread`, or None if there is no room to note the call."""
        if not self._free_cells:
            return None
        self._on_threads[cell := self._free_cells.pop()] = key
        return cell

    def leave_thread(self, cell: int) -> None:
        self._on_threads[cell] = 0
        self._free_cells.append(cell)

    def executing(self) -> set[int]:
        """The jobs that are not just waiting: the one on the loop, and those on threads."""
        return {int(key) for key in (self.current[0], *self._on_threads) if key}

    def blocker(self, for_seconds: float) -> int:
        """The job whose callback has been running for at least this long."""
        key, began = self.current
        return int(key) if time.monotonic() - began >= for_seconds else 0

    def seconds_run(self, key: int, since: float) -> float:
        """The time since then, less that in which other jobs have blocked the loop."""
        (job, began), now, count = self.current, time.monotonic(), int(self._count[0])
        blockages = {began: (job, now)} if job else {}
        for number in reversed(range(max(0, count - BLOCKAGES), count)):
            at = 3 * (number % BLOCKAGES)
            job, began, end = self._blockages[at : at + 3]
            if end < since:
                break
            blockages[began] = job, end
        lost = (end - max(began, since) for began, (job, end) in blockages.items() if job != key)
        return now - since - sum(lost)
