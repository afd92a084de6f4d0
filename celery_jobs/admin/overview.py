"""The state of the whole system: queues, workers, recent figures and batches."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from celery_jobs.admin.display import iso
from celery_jobs.admin.selection import STATES, full_storage
from celery_jobs.broker import backlog
from celery_jobs.flow import batches, membership
from celery_jobs.listing import Listing
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage.records import FailureGroup
from celery_jobs.worker import name_stats, stats

NO_WORKER = "no worker serves this queue"
_WORKER_FIELDS = ("name", "queues", "pool", "concurrency", "processed")


def workers(runtime: Runtime, listing: Listing | None = None) -> list[dict[str, Any]]:
    """A lost worker is one that has fallen silent without shutting down."""
    listing = listing or Listing(runtime)
    fleet, claims = listing.fleet, {job.claim for job in listing.claimed[0]}
    rows = []
    for worker in sorted(fleet.workers, key=lambda one: (one.name, one.started_at)):
        calls = sum(not job.is_member and (job.key, job.token) in claims for job in worker.jobs)
        is_lost = fleet.is_lost(worker)
        rows.append(
            {name: getattr(worker, name) for name in _WORKER_FIELDS}
            | {"started_at": iso(worker.started_at), "seen_at": iso(worker.seen_at)}
            | {"running": 0 if is_lost else calls + len(worker.tasks), "lost": is_lost}
        )
    return rows


def queues(runtime: Runtime, listing: Listing | None = None) -> list[dict[str, Any]]:
    """Return a row of counts for each queue. Messages in a stock broker count as ready."""
    listing = listing or Listing(runtime)
    storage, fleet = full_storage(runtime), listing.fleet
    counts, due_since = _stored_counts(listing)
    served, paused = Counter(fleet.served_queues()), storage.paused()
    names = sorted({*counts, *paused, *served, *runtime.known_queues()})
    is_beside = runtime.broker is not Broker.STORAGE
    for queue, jobs in backlog.counts(runtime, names).items() if is_beside else ():
        counts[queue].update(ready=jobs, in_broker=jobs)
    rows = [
        {
            "queue": name,
            **{state: counts[name][state] for state in (*STATES, "failed", "in_broker")},
            "oldest_seconds": (
                round(max(0, fleet.now - min(due_since[name])), 3) if name in due_since else None
            ),
            "workers": served[name],
            "paused": name in paused,
        }
        for name in names
    ]
    return [row | {"waiting_because": _reasons(row, is_beside)} for row in rows]


def _stored_counts(listing: Listing) -> tuple[dict[str, Counter[str]], dict[str, list[float]]]:
    """By queue: the jobs in each state, and since when some of them have been due."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    due_since: defaultdict[str, list[float]] = defaultdict(list)
    for queue, state, jobs, since, overdue in listing.storage.queue_counts():
        if state != "running":
            counts[queue][state] += jobs - overdue
            counts[queue]["ready"] += overdue
            if overdue or (state != "scheduled" and since <= listing.fleet.now + 1):
                due_since[queue].append(since)
    started, unstarted = listing.claimed
    for job in [*started, *listing.fleet.tasks]:
        counts[job.queue]["running"] += 1
    for job in unstarted:
        counts[job.queue]["ready"] += 1
        due_since[job.queue].append(job.available_at)
    for group in listing.storage.failure_groups():
        counts[group.queue]["failed"] += group.jobs
    return counts, due_since


def _reasons(queue: dict[str, Any], is_beside: bool) -> list[str]:
    due, idle = queue["oldest_seconds"] is not None or queue["ready"], not queue["workers"]
    reasons = {
        "paused, but for plain tasks in the broker" if is_beside else "paused": queue["paused"],
        NO_WORKER: due and idle,
        "its workers are busy": queue["ready"] and not (idle or queue["paused"]),
        "held by a throttle, concurrency limit or gate": queue["blocked"],
        "delayed, or waiting to be retried": queue["scheduled"],
    }
    return [reason for reason, holds in reasons.items() if holds]


def by_name(runtime: Runtime, hours: int) -> tuple[str | None, list[dict[str, Any]]]:
    """Since when, which is the full hour before that many hours ago, and each name's figures."""
    storage = full_storage(runtime)
    since = ((now := storage.read_clock()) // 3600 - hours) * 3600
    return iso(since), name_stats.read(storage, since, now)


def failure_kinds(groups: Iterable[FailureGroup]) -> list[dict[str, Any]]:
    """Join the groups that differ only in their queue. The largest come first."""
    kinds: defaultdict[tuple[str, str], list[FailureGroup]] = defaultdict(list)
    for group in groups:
        kinds[group.name, group.error].append(group)
    rows = [
        {
            "name": name,
            "error": error,
            "queues": [group.queue for group in parts],
            "jobs": sum(group.jobs for group in parts),
            "first": iso(min(group.first for group in parts)),
            "latest": iso(max(group.latest for group in parts)),
        }
        for (name, error), parts in kinds.items()
    ]
    return sorted(rows, key=itemgetter("jobs"), reverse=True)


def totals(runtime: Runtime) -> dict[str, dict[str, float]]:
    return stats.totals(full_storage(runtime))


def timeline(runtime: Runtime, minutes: int, points: int = 60) -> list[dict[str, Any]]:
    """The figures of all queues in equal stretches of time, oldest first."""
    now, step = full_storage(runtime).read_clock() // 60 * 60, max(1, minutes // points)
    starts = [now - 60 * back for back in reversed(range(step * points))]
    values = full_storage(runtime).get_values([stats.minute_name(start) for start in starts])
    rows = []
    for first in range(0, len(starts), step):
        sums: defaultdict[str, float] = defaultdict(int)
        for value in filter(None, values[first : first + step]):
            for figures in json.loads(value).values():
                for name, amount in zip(stats.FIGURES, figures, strict=False):
                    sums[name] += amount
        wait = round(sums["waited_seconds"] / sums["claimed"], 3) if sums["claimed"] else None
        ended = {name: sums[name] for name in ("completed", "retried", "failed")}
        rows.append({"time": iso(starts[first]), **ended, "wait_seconds": wait})
    return rows


def recent_batches(runtime: Runtime, limit: int, hours: int = 48) -> list[dict[str, Any]]:
    """Return up to `limit` batches that were made in the last `hours`, newest first."""
    storage = full_storage(runtime)
    ids: list[str] = []
    for back in range(hours):
        if len(ids) < limit:
            ids += sorted(storage.members(batches.index_name(time.time() - 3600 * back)))
    return batches_of(runtime, ids[: max(limit, 2000)])[:limit]


def batches_of(runtime: Runtime, ids: list[str]) -> list[dict[str, Any]]:
    """Those of these batches that are still stored, newest first."""
    values = full_storage(runtime).get_values(list(map(membership.key_of, ids)))
    found = [
        batches.BatchStatus.of(runtime, id, value)
        for id, value in zip(ids, values, strict=True)
        if value
    ]
    names = ("id", "name", *membership.COUNTS, "pending", "progress", "cancelled")
    return [
        {name: getattr(one, name) for name in names}
        | {"created_at": iso(one.created_at), "finished_at": iso(one.finished_at)}
        for one in sorted(found, key=lambda one: one.created_at, reverse=True)
    ]
