"""Collects outcomes, so that many share one write with the worker's next claim."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from celery_jobs.errors import Contention, QueueUnavailable
from celery_jobs.flow import engine
from celery_jobs.storage import ClaimRequest, FullStorage, Outcome, Record, Storage, require_full
from celery_jobs.worker.health import BRIEF_SECONDS, StorageHealth

logger = logging.getLogger(__name__)

#: The pause before another try at an outcome that is refused in every form.
REFUSED_PAUSE_SECONDS = 5.0


class Finished(Struct, eq=False):
    outcome: Outcome
    #: None for a job that is only being given back.
    record: Record | None = None
    #: Whether flow rules have to release its locks, or count it, in the same write.
    has_rules: bool = False


class OutcomeBuffer:
    def __init__(self, storage: Storage, health: StorageHealth) -> None:
        #: Called with the outcomes that have been stored, on the thread that wrote them.
        self.on_stored: Callable[[Sequence[Finished]], None] = lambda finished: None
        #: Gives the outcome to store in place of one that the storage has refused.
        self.on_refused: Callable[[Record, Exception], Outcome] | None = None
        #: Whether something waits for one of the outcomes: a result, a follow-up or a lock.
        self.is_awaited = False
        self._storage, self._health = storage, health
        self._is_full = isinstance(storage, FullStorage)
        self._waiting: deque[Finished] = deque()
        #: Those whose shared write failed. Each is written alone, so that it holds up no other.
        self._apart: deque[Finished] = deque()
        self._apart_from = 0.0
        self._counts: dict[str, bytes | None] = {}
        self._writing = threading.RLock()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._apart)

    def add(self, finished: Finished) -> None:
        """Any thread may call it."""
        self._waiting.append(finished)
        if finished.outcome.values or finished.outcome.follow_ups or finished.has_rules:
            self.is_awaited = True

    def write(self, request: ClaimRequest | None = None) -> list[Record]:
        """Store the waiting outcomes, and claim jobs in the same round trip."""
        with self._writing:
            self.is_awaited = False
            batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                with self._health.contact(may_refuse=bool(batch)):
                    claimed = self._store(batch, request)
            except Contention:
                self._apart += batch
                raise
            except QueueUnavailable:
                self._waiting.extendleft(reversed(batch))
                raise
            except BaseException as error:
                self._apart += batch
                if not isinstance(error, Exception):
                    raise
                self.write_apart()
                return self.write(request)
        if batch:
            self.on_stored(batch)
        return claimed

    def flush(self) -> None:
        """Store all outcomes now. Raises `QueueUnavailable` if one has to wait."""
        with self._writing:  # Another thread may be in the middle of writing some.
            pass
        if self._waiting:
            self.write()
        if self._apart:
            self.write_apart()

    def write_apart(self) -> None:
        """Write each outcome that could not share a write. Raises if one has to wait."""
        stored: list[Finished] = []
        try:
            with self._writing:
                self._write_each(stored)
        finally:
            if stored:
                self.on_stored(stored)

    def _write_each(self, stored: list[Finished]) -> None:
        began, locked = time.monotonic(), None
        for _ in range(len(self._apart) if began >= self._apart_from else 0):
            finished = self._apart[0]
            self._apart.rotate(-1)
            try:
                result = self._write_one(finished)
            except Contention as error:
                locked = error
                if time.monotonic() - began > BRIEF_SECONDS:
                    break
            else:
                if result:
                    self._apart.remove(finished)
                    stored.append(result)
        if locked:
            raise locked

    def _write_one(self, finished: Finished) -> Finished | None:
        """Return what was stored. If the storage refuses the outcome, the job fails instead."""
        record, refusal = finished.record, self._try(finished)
        if refusal and record and self.on_refused:
            failure = self.on_refused(record, refusal)
            for outcome in (failure, failure._replace(follow_ups=(), values=())):
                finished = Finished(outcome, record, finished.has_rules)
                if not (refusal := self._try(finished)):
                    break
        if refusal:
            key = finished.outcome.claim.key
            logger.error("The storage refuses any outcome of job %d: %s", key, type(refusal))
            self._apart_from = time.monotonic() + REFUSED_PAUSE_SECONDS
        return None if refusal else finished

    def _try(self, finished: Finished) -> Exception | None:
        """Return the storage's refusal, if there is one."""
        try:
            with self._health.contact(may_refuse=True):
                self._store([finished], None)
        except QueueUnavailable:
            raise
        except Exception as error:
            return error
        return None

    def _store(self, batch: list[Finished], request: ClaimRequest | None) -> list[Record]:
        storage = self._storage
        outcomes = [one.outcome for one in batch if not one.has_rules]
        if len(outcomes) < len(batch):
            ruled = [(one.record, one.outcome) for one in batch if one.has_rules and one.record]
            engine.store_outcomes(require_full(storage, "A flow rule"), ruled, self._counts)
        if not self._is_full and (follow_ups := [j for one in outcomes for j in one.follow_ups]):
            storage.push(follow_ups)  # First, as a repeat is better than a loss.
        if request:
            return storage.finish_and_claim(outcomes, request)
        if outcomes:
            storage.finish(outcomes)
        return []
