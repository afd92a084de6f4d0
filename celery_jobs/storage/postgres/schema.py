"""Makes and migrates the PostgreSQL schema, and notices when it has been replaced."""

import logging
import time
from typing import Any

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row

from celery_jobs.errors import ConfigurationError, Contention, QueueUnavailable
from celery_jobs.storage.full import CONTROL_TOPIC, LISTENERS
from celery_jobs.storage.postgres.connection import Connection
from celery_jobs.storage.sql import queries
from celery_jobs.storage.sql.values import EXPIRED_PER_WRITE

logger = logging.getLogger(__name__)
MIN_SERVER_VERSION = 13
#: The server gives up on a lock a little before the client would give up on the server.
LOCK_SHARE_OF_TIMEOUT = 0.8
TABLE_LOCK_SECONDS = 1.5
#: Time for the calls to a function that has just been replaced to reach the table.
SETTLE_SECONDS = 0.2


class Schema:
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.lock_timeout_ms = max(1, int(min(timeout, 86_400) * LOCK_SHARE_OF_TIMEOUT * 1000))
        #: Made up with the schema. None until a connection has seen it.
        self.identity: str | None = None
        self.needs_backfill = True
        self._table: str | None = None
        self._sql = queries.load(
            __package__,
            "schema.sql",
            schema=name,
            lock_timeout_ms=self.lock_timeout_ms,
            table_lock_timeout_ms=min(self.lock_timeout_ms, int(TABLE_LOCK_SECONDS * 1000)),
        )

    def ensure(self, connection: Connection) -> None:
        """If this raises, the caller closes the connection, which rolls the migration back."""
        _check_server(connection.info)
        try:
            while self._missing_versions(row := self._version_row(connection)):
                self._migrate(connection)
        except errors.InsufficientPrivilege as error:
            raise ConfigurationError(
                f"PostgreSQL: {error.diag.message_primary}; have an administrator run: "
                f"GRANT USAGE ON SCHEMA {self.name} TO {connection.info.user}; GRANT ALL ON ALL "
                f"TABLES IN SCHEMA {self.name} TO {connection.info.user}"
            ) from None
        except (psycopg.ProgrammingError, psycopg.IntegrityError) as error:
            if self.identity:  # It has worked before, so someone is restoring it.
                raise QueueUnavailable(f"The schema {self.name} is incomplete: {error}") from error
            raise ConfigurationError(
                f"PostgreSQL cannot make the tables in the schema {self.name}: "
                f"{error.diag.message_primary}; name another with ?schema="
            ) from None
        assert row
        if self._table and (row["identity"], row["table"]) != (self.identity, self._table):
            logger.warning(
                "The PostgreSQL schema %s was dropped, replaced or restored; going on with the "
                "new one",
                self.name,
            )
        self.identity, self._table = row["identity"], row["table"]
        self.needs_backfill = row["backfill_below"] is not None

    def identity_seen_by(self, connection: psycopg.Connection[Any]) -> str | None:
        cursor = psycopg.Cursor(connection, row_factory=tuple_row)
        [(_, has_tables)] = cursor.execute(self._sql["inspect"]).fetchall()
        rows = cursor.execute(self._sql["identity"]).fetchall() if has_tables else []
        return next((identity for (identity,) in rows), None)

    def _version_row(self, connection: Connection) -> dict[str, Any] | None:
        [(_, has_tables)] = connection.execute(self._sql["inspect"]).fetchall()
        if not has_tables:
            return None
        for (row,) in connection.execute(self._sql["version"]).fetchall():
            return dict(row)
        raise QueueUnavailable(f"The schema {self.name} has no version; is it being restored?")

    def _missing_versions(self, row: dict[str, Any] | None) -> range:
        return queries.missing_versions(row, f"The PostgreSQL schema {self.name}")

    def _migrate(self, connection: Connection) -> None:
        """Run one transaction of the migration. None of them reads or writes every job."""
        row = None
        try:
            connection.execute(self._sql["begin"])
            # Asked again: another process may have won the race for the lock.
            row = self._version_row(connection)
            if self._missing_versions(row):
                self._run_next_scripts(connection, is_new=row is None)
            connection.execute("COMMIT")
        except errors.LockNotAvailable as error:
            raise Contention(
                f"The PostgreSQL schema {self.name} cannot be migrated while another transaction, "
                "such as a backup, has its tables open; try again when that has ended"
            ) from error
        except errors.InsufficientPrivilege as error:
            fix = f"have an administrator run: CREATE SCHEMA {self.name} AUTHORIZATION "
            fix += connection.info.user
            if row:
                fix = (
                    f"the schema {self.name} must be migrated, so run `celery jobs doctor` once "
                    "with the role that owns its tables in the storage URL"
                )
            raise ConfigurationError(f"PostgreSQL: {error.diag.message_primary}; {fix}") from None

    def _run_next_scripts(self, connection: Connection, is_new: bool) -> None:
        scripts = _scripts(self.name)
        last_step = ["functions_2", "counters_2", "version_2"]
        if is_new:
            [(has_schema, _)] = connection.execute(self._sql["inspect"]).fetchall()
            if not has_schema:
                connection.execute(self._sql["create_schema"])
            names = ["version_1", "prepare_2", *last_step]
        else:
            connection.execute(self._sql["act_as_owner"])
            [(is_prepared,)] = connection.execute(self._sql["is_prepared_for_2"]).fetchall()
            names = last_step if is_prepared else ["prepare_2"]
            if is_prepared:
                time.sleep(SETTLE_SECONDS)
        for name in names:
            connection.execute(scripts[name])


def _scripts(schema: str) -> dict[str, str]:
    return queries.load(
        __package__,
        "version_1.sql",
        "version_2.sql",
        "functions.sql",
        "counters.sql",
        control_topic=CONTROL_TOPIC,
        listeners=LISTENERS,
        schema=schema,
        expired_per_write=EXPIRED_PER_WRITE,
        **queries.load(__package__, "fragments.sql", "claim.sql", schema=schema),
    )


def _check_server(info: psycopg.ConnectionInfo) -> None:
    if (version := info.server_version // 10_000) < MIN_SERVER_VERSION:
        raise ConfigurationError(f"This PostgreSQL is {version}; use {MIN_SERVER_VERSION} or later")
    if (encoding := info.parameter_status("server_encoding")) not in ("UTF8", None):
        raise ConfigurationError(
            f"This database is in {encoding}, which cannot hold every name; use one in UTF8"
        )
