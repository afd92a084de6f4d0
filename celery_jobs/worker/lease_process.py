"""Renews leases from a process of its own, for the pools that run jobs in the worker's process.

There, a job that holds the GIL, or does not yield to gevent, stops the thread that would renew.
"""

import mmap
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage import Claim, Storage

SLOTS = 32_768
#: A claim's key and token. The table has a byte for each slot, 1 while it is used, and then these.
_CLAIM = struct.Struct("q120p")


class LeaseProcess:
    def __init__(self, storage: Storage, lease: float) -> None:
        """Raises if the storage cannot be pickled."""
        orders = pickle.dumps((os.getpid(), storage, lease))
        self._slots: dict[Claim, int] = {}
        self._free = list(reversed(range(SLOTS)))
        with tempfile.TemporaryFile() as file:
            file.truncate(SLOTS * (1 + _CLAIM.size))
            self._table = mmap.mmap(file.fileno(), 0)
            # It keeps these blocked, and so lasts through a shutdown that signals every process.
            stops = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(file.fileno())],
                    stdin=subprocess.PIPE,
                    pass_fds=[file.fileno()],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    bufsize=0,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        self._process.stdin.write(orders)

    def add(self, claims: Iterable[Claim]) -> None:
        """Any thread may call this and `remove`."""
        with suppress(IndexError):  # The table is full, and the rest are left to the thread.
            for claim in claims:
                slot = self._slots[claim] = self._free.pop()
                offset = SLOTS + slot * _CLAIM.size
                _CLAIM.pack_into(self._table, offset, claim.key, claim.token.encode())
                self._table[slot] = 1

    def remove(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if (slot := self._slots.pop(claim, None)) is not None:
                self._table[slot] = 0
                self._free.append(slot)

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


def _claims_in(table: mmap.mmap) -> set[Claim]:
    """An entry that is read as it changes matches no claim in the storage."""
    used = [slot for slot, is_used in enumerate(table[:SLOTS]) if is_used]
    entries = (_CLAIM.unpack_from(table, SLOTS + slot * _CLAIM.size) for slot in used)
    return {Claim(key, token.decode(errors="replace")) for key, token in entries}


def _is_frozen(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. Only Linux tells."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
    return False


def main() -> None:
    worker, storage, lease = pickle.load(sys.stdin.buffer)
    table, before = mmap.mmap(int(sys.argv[1]), 0), set[Claim]()
    # A process that a job has forked may keep the pipe open after the worker has died.
    while not select.select([sys.stdin], [], [], lease / 8)[0] and os.getppid() == worker:
        now = _claims_in(table)
        if (lasting := now & before) and not _is_frozen(worker):
            with suppress(QueueUnavailable):  # The worker reports it.
                storage.renew(list(lasting), lease)
        before = now


if __name__ == "__main__":
    main()
