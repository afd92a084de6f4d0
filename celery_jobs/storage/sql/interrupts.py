"""Clean-up and locking that survive an exception from a signal handler.

Such an exception, from a time limit or Ctrl-C, can be raised between any two instructions: just
after a lock was acquired, or inside the `finally` that would release it.
"""

import threading
import time
from collections.abc import Callable

#: How long a waiter sleeps if the thread that freed a slot was interrupted before it could say so.
_RECHECK_SECONDS = 0.05


def with_cleanup[T](work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Run `work`, then `cleanup`, which must be safe to repeat and to run when `work` never did."""
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


class Slots:
    """A semaphore that records who holds each slot, so that releasing twice does no harm."""

    def __init__(self, size: int) -> None:
        self._numbers = range(size)
        self._owners: dict[int, object] = {}
        self._freed = threading.Lock()

    def acquire(self, owner: object, deadline: float, among: int | None = None) -> int | None:
        """The lowest free slot `among` the first so many, or None if there was none in time."""
        has_waited = False
        while True:
            for number in self._numbers[:among]:
                if self.take(number, owner):
                    if has_waited and len(self._owners) < len(self._numbers):
                        self._wake_a_waiter()
                    return number
            if (left := deadline - time.monotonic()) <= 0:
                return None
            self._freed.acquire(timeout=min(left, _RECHECK_SECONDS))
            has_waited = True

    def take(self, number: int, owner: object) -> bool:
        return self._owners.setdefault(number, owner) is owner

    def held_by(self, owner: object) -> int | None:
        for number in self._numbers:
            if self._owners.get(number) is owner:
                return number
        return None

    def release(self, number: int) -> None:
        del self._owners[number]
        self._wake_a_waiter()

    def _wake_a_waiter(self) -> None:
        if self._freed.locked():
            try:
                self._freed.release()
            except RuntimeError as error:
                if "unlocked" not in str(error):  # Otherwise another thread came first.
                    raise


class _IgnoreOSErrors:
    """As `suppress(OSError)`, but the `TimeoutError` of an alarm's handler has no `errno`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno is not None


ignore_os_errors = _IgnoreOSErrors()
