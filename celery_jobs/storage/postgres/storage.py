"""The PostgreSQL storage.

Each transaction goes to the server as one message. So it takes one round trip, a client that
freezes holds no lock, and a transaction pooler has nothing to keep between messages.
"""

import copy
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.storage.base import Watcher, interleave, new_token
from celery_jobs.storage.postgres.pool import Connection, Pool
from celery_jobs.storage.records import CLAIM_BYTES, Claim, ClaimRequest, NewJob, Outcome, Record
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.queries import Statement
from celery_jobs.storage.sql.storage import (
    WAKING,
    Conflict,
    SQLStorage,
    Written,
    to_record,
    transitions,
)

T = TypeVar("T")
CONFLICT = "JB001"
MIN_SERVER_VERSION = 13
_ROLLED_BACK = (errors.TransactionRollback, errors.DeadlockDetected, errors.SerializationFailure)
_NOW = "date_part('epoch', statement_timestamp())"
#: Reads that a busy worker makes, and whose plan does not depend on their values.
_PREPARED = ("next_due", "paused")
_KEYS_IN = re.compile(r"\bkey IN \((\n.*?\n)\)", re.DOTALL)
_VIEWS = "jobs jobs_by_id due_jobs lined_jobs failed_jobs grouped_jobs prunable_jobs cancelled_jobs"


def _statements(schema: str) -> dict[str, str]:
    loaded = queries.load(__package__, "queries.sql", schema=schema) | queries.load(
        queries.__package__,
        "shared.sql",
        values=f"{schema}.vals",
        least="least",
        text_length="octet_length",
        skip_locked="FOR UPDATE SKIP LOCKED",
        **{name: f"{schema}.{name}" for name in ("members", "notices", "paused")},
        **dict.fromkeys(_VIEWS.split(), f"{schema}.jobs"),
    )
    # As a join, the planner may read the whole table to find these few keys.
    loaded = {name: _KEYS_IN.sub(r"key = ANY (ARRAY(\1))", sql) for name, sql in loaded.items()}
    for name in WAKING:
        loaded[name] = loaded[name].replace(
            "RETURNING queue", f"RETURNING pg_notify('{schema}', queue)"
        )
    return {
        name: re.sub(r"(?<!:):(\w+)", r"%(\1)s", sql.replace(":now", _NOW))
        for name, sql in loaded.items()
    }


class PostgresStorage(SQLStorage):
    def __init__(self, conninfo: str, schema: str = "celery_jobs", timeout: float = 5.0) -> None:
        self.schema = schema
        self._sql = _statements(schema)
        self._schema_sql = queries.load(__package__, "schema.sql", schema=schema)
        self._pool = Pool(conninfo, timeout, self._set_up)
        self._identity: str | None = None
        self._direct = False
        self._borrowed: psycopg.Connection[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pool.conninfo, self.schema, self._pool.timeout)

    def _set_up(self, connection: Connection) -> None:
        if not self._identity:
            _check_server(connection.info)
            self._migrate(connection)
        self._direct = connection.is_direct
        if connection.is_direct:
            connection.execute(self._sql["settings"], {"local": False})

    def _migrate(self, connection: Connection) -> None:
        try:
            if self._migrations(connection):
                with connection.transaction():
                    # Or the lock's winner would stay invisible, under another default level.
                    connection.execute(self._sql["isolation"])
                    connection.execute(self._schema_sql["lock"])
                    for script in self._migrations(connection):
                        connection.execute(script)
            self._identity = connection.execute(self._schema_sql["version"]).fetchall()[0][1]
        except errors.InsufficientPrivilege as error:
            raise ConfigurationError(
                f"PostgreSQL: {error}; have an administrator run: CREATE SCHEMA {self.schema} "
                f"AUTHORIZATION {connection.info.user}"
            ) from None
        except psycopg.ProgrammingError as error:
            raise ConfigurationError(
                f"PostgreSQL cannot make the tables in the schema {self.schema}: "
                f"{error.diag.message_primary}; name another with ?schema="
            ) from None

    def _migrations(self, connection: Connection) -> list[str]:
        sql = self._schema_sql
        has_schema, has_tables = connection.execute(sql["has_schema"]).fetchall()[0]
        version = connection.execute(sql["version"]).fetchall()[0][0] if has_tables else 0
        scripts = queries.migrations(sql, version, f"The PostgreSQL schema {self.schema}")
        return scripts if has_schema else [sql["create_schema"], *scripts]

    def within(self, connection: Any) -> "PostgresStorage":
        if not isinstance(connection, psycopg.Connection):
            raise ConfigurationError(
                f"connection= needs a blocking psycopg 3 connection, not {type(connection)}; "
                "use after_commit instead"
            )
        self.check()
        if getattr(connection, "_celery_jobs_identity", None) != self._identity:
            cursor = psycopg.Cursor(connection, row_factory=tuple_row)
            there = cursor.execute(self._schema_sql["has_schema"]).fetchall()[0][1]
            if (
                not there
                or cursor.execute(self._schema_sql["version"]).fetchall()[0][1] != self._identity
            ):
                raise ConfigurationError(
                    "connection= leads to another database than the job storage, where no worker "
                    "would find the job; use after_commit instead"
                )
            vars(connection)["_celery_jobs_identity"] = self._identity
        view = copy.copy(self)
        vars(view).update(vars(self), _borrowed=connection)
        return view

    def _use(self, work: Callable[[psycopg.Connection[Any]], T]) -> T:
        def until_no_deadlock(connection: psycopg.Connection[Any]) -> T:
            while True:
                try:
                    return work(connection)
                except psycopg.Error as error:
                    if error.sqlstate == CONFLICT:
                        raise Conflict from None
                    if self._borrowed or not isinstance(error, _ROLLED_BACK):
                        raise

        if self._borrowed:
            return until_no_deadlock(self._borrowed)
        return self._pool.use(until_no_deadlock)

    def _call(self, name: str, values: dict[str, Any]) -> list[Any]:
        """One of the busy statements, with its values sent apart from it."""

        def call(connection: psycopg.Connection[Any]) -> list[Any]:
            if isinstance(connection, Connection):
                return connection.call(self._sql[name], values)
            cursor = psycopg.Cursor(connection, row_factory=tuple_row)
            return cursor.execute(self._sql[name], values, prepare=False, binary=True).fetchall()

        return self._use(call)

    def push(self, jobs: Sequence[NewJob]) -> None:
        if any(job.line or job.prunable for job in jobs):
            super().push(jobs)
        elif jobs:
            self._call("push", _push_values(jobs))

    def finish_and_claim(self, outcomes: Sequence[Outcome], demand: ClaimRequest) -> list[Record]:
        if not (outcomes or demand.limit):
            return []
        values = {
            **demand._asdict(),
            "queues": "\n".join(demand.queues),
            "token": new_token(),
            "max_bytes": CLAIM_BYTES,
        }
        if any(o.action != "complete" or o.follow_ups or o.values for o in outcomes):
            turn = "turn", values | _claim_values([])
            rows = self._write([*transitions(outcomes), turn])[-1].rows
        else:
            rows = self._call("turn", values | _claim_values([o.claim for o in outcomes]))
        jobs = map(to_record, rows)
        by_queue: dict[str, list[tuple[int, Record]]] = {queue: [] for queue in demand.queues}
        for job in sorted(jobs, key=lambda job: (-job.priority, job.key)):
            by_queue[job.queue].append((job.priority, job))
        return interleave(by_queue.values(), demand.limit)

    def retry(self, jobs: Sequence[Record]) -> int:
        ordered = sorted(jobs)  # One locking order for everyone.
        rows, messages = [(j.key, j.failed_at) for j in ordered], [j.message for j in ordered]
        retried = sum(count for count, _ in self._call("retry_all", _packed(rows, messages)))
        return self._after_changing_failures(retried)

    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        if self._direct and len(statements) == 1 and statements[0][0] in _PREPARED:
            return [self._call(*statements[0])]
        return [rows for _, rows in self._write(statements, durable=True)]

    def _write(
        self, statements: Sequence[Statement], *, durable: bool = False, wake: Iterable[str] = ()
    ) -> list[Written]:
        after = [("notify", {"news": news})] if (news := list(wake)) else []

        def run(connection: psycopg.Connection[Any]) -> list[Written]:
            before: list[Statement] = []
            if isinstance(connection, Connection):  # On a caller's, settings would last too long.
                if not connection.is_direct:
                    before += [("isolation", {}), ("settings", {"local": True})]
                before += [] if durable else [("unsynced", {})]
            script = [*before, *statements, *after]
            cursor = psycopg.ClientCursor(connection, row_factory=tuple_row)
            text = ";\n".join(cursor.mogrify(self._sql[n], _values(n, v)) for n, v in script)
            guarded = self._borrowed and statements[0][0] == "expect"
            with connection.transaction() if guarded else nullcontext():  # A savepoint.
                cursor.execute(text)
                results = []
                for _ in script:
                    rows = cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
                    results.append(Written(cursor.rowcount, rows))
                    cursor.nextset()
            return results[len(before) :][: len(statements)]

        return self._use(run) if statements else []

    def watch(self) -> Watcher | None:
        connection = self._pool.connect(time.monotonic() + self._pool.timeout)
        try:
            if connection.is_direct:  # Or the LISTEN would stay on some shared connection.
                connection.execute(self._sql["listen"])
                return _Listener(connection)
        except psycopg.Error as error:
            if isinstance(error, psycopg.OperationalError):
                connection.close()
                raise QueueUnavailable(f"PostgreSQL is unavailable: {error}") from error
        connection.close()
        return None

    def warnings(self) -> list[str]:
        return [
            f"{name} is off, so a crash of PostgreSQL can lose dispatched jobs; turn it on"
            for (name,) in self._read("durability")
        ]

    def check(self) -> None:
        if not self._identity:
            self._pool.use(lambda connection: None)

    def close(self) -> None:
        self._pool.close()


def _check_server(info: psycopg.ConnectionInfo) -> None:
    if (version := info.server_version // 10_000) < MIN_SERVER_VERSION:
        raise ConfigurationError(f"This PostgreSQL is {version}; use {MIN_SERVER_VERSION} or later")
    if (encoding := info.parameter_status("server_encoding")) not in ("UTF8", None):
        raise ConfigurationError(
            f"This database is in {encoding}, which cannot hold every name; use one in UTF8"
        )


def _packed(rows: Iterable[tuple[Any, ...]], messages: list[bytes]) -> dict[str, Any]:
    """Each row ends with where its message is. psycopg is slow to write an array."""
    sizes = list(map(len, messages))
    places = zip(rows, accumulate(sizes, initial=1), sizes, strict=False)
    jobs = msgspec.json.encode([(*row, start, size) for row, start, size in places])
    return {"jobs": jobs.decode(), "messages": b"".join(messages)}


def _push_values(jobs: Sequence[NewJob]) -> dict[str, Any]:
    news = "\n".join({job.queue for job in jobs if job.state != "failed"})
    rows = [(*job[:4], *job[5:13]) for job in jobs]
    return {**_packed(rows, [job.message for job in jobs]), "news": news}


def _claim_values(claims: Sequence[Claim]) -> dict[str, Any]:
    # As text, because psycopg would pick the narrowest integer type that fits.
    keys = ",".join([str(claim.key) for claim in claims])
    return {"keys": f"{{{keys}}}", "tokens": ",".join([claim.token for claim in claims])}


def _values(name: str, values: dict[str, Any]) -> dict[str, Any]:
    if name in ("push", "push_if_held"):
        return values | _push_values(values["jobs"])
    if name == "complete":
        return _claim_values(values["claims"])
    if name == "expect":
        seen = {"names": list(values["values"]), "seen": list(values["values"].values())}
        return seen | _claim_values(values["claims"])
    return values


class _Listener(Watcher):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def drain(self) -> set[str]:
        server = self._connection.pgconn
        try:
            server.consume_input()
        except psycopg.OperationalError as error:
            raise QueueUnavailable(f"PostgreSQL has hung up: {error}") from error
        return {notice.extra.decode() for notice in iter(server.notifies, None)}

    def close(self) -> None:
        self._connection.close()
