"""Loaded into senders and workers: changes what passes through the storage interface.

Refused writes and dropped wake-ups are faults that the library must survive. A sabotage breaks a
guarantee, which the checker must then report.
"""

import dataclasses
import json
import os
import random
from pathlib import Path
from types import MethodType

from celery_jobs.errors import StorageRefused
from celery_jobs.storage import Watcher
from celery_jobs.storage.postgres import PostgresStorage
from celery_jobs.storage.redis import RedisStorage
from celery_jobs.storage.sqlite import SQLiteStorage
from tests.faults.load import LARGE_RESULT

SABOTAGES = ("lose", "repeat", "leak", "double", "strand")


def wrap(method, wrapper):
    """Send each storage's calls of `method` to `wrapper(original, *arguments)`."""

    def around(function):
        return lambda self, *args, **kwargs: wrapper(MethodType(function, self), *args, **kwargs)

    for cls in (SQLiteStorage, PostgresStorage, RedisStorage):
        setattr(cls, method, around(getattr(cls, method)))


def filter_outcomes(change):
    """Pass each outcome through `change`, by whichever method it reaches the storage."""

    def finish(original, outcomes, *rest):
        return original([change(outcome) for outcome in outcomes], *rest)

    wrap("finish", finish)
    wrap("finish_and_claim", finish)
    filter_changes(lambda one: {"outcomes": [change(outcome) for outcome in one.outcomes]})


def filter_changes(fields):
    """Commit each change with the fields that `fields(change)` returns replaced."""

    def commit(original, change, take):
        return original(dataclasses.replace(change, **fields(change)), take)

    wrap("commit_and_take", commit)


def refuse_writes():
    """Refuse the outcome, the result or the next step of a job whose task id asks for that."""
    claims = set()

    def note_claims(original, *args):
        records = original(*args)
        claims.update(job.claim for job in records if job.id.startswith("refused-outcome"))
        return records

    def check_value(value):
        if "refused-result" in value.name and len(value.data or b"") >= len(LARGE_RESULT):
            raise StorageRefused(f"{value.name} is too large")
        return value

    def check_outcome(outcome):
        has_bad_step = any(job.id.startswith("refused-step") for job in outcome.follow_ups)
        if has_bad_step or (outcome.action == "complete" and outcome.claim in claims):
            raise StorageRefused("This outcome is malformed")
        for value in outcome.values:
            check_value(value)
        return outcome

    wrap("claim", note_claims)
    wrap("finish_and_claim", note_claims)
    wrap("set_result", lambda original, value: original(check_value(value)))
    filter_outcomes(check_outcome)


class LossyWatcher(Watcher):
    def __init__(self, watcher, is_dropping):
        self._watcher, self._is_dropping = watcher, is_dropping

    def fileno(self):
        return self._watcher.fileno()

    def drain(self):
        notified = self._watcher.drain()
        return set() if self._is_dropping() else notified

    def close(self):
        self._watcher.close()


def drop_wake_ups(is_dropping):
    wrap("watch", lambda original: (watcher := original()) and LossyWatcher(watcher, is_dropping))
    # Freeing a place wakes a job too. A place that is not freed still ends with its claim.
    lost = {"wakes": [], "frees": {}}
    filter_changes(lambda one: lost if (one.wakes or one.frees) and is_dropping() else {})


def release_some(outcome):
    if outcome.action == "complete" and random.random() < 0.05:
        return outcome._replace(action="release", follow_ups=(), values=())
    return outcome


def keep_unique_locks(change):
    values = change.values.items()
    return {"values": {k: v for k, v in values if not (k.startswith("unique:") and v[0] is None)}}


def store_follow_ups_again(original, outcomes, *rest):
    """In a write of their own, as a worker might that did not hear the reply to the first."""
    result = original(outcomes, *rest)
    if follow_ups := [job for outcome in outcomes for job in outcome.follow_ups]:
        original.__self__.push(follow_ups)
    return result


def sabotage(how):
    if how == "lose":
        wrap("push", lambda original, jobs: original(jobs[:19]))
    elif how == "repeat":
        filter_outcomes(release_some)
    elif how == "leak":
        filter_changes(keep_unique_locks)
    elif how == "double":
        wrap("finish", store_follow_ups_again)
        wrap("finish_and_claim", store_follow_ups_again)
    elif how == "strand":  # Then only a wake-up starts a blocked job.
        wrap("blocked_heads", lambda original, cursor, limit: (None, []))


if "SHOP_SETTINGS" in os.environ:
    log = json.loads(os.environ["SHOP_SETTINGS"])["shop_ledger"]
    drop_wake_ups(Path(f"{log}.no-wake-ups").exists)
    refuse_writes()
    sabotage(os.environ.get("SABOTAGE"))
