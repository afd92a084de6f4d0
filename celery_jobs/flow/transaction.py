"""Read some shared values, decide in Python, and write it all at once if none has changed."""

import json
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from celery_jobs.errors import Contention
from celery_jobs.storage import Change, Claim, FullStorage, Record, Wake

T = TypeVar("T")
MAX_ROUNDS = 200


class Transaction:
    """One attempt at a read, a decision and a write. Values are JSON."""

    def __init__(self, storage: FullStorage, names: Sequence[str], claims: Sequence[Claim]) -> None:
        self.storage = storage
        self.now, self._seen, self.held = storage.snapshot(names, claims)
        self.change = Change(claims=list(self.held))
        self._values: dict[str, Any] = {}
        self._is_live: dict[Claim, bool] = {}
        self._found: dict[str, list[Record]] = {}
        self._ids_ahead: set[str] = set()
        #: Each function is called with the storage and its set, once the write has been applied.
        self.afterwards: dict[Callable[[FullStorage, set[Any]], None], set[Any]] = {}

    def load(self, names: Iterable[str]) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self._seen]:
            self._seen |= self.storage.snapshot(missing).values

    def live(self, claims: Sequence[Claim]) -> list[Claim]:
        """Those of other jobs' claims that still hold. The write does not depend on them."""
        if unknown := [claim for claim in claims if claim not in self._is_live]:
            held = self.storage.snapshot((), unknown).held
            self._is_live |= {claim: claim in held for claim in unknown}
        return [claim for claim in claims if self._is_live[claim]]

    def is_cancelled(self, job: Record) -> bool:
        return self.held[job.claim].cancelled if job.claim in self.held else job.cancelled

    def find_ahead(self, ids: Iterable[str]) -> None:
        """Have the next `find`, if there is one, look up these ids in the same round trip."""
        self._ids_ahead.update(ids)

    def find(self, id: str) -> list[Record]:
        """The stored jobs with this id, oldest first, without their messages."""
        if id not in self._found:
            ids = list({id, *self._ids_ahead} - self._found.keys())
            self._found |= {one: [] for one in ids}
            for job in self.storage.find(ids):
                self._found[job.id].append(job)
        return self._found[id]

    def peek(self, name: str) -> Any:
        """Read a value that may change before the write, unlike one from `get`."""
        if name not in self._values:
            self.load([name])
            self._values[name] = json.loads(self._seen[name] or "null")
        return self._values[name]

    def get(self, name: str) -> Any:
        self.load([name])
        self.change.expected[name] = self._seen[name]
        return self.peek(name)

    def put(self, name: str, value: Any, ttl: float | None = None) -> None:
        self._values[name] = value
        self.change.values[name] = None, ttl

    def wake(self, wait_queue: str, queue: str, jobs: int = 1, delay: float = 0.0) -> None:
        if (wake := Wake(wait_queue, queue, jobs, max(0.0, delay))) not in self.change.wakes:
            self.change.wakes.append(wake)

    def commit(self) -> bool:
        change = self.change
        for name, (_, ttl) in change.values.items():
            value = self._values[name]
            change.values[name] = None if value is None else json.dumps(value).encode(), ttl
        writes = (
            change.values,
            change.locks,
            change.outcomes,
            change.jobs,
            change.cancel,
            change.wakes,
        )
        return not any(writes) or self.storage.commit(change)


def transact(
    storage: FullStorage,
    decide: Callable[[Transaction], T],
    names: Iterable[str] = (),
    claims: Sequence[Claim] = (),
) -> T:
    """Run `decide` until its write goes through. `names` are fetched ahead, to save round trips."""
    wanted = list(dict.fromkeys(names))
    for round in range(MAX_ROUNDS):
        transaction = Transaction(storage, wanted, claims)
        result = decide(transaction)
        if transaction.commit():
            for step, items in transaction.afterwards.items():
                step(storage, items)
            return result
        time.sleep(random.uniform(0, min(0.02, 0.0002 * 2**round)))
    raise Contention("Too many processes are changing the same flow rule's state at once")
