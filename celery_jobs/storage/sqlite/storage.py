"""The SQLite storage."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from celery_jobs.storage.base import Watcher
from celery_jobs.storage.counters import Take, Taken
from celery_jobs.storage.records import Change, Claim, ClaimRequest, Outcome, Record, Value
from celery_jobs.storage.sql.queries import Statement, Written
from celery_jobs.storage.sql.storage import SQLStorage
from celery_jobs.storage.sqlite import counters, permissions
from celery_jobs.storage.sqlite.database import Database
from celery_jobs.storage.sqlite.eraser import Eraser
from celery_jobs.storage.sqlite.transaction import Transaction
from celery_jobs.storage.sqlite.wakeups import Wakeups

PAGE_BYTES = 4096


class SQLiteStorage(SQLStorage):
    """`path` None keeps the jobs in this process's memory."""

    #: Whether every job that a worker runs is encrypted. Large ones are then not overwritten.
    is_encrypted = False
    _has_large_ciphertext = False

    def __init__(self, path: str | os.PathLike[str] | None, timeout: float = 5.0) -> None:
        self.path = None if path is None else Path(path).resolve()
        self._database = Database(self.path, timeout, self._forget_old_file)
        self._wakeups = Wakeups(self.path) if self.path else None
        self._eraser = Eraser(self._database) if self.path else None
        self._is_relative = path is not None and not Path(path).is_absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self._database.timeout)

    def _forget_old_file(self) -> None:
        self.is_backfilled = False
        self._eraser = Eraser(self._database) if self.path else None
        self._check_watchers()

    def _check_watchers(self) -> None:
        if self._wakeups:
            self._wakeups.report_deleted_pipes()

    def finish_and_claim(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Record]:
        # An idle worker looks first, and so never takes the write lock.
        if not (outcomes or self._has_work(request)):
            self._check_watchers()
            if self._eraser:
                self._eraser.erase_if_idle()
            return []

        def work(transaction: Transaction) -> list[Record]:
            transaction.finish(outcomes)
            return transaction.claim(request)

        claimed = self._transact(work, set(), overwrite=not self._has_large_ciphertext)
        if claimed and self.is_encrypted:
            self._has_large_ciphertext = max([len(job.message) for job in claimed]) > PAGE_BYTES
        if self._eraser and (claimed or outcomes):
            self._eraser.note_work()
        return claimed

    def _has_work(self, request: ClaimRequest) -> bool:
        values = {"reap": request.reap, "min_priority": request.min_priority}
        answers = self._query([("has_work", {**values, "queue": q}) for q in request.queues])
        return any(found for [(found,)] in answers)

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        results = self._write(
            [("renew", {**c._asdict(), "lease": lease, "started": started}) for c in claims],
            durable=started,
        )
        return [claim for claim, result in zip(claims, results, strict=True) if not result.changed]

    def reap_before(self, instant: float) -> None:
        if self._read("has_ended_lease", instant=instant):
            self._write([("reap", {"instant": instant})])

    def maintain(self) -> None:
        self._check_watchers()
        self._backfill_step()

    def retry(self, jobs: Sequence[Record]) -> int:
        statements = [("retry", job._asdict()) for job in jobs]
        results = self._write(statements, durable=True, notify={job.queue for job in jobs})
        return self._after_changing_failures(sum(result.changed for result in results))

    def add_members(
        self,
        pairs: Sequence[tuple[str, str]],
        ttl: float | None,
        results: Sequence[Value] = (),
        names: Sequence[str] = (),
    ) -> tuple[list[int], list[bytes | None]]:
        def work(transaction: Transaction) -> tuple[list[int], list[bytes | None]]:
            transaction.write_values(results)
            sizes = [transaction.add_member(name, member, ttl) for name, member in pairs]
            return sizes, list(map(transaction.values(list(names)).get, names))

        return self._transact(work, set())

    def erase_deleted(self) -> None:
        if self._eraser:
            self._eraser.erase()

    def warnings(self) -> list[str]:
        self._read("clock")
        found = [
            f"Other users have access to {path}; have its owner run chmod o-rwx on it"
            for path in (permissions.exposed(self.path) if self.path else ())
        ]
        if self._is_relative:
            found += [
                "The SQLite path is relative, so a process that starts in another folder gets a "
                f"queue of its own; use sqlite:///{self.path}"
            ]
        return found

    def watch(self) -> Watcher | None:
        self._read("clock")
        return self._wakeups.watch() if self._wakeups else None

    def close(self) -> None:
        self._database.close()

    def commit_and_take(self, change: Change, takes: Sequence[Take]) -> list[Taken] | None:
        # A power cut that undoes a worker's change also ends that worker.
        durable = not change.claims and (change.must_last or bool(takes))
        return self._transact(
            lambda t: counters.apply_change(t, change, takes), set(), durable=durable
        )

    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        def run(db: Connection) -> list[list[Any]]:
            transaction = Transaction(db, set())
            return [transaction.rows(name, values) for name, values in statements]

        return self._database.read(run)

    def _write(
        self,
        statements: Sequence[Statement],
        *,
        durable: bool = False,
        notify: Iterable[str] = (),
        brief_wait: bool = False,  # No row has a lock of its own here.
    ) -> list[Written]:
        def work(transaction: Transaction) -> list[Written]:
            return [transaction.run(name, values) for name, values in statements]

        return self._transact(work, set(notify), durable=durable) if statements else []

    def _transact[T](
        self,
        work: Callable[[Transaction], T],
        topics: set[str],
        *,
        durable: bool = False,
        overwrite: bool = True,
    ) -> T:
        result = self._database.write(
            lambda db: work(Transaction(db, topics)), durable=durable, overwrite=overwrite
        )
        if topics and self._wakeups:
            self._wakeups.send(topics)
        return result
