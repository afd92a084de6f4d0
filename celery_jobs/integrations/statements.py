"""What a SQL statement does to its transaction, as far as its text tells."""

import re
from itertools import count
from typing import Any

from celery_jobs import interruption

#: Puts dispatches, writes and savepoints in order, across all transactions.
tick = count(1).__next__

_START = r"(?:[\s(]|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
_READ = re.compile(
    _START + r"(?:select|show|set|reset|pragma|explain|describe|values|table|declare|fetch"
    r"|with(?!.*[()]" + _START + r"(?:insert|update|delete|merge)\b))\b",
    re.IGNORECASE | re.DOTALL,
)
_CONTROL = re.compile(
    _START + r"(?:(?P<begin>begin|start\s+transaction)\b"
    r"|(?:savepoint|save\s+transaction)\s+(?P<savepoint>[^\s;]+)"
    r"|release\s+(?:savepoint\s+)?(?P<release>[^\s;]+)"
    r"|rollback\s+(?:(?:work\s+|transaction\s+)?to\s+(?:savepoint\s+)?|transaction\s+)"
    r"(?P<rollback_to>[^\s;]+)"
    r"|(?P<rollback>rollback)\b)",
    re.IGNORECASE,
)


def only_reads(statement: str) -> bool:
    return statement.startswith("SELECT") or _READ.match(statement) is not None


def control(statement: str) -> tuple[str, str] | None:
    """`begin`, `savepoint`, `release`, `rollback_to` or `rollback`, with the savepoint's name."""
    found = _CONTROL.match(statement)
    if not (found and found.lastgroup):
        return None
    return found.lastgroup, found[found.lastgroup].strip('"`').lower()


def is_aborted(dbapi_connection: Any) -> bool:
    """PostgreSQL refuses every statement after one has failed, and takes COMMIT for ROLLBACK."""
    try:
        cursor = dbapi_connection.cursor()
        cursor.execute("SELECT 1")
        cursor.close()
    except Exception as error:
        interruption.reraise(error)
        return True
    return False
