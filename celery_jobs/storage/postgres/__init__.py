"""Jobs in a schema of their own in PostgreSQL."""

import re

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.postgres.storage import PostgresStorage

__all__ = ["PostgresStorage", "from_url"]


def from_url(url: str, timeout: float, options: object) -> PostgresStorage:
    address, _, query = url.partition("://")[2].partition("?")
    parameters = query.split("&") if query else []
    schema = next((p[7:] for p in parameters if p.startswith("schema=")), "celery_jobs")
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,49}", schema):
        raise ConfigurationError("schema= takes up to 50 lower-case letters, digits or underscores")
    others = "&".join(p for p in parameters if not p.startswith("schema="))
    conninfo = f"postgresql://{address}?{others}".removesuffix("?")
    try:
        # libpq would take the rest of a password with a bare @ or / for the host, and quote it.
        parsed = conninfo_to_dict(conninfo)
        valid = "@" not in f"{parsed.get('host')}{parsed.get('dbname')}"
        valid &= bool(re.fullmatch(r"[\d,]*", str(parsed.get("port") or "")))
    except ProgrammingError:
        valid = False
    if not valid:
        raise ConfigurationError(
            "The PostgreSQL URL cannot be read; write postgresql://user:password@host:5432/name, "
            "with libpq's options after ?, and %-escape any @ / ? or % in the password"
        )
    return PostgresStorage(conninfo, schema, timeout)
