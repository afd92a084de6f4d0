"""Prunes plain tasks' failures, at a cost that does not grow with their number.

Two rows among the values hold their count and their bytes. Whatever adds or prunes a failure
adjusts both in the same transaction. Rarer changes delete the rows, and the next pruning counts
afresh. The rows also expire, which corrects for writers that do not know of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.storage.records import Retention
from celery_jobs.storage.sql.queries import Statement, Written

RECOUNT_SECONDS = 60
FIRST_PAGE_ROWS = 8

_LOCK: Statement = ("lock_usage", {})
FORGET_USAGE: list[Statement] = [_LOCK, ("forget_usage", {})]


class _Oldest(NamedTuple):
    key: int
    failed_at: float
    age: float
    size: int
    #: Of all prunable failures; None until they have been counted.
    total_jobs: int | None
    total_bytes: int | None


def prune(
    retention: Retention,
    read: Callable[..., list[Any]],
    write: Callable[[Sequence[Statement]], Sequence[Written]],
) -> int:
    deleted, limit, counted = 0, FIRST_PAGE_ROWS, False
    while page := list(map(_Oldest._make, read("oldest_prunable", limit=limit))):
        jobs, size = page[0].total_jobs, page[0].total_bytes
        is_wrong = len(page) < limit and jobs != len(page)
        if jobs is None or size is None or (is_wrong and not counted):
            write([_LOCK, ("recount_usage", {"ttl": RECOUNT_SECONDS})])
            counted = True
            continue
        excess = 0
        for row in page:
            if retention.allows(jobs - excess, size) and row.age <= retention.seconds:
                break
            excess, size = excess + 1, size - row.size
        if excess:
            last = page[excess - 1]
            through = {"failed_at": last.failed_at, "key": last.key, "limit": excess}
            *_, pruned = write([_LOCK, ("subtract_usage", through), ("prune_oldest", through)])
            deleted += pruned.changed
        if excess < limit:
            break
        limit = min(limit * 4, STEP_ROWS)
    return deleted
