"""Sorts the driver's errors into the kinds that callers of a storage act on."""

import psycopg

from celery_jobs.errors import ConfigurationError, Contention, QueueUnavailable, StorageRefused

#: A deadlock, or a serialization failure.
ROLLED_BACK = ("40000", "40001", "40P01")
#: No such schema, table, function, column or type, or a prepared statement that no longer fits.
SCHEMA_IS_MISSING = ("3F000", "42P01", "42883", "42703", "42704", "0A000")
_LOCK_TIMEOUT, _NO_PRIVILEGE = "55P03", "42501"
#: Codes or their classes: the connection, a read-only or ended session, authorization, resources,
#: an object's state, an operator's intervention, the system, and damage.
_UNAVAILABLE = ("08", "25", "28", "3D", "40003", "53", "55", "57", "58", "F0", "XX")
#: libpq gives these no error code while connecting.
_REFUSED_LOGINS = (
    "authentication failed",
    "does not exist",
    "no password supplied",
    "no pg_hba.conf",
    "not permitted to log in",
    "permission denied for database",
    "invalid sslmode",
    "server does not support SSL",
)


_NO_ROOM = ("too many connections", "too many clients", "remaining connection slots")


class NoRoom(QueueUnavailable):
    """The server, the database or the role has all the connections that it may have."""


def translate(error: psycopg.Error) -> Exception:
    code, message = error.sqlstate or "", error.diag.message_primary or str(error)
    if code in (*ROLLED_BACK, _LOCK_TIMEOUT):
        return Contention(f"Another transaction holds a lock in PostgreSQL: {message}")
    if code == _NO_PRIVILEGE:
        return ConfigurationError(
            f"PostgreSQL: {message}; the storage URL's role must be able to read and write all of "
            "the schema"
        )
    is_unavailable = code.startswith(_UNAVAILABLE) and "memory alloc request" not in message
    # A schema that is still missing after a reconnection is being restored.
    if is_unavailable or code in SCHEMA_IS_MISSING:
        return QueueUnavailable(f"PostgreSQL is unavailable: {message}")
    if not code and isinstance(error, psycopg.OperationalError):
        return QueueUnavailable(f"PostgreSQL is unavailable: {message}")
    return StorageRefused(f"PostgreSQL refuses the request: {message}")


def translate_login(error: psycopg.OperationalError) -> Exception:
    if any(refusal in str(error) for refusal in _REFUSED_LOGINS):
        return ConfigurationError(f"PostgreSQL refuses the storage URL: {error}")
    if any(refusal in str(error) for refusal in _NO_ROOM):
        return NoRoom(
            f"PostgreSQL has no connection to spare: {error}; a worker needs one for each child "
            "and two more, so raise the limit, lower the concurrency, or use a pooler"
        )
    return QueueUnavailable(f"PostgreSQL is unavailable: {error}")


def leaves_session_intact(error: psycopg.Error) -> bool:
    return error.sqlstate in (_LOCK_TIMEOUT, *ROLLED_BACK)
