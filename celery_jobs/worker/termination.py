"""Lets a pool's child outlast a TERM that is meant for the whole worker.

systemd and Heroku send TERM to every process, and billiard would have a child drop its job. But a
pool stops a job with the same signal, so it first sets a flag that it shares with the child.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


def obey_only_the_pool(is_ordered: Callable[[], bool], otherwise: Callable[[], None]) -> None:
    """Call this in the child, once billiard has set its signal handlers."""
    terminate = signal.getsignal(signal.SIGTERM)
    if not callable(terminate):  # Under REMAP_SIGTERM, billiard ignores the signal.
        return

    # Ignoring the signal would not do: the programs that a job runs would inherit that.
    def handle(number: int, frame: FrameType | None) -> None:
        if is_ordered():
            terminate(number, frame)
        else:
            otherwise()

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    # A process that a job forks would lose a TERM that came before it had the default again.
    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    forking = threading.local()
    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore_default)
