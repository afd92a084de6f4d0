"""A child's claims and what it is doing with each, in memory that it shares with the main process.

Writing here costs a job about a microsecond. It is how the main process renews leases, finds a slow
job, and knows what a dead child was running and had finished.
"""

import mmap
import multiprocessing
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from celery_jobs.errors import ConfigurationError
from celery_jobs.execution.loop_activity import LoopActivity
from celery_jobs.storage import Claim, Outcome

FREE = 0
CLAIMED = 1
#: It is a member of another job's bulk call.
MEMBER = 2
RUNNING = 3
#: Its code has ended, and the main process may no longer kill the child over it.
ENDED = 4
#: Its outcome is in the table, and waits to be stored.
FINISHED = 5
#: The main process has given it back, or stored its outcome.
TAKEN = 6
#: The main process is about to kill the child over it.
KILLED = 7
#: It is running as one of many on the event loop.
AWAITING = 8

SLOTS = 32_768
TOKEN_BYTES = 40
OUTCOME_BYTES = 4 * 1024 * 1024
#: The claim's key, the slot of the bulk call that it is a member of, and its token.
_CLAIM = struct.Struct(f"qq{TOKEN_BYTES}p")
_USED, _IS_UP, _IS_ORDERED = range(3)

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Outcome).decode


class Entry(NamedTuple):
    slot: int
    status: int
    claim: Claim
    leader: int
    #: When it got its status, by the monotonic clock.
    since: float


def _shared(size: int, kind: str) -> memoryview[int]:
    return memoryview(mmap.mmap(-1, size * 8)).cast(kind)  # type: ignore[call-overload, no-any-return]


def _positions(data: bytes, byte: int) -> Iterator[int]:
    at = -1
    while (at := data.find(byte, at + 1)) >= 0:
        yield at


class SlotTable:
    """A lock guards the main process's moves, to TAKEN and KILLED, against the child's own."""

    def __init__(self) -> None:
        self._status = mmap.mmap(-1, SLOTS)
        self._claims = mmap.mmap(-1, SLOTS * _CLAIM.size)
        self._since = memoryview(mmap.mmap(-1, SLOTS * 8)).cast("d")
        #: The outcomes, one after the other, and where each slot's begins and ends.
        self._outcomes = mmap.mmap(-1, OUTCOME_BYTES)
        self._outcome_starts, self._outcome_ends = _shared(SLOTS, "q"), _shared(SLOTS, "q")
        #: The slots used so far, and the flags behind `is_up` and `is_ordered_to_exit`.
        self._numbers = _shared(3, "q")
        #: 1 for each slot whose soft time limit has passed, until the child has acted on it.
        self._overdue = mmap.mmap(-1, SLOTS)
        self.loop = LoopActivity()
        lock = multiprocessing.get_context("fork").Lock()
        self._acquire, self._release = lock.acquire, lock.release
        self._free: list[int] = []
        self._next_outcome = 0
        self.slots: dict[Claim, int] = {}

    @property
    def is_up(self) -> bool:
        """Whether the child has got through `worker_process_init`."""
        return bool(self._numbers[_IS_UP])

    @property
    def is_ordered_to_exit(self) -> bool:
        """Whether a TERM comes from the main process, and is to stop the running job."""
        return bool(self._numbers[_IS_ORDERED])

    # In the child

    def mark_up(self) -> None:
        self._numbers[_IS_UP] = True

    def add(self, claims: Iterable[Claim], leader: int) -> None:
        """`leader` is the slot of the bulk call that they are claimed for, or -1."""
        now, free = time.monotonic(), self._free
        for claim in claims:
            slot = free.pop() if free else self._new_slot()
            self._write_claim(slot, claim, leader)
            self._since[slot], self._status[slot] = now, CLAIMED if leader < 0 else MEMBER
            self.slots[claim] = slot

    def _write_claim(self, slot: int, claim: Claim, leader: int) -> None:
        _CLAIM.pack_into(self._claims, slot * _CLAIM.size, claim.key, leader, claim.token.encode())

    def _new_slot(self) -> int:
        slot = self._numbers[_USED]
        if slot == SLOTS:
            raise ConfigurationError(f"A child of the pool cannot hold more than {SLOTS} claims")
        self._numbers[_USED] = slot + 1
        return slot

    def start(self, slot: int, status: int = RUNNING) -> bool:
        """False if the main process has given the job back."""
        self._overdue[slot] = False
        return self._advance(slot, status, unless=TAKEN)

    def queue(self, slot: int) -> bool:
        """The job is to wait for the event loop, and may be given back. False as for `end`."""
        return self._advance(slot, CLAIMED, unless=KILLED)

    def join(self, claim: Claim, leader: int) -> bool:
        """Make the job a member of a bulk call. False as for `start`."""
        slot = self.slots[claim]
        if is_ours := self._advance(slot, MEMBER, unless=TAKEN):
            self._write_claim(slot, claim, leader)
        return is_ours

    def end(self, slot: int) -> bool:
        """False if the main process is killing this child over the job."""
        return self._advance(slot, ENDED, unless=KILLED)

    def _advance(self, slot: int, status: int, unless: int) -> bool:
        self._acquire()
        try:
            if self._status[slot] == unless:
                return False
            self._since[slot], self._status[slot] = time.monotonic(), status
            return True
        finally:
            self._release()

    def finish(self, outcome: Outcome) -> bool:
        """Keep the outcome, for the main process to store if need be. False if it does not fit."""
        if (slot := self.slots.get(outcome.claim)) is None:
            return True
        data = _encode(outcome)
        self._acquire()
        try:
            if self._next_outcome + len(data) > OUTCOME_BYTES // 16 and not self.has(FINISHED):
                self._next_outcome = 0
            start, end = self._next_outcome, self._next_outcome + len(data)
            if end > OUTCOME_BYTES:
                return False
            self._outcomes[start:end], self._next_outcome = data, end
            self._outcome_starts[slot], self._outcome_ends[slot] = start, end
            self._since[slot], self._status[slot] = time.monotonic(), FINISHED
            return True
        finally:
            self._release()

    def has(self, status: int) -> bool:
        return self._status.find(bytes([status]), 0, self._numbers[_USED]) >= 0

    def count(self, status: int) -> int:
        return self._status[: self._numbers[_USED]].count(status)

    def remove(self, claims: list[Claim]) -> None:
        for claim in claims:
            if (slot := self.slots.pop(claim, None)) is not None:
                self._status[slot] = FREE
                self._free.append(slot)

    def take_overdue(self) -> list[int]:
        """The slots that have been marked since the last call, and whose jobs still run."""
        marked = list(_positions(self._overdue[: self._numbers[_USED]], True))
        for slot in marked:
            self._overdue[slot] = False
        return [slot for slot in marked if self._status[slot] in (RUNNING, AWAITING, KILLED)]

    # In the main process

    def entries(self, *statuses: int) -> list[Entry]:
        """Read without the lock, so an entry may be out of date, or torn. `move` finds out."""
        used = self._status[: self._numbers[_USED]]
        return [
            self._entry(slot, status) for status in statuses for slot in _positions(used, status)
        ]

    def _entry(self, slot: int, status: int) -> Entry:
        key, leader, token = _CLAIM.unpack_from(self._claims, slot * _CLAIM.size)
        claim = Claim(key, token.decode(errors="replace"))
        return Entry(slot, status, claim, leader, self._since[slot])

    def move(self, entries: list[Entry], status: int) -> list[Entry]:
        """Change those that are still as they were read, and return them."""
        with self._try_lock() as is_locked:
            same = self._unchanged(entries) if is_locked else []
            for entry in same:
                self._status[entry.slot] = status
            return same

    def outcomes(self, entries: list[Entry], is_dead: bool) -> list[Outcome]:
        """The outcomes of those FINISHED entries that are still as they were read."""
        with self._try_lock() as is_locked:
            slots = [entry.slot for entry in self._unchanged(entries) if is_locked or is_dead]
            starts, ends = self._outcome_starts, self._outcome_ends
            return [_decode(self._outcomes[starts[slot] : ends[slot]]) for slot in slots]

    def _unchanged(self, entries: list[Entry]) -> list[Entry]:
        return [one for one in entries if self._entry(one.slot, self._status[one.slot]) == one]

    def mark_overdue(self, slot: int) -> None:
        self._overdue[slot] = True

    def order_exit(self) -> None:
        self._numbers[_IS_ORDERED] = True

    @contextmanager
    def _try_lock(self) -> Iterator[bool]:
        is_locked = self._acquire(True, 0.05)  # The child may have died or frozen with it.
        try:
            yield is_locked
        finally:
            if is_locked:
                self._release()
