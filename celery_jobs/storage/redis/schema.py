"""Brings a Redis up to this release's schema. The migrations are in lua/migrations.lua.

Two keys describe the schema. `schema_applied` is the last migration that has been completed.
`schema_version` is the oldest schema that a process must know: only a migration that older
processes cannot work with raises it.
"""

from celery_jobs.storage.base import check_version
from celery_jobs.storage.redis.scripts import run_script
from celery_jobs.storage.redis.server import Server

SCHEMA_VERSION = 2
#: Redis serves nobody else during a step.
STEP_JOBS = 1000
STEPS = 5


def migrate(server: Server) -> None:
    keys = (f"{server.prefix}schema_version", f"{server.prefix}schema_applied")
    required, applied = server.run("MGET", *keys)
    check_version(int(required or 1), SCHEMA_VERSION, "This Redis")
    # The first migration also writes `schema_version` where it is missing.
    for version in range(int((required and applied) or 1) + 1, SCHEMA_VERSION + 1):
        run_script(server, f"migrate_to_{version}", {})


def backfill(server: Server) -> bool:
    """Fill in the new fields of some older jobs. Return whether all of them are done."""
    return any(run_script(server, "backfill", {"limit": STEP_JOBS}) for _ in range(STEPS))
