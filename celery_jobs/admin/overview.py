"""The state of the whole system: queues, workers, recent figures and batches."""

import json
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import Any

from celery_jobs.admin.display import iso
from celery_jobs.admin.selection import STATES, full_storage
from celery_jobs.broker import backlog
from celery_jobs.flow import batches, membership
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.worker import heartbeat, stats

NO_WORKER = "no worker serves this queue"


def instant(seconds: float) -> str | None:
    return iso(datetime.fromtimestamp(seconds, UTC))


def workers(runtime: Runtime) -> list[dict[str, Any]]:
    return [
        worker | {name: instant(worker[name]) for name in ("started_at", "seen_at")}
        for worker in heartbeat.workers(full_storage(runtime))
    ]


def queues(runtime: Runtime) -> list[dict[str, Any]]:
    """Return a row of counts for each queue. Messages in a stock broker count as ready."""
    storage = full_storage(runtime)
    now, paused, fleet = storage.snapshot(()).now, storage.paused(), heartbeat.workers(storage)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    oldest: dict[str, float] = {}
    for count in storage.queue_counts():
        counts[count.queue][count.state] += count.jobs
        if count.state != "running" and count.since <= now:
            oldest[count.queue] = max(oldest.get(count.queue, 0), round(now - count.since, 3))
    for group in storage.failure_groups():
        counts[group.queue]["failed"] += group.jobs
    served = Counter(queue for worker in fleet for queue in worker["queues"])
    names = sorted({*counts, *paused, *served, *runtime.known_queues()})
    if runtime.broker is not Broker.STORAGE:
        for queue, jobs in backlog.counts(runtime, names).items():
            counts[queue]["ready"] += jobs
    rows = [
        {
            "queue": name,
            **{state: counts[name][state] for state in (*STATES, "failed")},
            "oldest_seconds": oldest.get(name),
            "workers": served[name],
            "paused": name in paused,
        }
        for name in names
    ]
    return [row | {"waiting_because": _reasons(row)} for row in rows]


def _reasons(queue: dict[str, Any]) -> list[str]:
    due, idle = queue["oldest_seconds"] is not None or queue["ready"], not queue["workers"]
    reasons = {
        "paused": queue["paused"],
        NO_WORKER: due and idle,
        "its workers are busy": queue["ready"] and not (idle or queue["paused"]),
        "held by a throttle, concurrency limit or gate": queue["blocked"],
        "delayed, or waiting to be retried": queue["scheduled"],
    }
    return [reason for reason, holds in reasons.items() if holds]


def totals(runtime: Runtime) -> dict[str, dict[str, float]]:
    return stats.totals(full_storage(runtime))


def timeline(runtime: Runtime, minutes: int, points: int = 60) -> list[dict[str, Any]]:
    """The figures of all queues in equal stretches of time, oldest first."""
    now, step = time.time() // 60 * 60, max(1, minutes // points)
    starts = [now - 60 * back for back in reversed(range(step * points))]
    values = full_storage(runtime).get_values([stats.minute_name(start) for start in starts])
    rows = []
    for first in range(0, len(starts), step):
        sums: defaultdict[str, float] = defaultdict(int)
        for value in filter(None, values[first : first + step]):
            for figures in json.loads(value).values():
                for name, amount in zip(stats.FIGURES, figures, strict=False):
                    sums[name] += amount
        wait = sums["waited_seconds"] / sums["claimed"] if sums["claimed"] else 0
        ended = {name: sums[name] for name in ("completed", "retried", "failed")}
        rows.append({"time": instant(starts[first]), **ended, "wait_seconds": round(wait, 3)})
    return rows


def recent_batches(runtime: Runtime, limit: int, hours: int = 48) -> list[dict[str, Any]]:
    """Return up to `limit` batches that were made in the last `hours`, newest first."""
    storage = full_storage(runtime)
    ids: list[str] = []
    for back in range(hours):
        if len(ids) < limit:
            ids += sorted(storage.members(batches.index_name(time.time() - 3600 * back)))
    ids = ids[: max(limit, 2000)]
    values = storage.get_values(list(map(membership.key_of, ids)))
    found = [
        batches.BatchStatus.of(runtime, id, value)
        for id, value in zip(ids, values, strict=True)
        if value
    ]
    names = ("id", "name", *membership.COUNTS, "pending", "progress", "cancelled")
    return [
        {name: getattr(one, name) for name in names}
        | {"created_at": iso(one.created_at), "finished_at": iso(one.finished_at)}
        for one in sorted(found, key=lambda one: one.created_at, reverse=True)[:limit]
    ]
