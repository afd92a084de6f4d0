"""Read some shared values, decide in Python, and write it all at once if the decision stands."""

import json
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from celery_jobs.errors import Contention
from celery_jobs.flow.counts import Counts
from celery_jobs.storage import Change, Claim, FullStorage, Record, Wake
from celery_jobs.storage.counters import Take, Taken
from celery_jobs.storage.records import ClaimState

MAX_ROUNDS = 200


class Assumed(NamedTuple):
    """What a transaction goes by in place of a read. Its write is refused if that was a mistake."""

    claims: dict[Claim, ClaimState]
    #: Only such as are used through `get` or `counts`.
    values: Mapping[str, bytes | None] = {}


class Transaction:
    """One attempt at a read, a decision and a write. Values are JSON.

    The write is refused if one of the claims has ended or changed, if a value that was read with
    `get` has changed, or if a question that was asked of `counts` has another answer.
    """

    def __init__(
        self,
        storage: FullStorage,
        names: Sequence[str],
        claims: Sequence[Claim],
        assumed: Assumed | None = None,
    ) -> None:
        """With `assumed`, nothing is read until it is needed."""
        self.storage = storage
        self._now: float | None = None
        self._seen: dict[str, bytes | None] = {}
        if assumed is None:
            self._now, self._seen, self.held = storage.snapshot(names, claims)
        else:
            self.held, self._seen = assumed.claims, dict(assumed.values)
        self.change = Change(claims=list(self.held), claim_states=self.held)
        #: Places to take in the same write and, afterwards, what each take got.
        self.takes: list[Take] = []
        self.taken: list[Taken] = []
        #: Each function is called once with its items: as the last step of the decision, or after
        #: the write has been applied.
        self.before_write: dict[Callable[[Transaction, list[Any]], None], list[Any]] = {}
        self.afterwards: dict[Callable[[FullStorage, set[Any]], None], set[Any]] = {}
        self._values: dict[str, Any] = {}
        self._counts: dict[str, Counts] = {}
        self._is_live: dict[Claim, bool] = {}
        self._found: dict[str, list[Record]] = {}
        self._ids_ahead: set[str] = set()

    @property
    def now(self) -> float:
        """By the storage's clock."""
        if self._now is None:
            self._now = self.storage.snapshot(()).now
        return self._now

    # Values

    def load(self, names: Iterable[str]) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self._seen]:
            self._seen |= self.storage.snapshot(missing).values

    def counts_as_read(self) -> dict[str, bytes | None]:
        """For a later transaction to assume. Counts that are out of date mostly still serve."""
        return {name: self._seen[name] for name in self._counts}

    def peek(self, name: str) -> Any:
        """Read a value that may change before the write, unlike one from `get`."""
        if name not in self._values:
            self.load([name])
            self._values[name] = msgspec.json.decode(self._seen[name] or b"null")
        return self._values[name]

    def get(self, name: str) -> Any:
        self.load([name])
        self.change.expected[name] = self._seen[name]
        return self.peek(name)

    def put(self, name: str, value: Any, ttl: float | None = None) -> None:
        self._values[name] = value
        self.change.values[name] = None, ttl

    def counts(self, name: str) -> Counts:
        if name not in self._counts:
            self._counts[name] = Counts(name, self.peek(name))
        return self._counts[name]

    # Jobs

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

    def wake(self, wait_queue: str, queue: str, jobs: int = 1, delay: float = 0.0) -> None:
        if (wake := Wake(wait_queue, queue, jobs, max(0.0, delay))) not in self.change.wakes:
            self.change.wakes.append(wake)

    def commit(self) -> bool:
        change = self.change
        for step, items in self.before_write.items():
            step(self, items)
        for name, (_, ttl) in change.values.items():
            value = self._values[name]
            change.values[name] = None if value is None else json.dumps(value).encode(), ttl
        for counts in self._counts.values():
            change.bounds += counts.bounds
            change.increments += counts.increments
        if self.takes:
            taken = self.storage.commit_and_take(change, self.takes)
            self.taken = taken or []
            return taken is not None
        writes = change.must_last or change.outcomes or change.wakes or change.frees
        return not writes or self.storage.commit(change)


def transact[T](
    storage: FullStorage,
    decide: Callable[[Transaction], T],
    names: Iterable[str] = (),
    claims: Sequence[Claim] = (),
    assumed: Assumed | None = None,
) -> T:
    """Run `decide` until its write goes through. `names` are fetched ahead, to save round trips.

    `assumed` saves the first round its read. Only a write shows whether the assumption was right.
    """
    wanted = list(dict.fromkeys(names))
    for round in range(MAX_ROUNDS):
        transaction = Transaction(storage, wanted, claims, None if round else assumed)
        result = decide(transaction)
        if transaction.commit():
            for step, items in transaction.afterwards.items():
                step(storage, items)
            return result
        time.sleep(random.uniform(0, min(0.02, 0.0002 * 2**round)))
    raise Contention("Too many processes are changing the same flow rule's state at once")
