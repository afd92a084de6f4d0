"""Keeps a plan in the storage until it is confirmed, and answers a repeat as it did the first."""

import json
import secrets
import time
import zlib
from collections.abc import Callable

import msgspec

from celery_jobs import parsing
from celery_jobs.admin.plans import Plan, Report
from celery_jobs.errors import Contention, JobNotFound
from celery_jobs.storage import Change, FullStorage

KEEP_SECONDS = 3600
#: How long a repeat waits for the first to end. After the second, the first counts as dead.
WAIT_SECONDS, DEAD_SECONDS = 20, 120
_UNDER_WAY = b"{}"


def save(storage: FullStorage, plan: Plan) -> str:
    """Return the token that confirms it."""
    token, data = secrets.token_hex(12), zlib.compress(msgspec.json.encode(plan), 1)
    storage.set_value(f"plan:{token}", data, KEEP_SECONDS)
    return token


def load(storage: FullStorage, token: str, action: str) -> Plan:
    [data] = storage.get_values([f"plan:{parsing.label('plan', token)}"])
    if not data or (plan := msgspec.json.decode(zlib.decompress(data), type=Plan)).action != action:
        raise JobNotFound(f"This is no plan to {action}, or is over an hour old; ask again")
    return plan


def once(storage: FullStorage, token: str, act: Callable[[], Report]) -> Report:
    """Call `act`, unless that has been done under this token. Return its report in either case."""
    name = f"report:{parsing.label('The token', token)}"
    deadline = time.monotonic() + WAIT_SECONDS
    while not storage.commit(Change({name: None}, values={name: (_UNDER_WAY, DEAD_SECONDS)})):
        [value] = storage.get_values([name])
        if report := json.loads(value or _UNDER_WAY):
            return dict(report)
        if time.monotonic() > deadline:
            raise Contention("This has been confirmed already, and is still being carried out")
        time.sleep(0.1)
    try:
        report = act()
    except Exception:
        storage.delete_value(name)
        raise
    storage.set_value(name, json.dumps(report).encode(), KEEP_SECONDS)
    return dict(report)
