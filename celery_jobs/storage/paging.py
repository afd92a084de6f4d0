"""Long listings in flat memory, for any storage that can page through keys."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from celery_jobs.storage.records import Record, State

PAGE_ROWS = 500
PAGE_BYTES = 4 * 1024 * 1024
#: Long changes go in steps of this many jobs, so that dispatches get in between.
STEP_ROWS = 2000

Fetch = Callable[[list[int]], Iterable[Record]]


def by_size(rows: Iterable[Sequence[Any]], fetch: Fetch) -> Iterator[Record]:
    """Fetch the jobs of (key, size, …) rows in that order, a few megabytes at a time."""

    def fetched(keys: list[int]) -> Iterator[Record]:
        found = {job.key: job for job in fetch(keys)} if keys else {}
        return (found[key] for key in keys if key in found)

    keys, size = [], 0
    for key, message_size, *_ in rows:
        keys.append(key)
        size += message_size
        if size >= PAGE_BYTES or len(keys) == PAGE_ROWS:
            yield from fetched(keys)
            keys, size = [], 0
    yield from fetched(keys)


def list_pending(
    streams: Iterable[Iterable[Sequence[Any]]], states: Sequence[State], fetch: Fetch
) -> Iterator[Record]:
    """Merge streams of (key, size, priority) rows, each already in listing order."""

    def listing_order(row: Sequence[Any]) -> tuple[int, int]:
        key, _, priority = row
        return -priority, key

    merged = heapq.merge(*streams, key=listing_order)
    once = (row for row, _ in groupby(merged))  # A job that just fell due is in two streams.
    return (job for job in by_size(once, fetch) if job.state in states and not job.cancelled)
