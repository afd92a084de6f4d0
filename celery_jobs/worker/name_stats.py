"""For each job name and hour: how its attempts ended, and how long they ran and had waited.

Durations are counted in buckets that grow by 9% each, so that workers can add theirs together.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from celery_jobs.storage import FullStorage
from celery_jobs.storage.counters import Increment

KEEP_SECONDS = 26 * 3600
BUCKETS_PER_DOUBLING, SHORTEST_SECONDS = 8, 1e-4
#: The figures that are quantiles, each with its durations' prefix and its share.
QUANTILES = {
    "run_median": ("r", 0.5),
    "run_p95": ("r", 0.95),
    "wait_median": ("w", 0.5),
    "wait_p95": ("w", 0.95),
}
_ENDINGS = ("completed", "retried", "failed")


def _index_name(hour: int) -> str:
    return f"stats:names:{hour}"


def _value_name(hour: int, name: str) -> str:
    return f"stats:name:{hour}:{name}"


def count(counts: Counter[str], ending: str, ran: float | None, waited: float | None) -> None:
    counts[ending] += 1
    if ran is not None:
        counts[f"r{_bucket(ran)}"] += 1
    if waited is not None:
        counts[f"w{_bucket(waited)}"] += 1


def _bucket(seconds: float) -> int:
    return round(BUCKETS_PER_DOUBLING * math.log2(max(seconds, SHORTEST_SECONDS)))


def increments(by_name: Mapping[str, Counter[str]], now: float) -> list[Increment]:
    hour = int(now // 3600)
    amounts = {_value_name(hour, name): dict(counts) for name, counts in by_name.items()}
    amounts |= {_index_name(hour): dict.fromkeys(by_name, 1)} if by_name else {}
    return [Increment(name, fields, ttl=KEEP_SECONDS) for name, fields in amounts.items()]


def read(storage: FullStorage, since: float, now: float) -> list[dict[str, Any]]:
    """A row for each name, the busiest first. It covers the whole of each hour that it touches."""
    hours = range(int(since // 3600), int(now // 3600) + 1)
    indexes = zip(hours, storage.get_values(list(map(_index_name, hours))), strict=True)
    wanted = [(hour, name) for hour, index in indexes for name in json.loads(index or "{}")]
    values = storage.get_values([_value_name(*pair) for pair in wanted]) if wanted else []
    by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (_, name), value in zip(wanted, values, strict=True):
        if value:
            by_name[name].update(json.loads(value))
    rows = [_row(name, counts) for name, counts in sorted(by_name.items())]
    return sorted(rows, key=lambda row: -row["attempts"])


def _row(name: str, counts: Counter[str]) -> dict[str, Any]:
    endings = {ending: int(counts.pop(ending, 0)) for ending in _ENDINGS}
    attempts = sum(endings.values())
    return {
        "name": name,
        "attempts": attempts,
        **endings,
        "failure_rate": (attempts - endings["completed"]) / attempts,
        **{figure: _quantile(counts, *how) for figure, how in QUANTILES.items()},
    }


def _quantile(counts: Counter[str], prefix: str, share: float) -> float | None:
    buckets = sorted((int(field[1:]), n) for field, n in counts.items() if field[0] == prefix)
    wanted = share * sum(n for _, n in buckets)
    for bucket, n in buckets:
        if (wanted := wanted - n) <= 0:
            return float(f"{2 ** (bucket / BUCKETS_PER_DOUBLING):.3g}")
    return None
