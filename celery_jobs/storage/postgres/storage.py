"""The PostgreSQL storage.

Each transaction goes to the server as one message. So it takes one round trip, a client that
freezes holds no lock, and a transaction pooler has nothing to keep between messages.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from celery_jobs.errors import ConfigurationError, StorageRefused
from celery_jobs.storage.base import Watcher, interleave, new_token
from celery_jobs.storage.counters import Take, Taken
from celery_jobs.storage.full import CONTROL_TOPIC
from celery_jobs.storage.postgres import errors, statements
from celery_jobs.storage.postgres.connection import Connection, Listener
from celery_jobs.storage.postgres.late_notifier import LateNotifier, Wanted
from celery_jobs.storage.postgres.pool import Pool
from celery_jobs.storage.postgres.schema import Schema
from celery_jobs.storage.postgres.statements import check_size, parameters
from celery_jobs.storage.records import (
    CLAIM_BYTES,
    Change,
    Claim,
    ClaimRequest,
    NewJob,
    Outcome,
    Record,
    Value,
)
from celery_jobs.storage.sql.queries import Statement, Written, to_record
from celery_jobs.storage.sql.storage import SQLStorage

#: Reads that a busy worker makes, and whose plan does not depend on their values.
_PREPARED = ("next_due", "paused", "get_values")
#: How long a worker's thread waits for a connection that is in use, before it opens another.
SHARING_SECONDS = 0.25
#: Where LISTEN does not work, as behind a pooler, it is tried again after this long.
RELISTEN_SECONDS = 60.0
#: A snapshot is reported once it is this many transactions old, or this many seconds.
LONG_TRANSACTIONS, LONG_SECONDS = 1000, 60


class PostgresStorage(SQLStorage):
    #: Each takes a lock, from a table that all connections share.
    max_keys = 200
    _owns_transactions = True

    def __init__(self, conninfo: str, schema: str = "celery_jobs", timeout: float = 5.0) -> None:
        self.schema = schema
        self._sql = statements.load(schema)
        self._schema = Schema(schema, timeout)
        self._pool = Pool(conninfo, timeout, self._set_up)
        self._notifier = LateNotifier(self._notify_if_ended)
        self._is_direct = False
        #: When LISTEN is worth another try, by the monotonic clock.
        self._listen_from = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return PostgresStorage, (self._pool.conninfo, self.schema, self._pool.timeout)

    def push(self, jobs: Sequence[NewJob]) -> None:
        if jobs:
            self._call("push", {"jobs": jobs})

    def finish_and_claim(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Record]:
        if not (outcomes or request.limit):
            return []
        values = {
            **request._asdict(),
            "outcomes": outcomes,
            "queues": "\n".join(request.queues),
            "token": new_token(),
            "max_bytes": CLAIM_BYTES,
        }
        news, *jobs = map(to_record, self._call("finish_and_claim", values))
        self.has_listeners = bool(news.started), time.monotonic()
        by_queue: dict[str, list[tuple[int, Record]]] = {queue: [] for queue in request.queues}
        for job in sorted(jobs, key=lambda job: (-job.priority, job.key)):
            by_queue[job.queue].append((job.priority, job))
        return interleave(by_queue.values(), request.limit)

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        values = {"claims": claims, "lease": lease, "started": started}
        return [Claim(key, token or "") for key, token in self._call("renew", values)]

    def reap_before(self, instant: float) -> None:
        self._write([("reap", {"instant": instant})])

    def maintain(self) -> None:
        self._look_at_schema()
        self._backfill_step()

    def retry(self, jobs: Sequence[Record]) -> int:
        retried = sum(count for count, _ in self._call("retry", {"jobs": jobs}))
        return self._after_changing_failures(retried)

    def commit_and_take(self, change: Change, takes: Sequence[Take]) -> list[Taken] | None:
        is_a_workers = bool(change.claims or change.outcomes or change.locks)
        timeout = str(self._schema.lock_timeout_ms) if is_a_workers else None
        values = {"change": change, "takes": takes, "counters_lock_timeout": timeout}
        [result] = self._write(
            [("apply_change", values)],
            durable=change.must_last or bool(takes),
            brief_wait=is_a_workers,
        )
        [(taken,)] = result.rows
        return (
            None
            if taken is None
            else [Taken(int(n), float(ends), int(left)) for n, ends, left in taken]
        )

    def add_members(
        self,
        pairs: Sequence[tuple[str, str]],
        ttl: float | None,
        results: Sequence[Value] = (),
        names: Sequence[str] = (),
    ) -> tuple[list[int], list[bytes | None]]:
        values = {"pairs": pairs, "ttl": ttl, "results": results, "names": list(names)}
        [(sizes, found)] = self._call("add_members", values | {"unsynced": self._owns_transactions})
        return sizes or [], found

    def _notify_if_ended(self, wanted: list[Wanted]) -> list[Wanted]:
        values = {"ids": [id for id, _ in wanted], "topics": [topic for _, topic in wanted]}
        [ended] = self._write([("notify_if_ended", values)])
        return [(id, topic) for id, topic, _ in ended.rows]

    def share_connections(self) -> None:
        self._pool.patience = SHARING_SECONDS

    def watch(self) -> Watcher | None:
        if time.monotonic() < self._listen_from:
            return None
        connection = self._pool.connect(time.monotonic() + self._pool.timeout)
        listener = None
        try:
            self._set_up(connection)
            if connection.is_direct:  # Or the LISTEN would stay on some shared connection.
                connection.execute(self._sql["listen"])
                listener = Listener(connection)
        except psycopg.OperationalError as error:
            raise errors.translate(error) from error
        except psycopg.Error:
            pass  # This server has no LISTEN, so workers poll.
        finally:
            if not listener:
                connection.close()
        self._listen_from = 0.0 if listener else time.monotonic() + RELISTEN_SECONDS
        return listener

    def warnings(self) -> list[str]:
        return [
            f"{name} is off, so a crash of PostgreSQL can lose dispatched jobs; turn it on"
            for (name,) in self._read("durability")
        ]

    def slowdowns(self) -> list[str]:
        holders = self._read(
            "long_transactions", transactions=LONG_TRANSACTIONS, seconds=LONG_SECONDS
        )
        return [
            f"{what} has kept PostgreSQL from clearing finished jobs away for {age:,} transactions"
            f"{f' and {seconds:,.0f} s' if seconds else ''}, which slows the queue; {fix}"
            for what, fix, age, seconds in holders
        ]

    def close(self) -> None:
        self._pool.close()

    def within(self, connection: Any) -> PostgresStorage:
        if not isinstance(connection, psycopg.Connection):
            raise ConfigurationError(
                f"connection= needs a blocking psycopg 3 connection, not {type(connection)}; "
                "use after_commit instead"
            )
        known = self._schema.identity
        if not known or getattr(connection, "_celery_jobs_identity", None) != known:
            if not known:
                self._look_at_schema()
            seen = self._schema.identity_seen_by(connection)
            if seen != self._schema.identity:
                self._look_at_schema()  # It may have been replaced.
                seen = self._schema.identity_seen_by(connection)
            if seen != self._schema.identity:
                raise ConfigurationError(
                    "connection= leads to another database than the job storage, where no worker "
                    "would find the job; use after_commit instead"
                )
            vars(connection)["_celery_jobs_identity"] = seen
        return _InCallersTransaction(self, connection)

    def _set_up(self, connection: Connection) -> None:
        connection.find_out_if_direct()
        self._schema.ensure(connection)
        self._is_direct, self.is_backfilled = connection.is_direct, not self._schema.needs_backfill
        if connection.is_direct:
            connection.execute(self._sql["settings"], self._settings(local=False))

    def _look_at_schema(self) -> None:
        """A schema that was replaced between two calls raises no error that would tell."""
        self._use(self._schema.ensure)
        self.is_backfilled = not self._schema.needs_backfill

    def _settings(self, local: bool) -> dict[str, Any]:
        return {"local": local, "lock_timeout": str(self._schema.lock_timeout_ms)}

    def _use[T](self, work: Callable[[Any], T]) -> T:
        """Run `work`, and again after an error that says that nothing was written."""
        deadline, has_reconnected = time.monotonic() + self._pool.timeout, False
        while True:
            try:
                return self._pool.use(work)
            except UnicodeEncodeError as error:
                raise StorageRefused(f"PostgreSQL cannot store this text: {error}") from error
            except psycopg.Error as error:
                if error.sqlstate in errors.SCHEMA_IS_MISSING and not has_reconnected:
                    self._pool.close()  # A new connection makes or migrates the schema.
                    has_reconnected = True
                elif error.sqlstate not in errors.ROLLED_BACK or time.monotonic() > deadline:
                    raise errors.translate(error) from error

    def _call(self, name: str, values: dict[str, Any]) -> list[Any]:
        """One of the busy statements, with its values sent apart from it."""

        def call(connection: Connection) -> list[Any]:
            bound = parameters(name, values)
            connection.request_bytes = len(bound.get("bodies", b""))
            return connection.call(self._sql[name], bound)

        return self._use(call)

    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        if self._is_direct and len(statements) == 1:
            [(name, values)] = statements
            if name in _PREPARED:
                return [self._call(name, values)]
        return [result.rows for result in self._write(statements, durable=True)]

    def _write(
        self,
        statements: Sequence[Statement],
        *,
        durable: bool = False,
        notify: Iterable[str] = (),
        brief_wait: bool = False,
    ) -> list[Written]:
        after = [("notify", {"topics": topics})] if (topics := list(notify)) else []

        def run(connection: psycopg.Connection[Any]) -> list[Written]:
            before: list[Statement] = []
            if isinstance(connection, Connection):  # On a caller's, settings would last too long.
                if not connection.is_direct:
                    before += [("isolation", {}), ("settings", self._settings(local=True))]
                before += [] if durable else [("unsynced", {})]
                before += [("short_lock_timeout", {})] if brief_wait else []
            results = self._run_script(connection, [*before, *statements, *after])
            return results[len(before) : len(before) + len(statements)]

        return self._use(run) if statements else []

    def _run_script(
        self, connection: psycopg.Connection[Any], script: Sequence[Statement]
    ) -> list[Written]:
        cursor = psycopg.ClientCursor(connection, row_factory=tuple_row)
        text = ";\n".join([cursor.mogrify(self._sql[n], parameters(n, v)) for n, v in script])
        if isinstance(connection, Connection):
            connection.request_bytes = check_size(len(text))
        cursor.execute(text)
        results = []
        for _ in script:
            rows = cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
            results.append(Written(cursor.rowcount, rows))
            cursor.nextset()
        return results


class _InCallersTransaction(PostgresStorage):
    """The driver's errors pass through, because the transaction is the caller's to retry."""

    _owns_transactions = False

    def __init__(self, storage: PostgresStorage, connection: psycopg.Connection[Any]) -> None:
        vars(self).update(vars(storage), is_backfilled=True)
        self._connection = connection
        #: Those to notify for the write that is being made.
        self._topics: set[str] = set()

    def _look_at_schema(self) -> None:
        """The storage's own connections do that."""

    def push(self, jobs: Sequence[NewJob]) -> None:
        if jobs:
            [(transaction, _)] = self._call("push_quietly", {"jobs": jobs})
            self._notifier.add(transaction, {job.queue for job in jobs})

    def commit_and_take(self, change: Change, takes: Sequence[Take]) -> list[Taken] | None:
        self._topics = {job.queue for job in change.jobs} | {one.queue for one in change.wakes}
        self._topics.update([CONTROL_TOPIC] if change.cancel else ())
        return super().commit_and_take(change, takes)

    def _write(self, statements: Sequence[Statement], **options: Any) -> list[Written]:
        quiet, *results = super()._write([("quiet", {}), *statements], **options)
        [(transaction,)], topics, self._topics = quiet.rows, self._topics, set()
        if topics:
            self._notifier.add(transaction, topics)
        return results

    def _use[T](self, work: Callable[[Any], T]) -> T:
        try:
            return work(self._connection)
        except psycopg.Error as error:
            if error.sqlstate in errors.SCHEMA_IS_MISSING:
                self._schema.identity = None  # The next `within` makes or migrates the schema.
            raise
        except BaseException:
            self._abandon_request()
            raise

    def _abandon_request(self) -> None:
        """After an interruption, leave the connection able to roll back."""
        server = self._connection.pgconn
        if server.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=self._pool.timeout)
                while server.get_result() is not None:
                    pass

    def _call(self, name: str, values: dict[str, Any]) -> list[Any]:
        cursor = psycopg.Cursor(self._connection, row_factory=tuple_row)
        sql, bound = self._sql[name], parameters(name, values)
        return self._use(
            lambda _: cursor.execute(sql, bound, prepare=False, binary=True).fetchall()
        )
