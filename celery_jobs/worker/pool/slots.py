"""A child's claims and what it is doing with each, in memory that it shares with the main process.

Writing here costs a job under a microsecond. It is how the main process renews leases, finds a slow
job, and knows what a dead child was running.
"""

import mmap
import multiprocessing
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage import Claim

FREE, CLAIMED, RUNNING, COMPLETED, ENDED, TAKEN, DOOMED, RIDING = range(8)

SLOTS = 32_768
TOKEN_BYTES = 40
#: The claim's key, the slot of the job that it rides with, and its token.
_CLAIM = struct.Struct(f"qq{TOKEN_BYTES}p")


class Entry(NamedTuple):
    slot: int
    status: int
    claim: Claim
    leader: int
    #: When it was claimed or, once it runs, when it started. By the monotonic clock.
    since: float


class SlotTable:
    """CLAIMED → RUNNING → COMPLETED (which anyone can store) or ENDED → FREE once stored.

    The main process turns CLAIMED to TAKEN when it gives the job back, and RUNNING to DOOMED when
    it is about to kill the child. The lock guards those moves against the child's own.
    """

    def __init__(self) -> None:
        self._status = mmap.mmap(-1, SLOTS)
        self._claims = mmap.mmap(-1, SLOTS * _CLAIM.size)
        self._since = memoryview(mmap.mmap(-1, SLOTS * 8)).cast("d")
        #: The slots in use so far, and the slot whose soft time limit has passed, plus one.
        self._numbers = memoryview(mmap.mmap(-1, 16)).cast("q")
        # The C object itself: the Python around it would take as long as all the rest of a move.
        self._lock = vars(multiprocessing.get_context("fork").Lock())["_semlock"]
        self._free: list[int] = []
        self.slots: dict[Claim, int] = {}

    # In the child

    def add(self, claims: list[Claim], leader: int) -> None:
        """`leader` is the slot of the bulk call that they are claimed for, or -1."""
        now, free = time.monotonic(), self._free
        for claim in claims:
            slot = free.pop() if free else self._new_slot()
            _CLAIM.pack_into(self._claims, slot * _CLAIM.size, claim[0], leader, claim[1].encode())
            self._since[slot], self._status[slot] = now, CLAIMED if leader < 0 else RIDING
            self.slots[claim] = slot

    def _new_slot(self) -> int:
        slot = self._numbers[0]
        if slot == SLOTS:
            raise ConfigurationError(f"A child of the pool cannot hold more than {SLOTS} claims")
        self._numbers[0] = slot + 1
        return slot

    def start(self, slot: int) -> bool:
        """False if the main process has given the job back."""
        with self._lock:
            if self._status[slot] == TAKEN:
                return False
            self._since[slot], self._status[slot] = time.monotonic(), RUNNING
            return True

    def ride(self, claim: Claim, leader: int) -> bool:
        slot = self.slots[claim]
        with self._lock:
            if self._status[slot] == TAKEN:
                return False
            _CLAIM.pack_into(self._claims, slot * _CLAIM.size, claim[0], leader, claim[1].encode())
            self._status[slot] = RIDING
            return True

    def stop(self, slot: int, status: int) -> bool:
        """False if the main process is killing this child over the job."""
        with self._lock:
            if self._status[slot] == DOOMED:
                return False
            self._status[slot] = status
            return True

    def remove(self, claims: list[Claim]) -> None:
        for claim in claims:
            if (slot := self.slots.pop(claim, None)) is not None:
                self._status[slot] = FREE
                self._free.append(slot)

    def is_overdue(self, slot: int) -> bool:
        return self._numbers[1] == slot + 1 and self._status[slot] in (RUNNING, DOOMED)

    # In the main process

    def entries(self, *statuses: int) -> list[Entry]:
        """Read without the lock, so an entry may be out of date, or torn. `move` finds out."""
        found, used = [], self._status[: self._numbers[0]]
        for status in statuses:
            slot = used.find(status)
            while slot >= 0:
                found.append(self._entry(slot, status))
                slot = used.find(status, slot + 1)
        return found

    def _entry(self, slot: int, status: int) -> Entry:
        key, leader, token = _CLAIM.unpack_from(self._claims, slot * _CLAIM.size)
        return Entry(
            slot, status, Claim(key, token.decode(errors="replace")), leader, self._since[slot]
        )

    def move(self, entries: list[Entry], status: int) -> list[Entry]:
        """Change those that are still as they were read, and return them."""
        with self._try_lock() as locked:
            same = [e for e in entries if locked and self._entry(e.slot, self._status[e.slot]) == e]
            for entry in same:
                self._status[entry.slot] = status
            return same

    def mark_overdue(self, slot: int) -> None:
        self._numbers[1] = slot + 1

    @contextmanager
    def _try_lock(self) -> Iterator[bool]:
        locked = self._lock.acquire(True, 0.05)  # The child may have died or frozen with it.
        try:
            yield locked
        finally:
            if locked:
                self._lock.release()
