"""Lays the overview's bar charts out. Positions and sizes are percentages of the plot."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celery_jobs.admin import display

_DURATION_STEPS = (1, 2, 4, 10, 20, 60, 120, 240, 600, 1200, 3600, 7200, 14_400, 43_200, 86_400)


class Bar(NamedTuple):
    #: From the bottom up: each figure's name, and the top and the height of its part.
    parts: list[tuple[str, float, float]]
    #: Its time and values, in words.
    text: str


class Chart(NamedTuple):
    title: str
    headline: str
    figures: Sequence[str]
    bars: list[Bar]
    #: The labels of the two axes: from the top down, and from left to right.
    levels: list[str]
    times: list[str]


def of(timeline: list[dict[str, Any]], hours: int) -> list[Chart]:
    total = {
        name: sum(row[name] for row in timeline) for name in ("completed", "failed", "retried")
    }
    number, per = "{:,.0f}".format, "minute" if hours == 1 else f"{hours} minutes"
    latest = next(
        (row["wait_seconds"] for row in timeline[:-3:-1] if row["wait_seconds"] is not None), None
    )
    return [
        _chart(
            f"Completed per {per}",
            f"{total['completed']:,} completed",
            timeline,
            hours,
            ["completed"],
            number,
        ),
        _chart(
            f"Failures per {per}",
            f"{total['failed']:,} failed, {total['retried']:,} retried",
            timeline,
            hours,
            ["failed", "retried"],
            number,
        ),
        _chart(
            "Mean wait",
            "no job taken lately" if latest is None else f"{display.duration(latest)} lately",
            timeline,
            hours,
            ["wait_seconds"],
            display.duration,
        ),
    ]


def _chart(
    title: str,
    headline: str,
    rows: list[dict[str, Any]],
    hours: int,
    figures: list[str],
    write: Callable[[float], str],
) -> Chart:
    is_duration = write is display.duration
    top = _round_up(max(sum(row[name] or 0 for name in figures) for row in rows), is_duration)
    bars = []
    for row in rows:
        parts, level = [], 100.0
        for name in filter(row.get, figures):
            level -= (height := max(1.0, 100 * row[name] / top))
            parts.append((name, round(max(0.0, level), 2), round(height, 2)))
        if is_duration:
            values = write(row[figures[0]]) or "no job taken"
        else:
            values = ", ".join(f"{write(row[name])} {name}" for name in figures)
        bars.append(Bar(parts, f"{row['time'][11:16]} UTC: {values}"))
    times = [f"{display.duration(hours * seconds)} ago" for seconds in (3600, 1800)]
    return Chart(title, headline, figures, bars, [write(top), write(top / 2), "0"], [*times, "now"])


def _round_up(peak: float, is_duration: bool) -> float:
    """A round number for the top of an axis, whose half is round too."""
    if is_duration and peak > 1:
        return next(
            (step for step in _DURATION_STEPS if step >= peak), math.ceil(peak / 172_800) * 172_800
        )
    peak = max(peak, 0.002 if is_duration else 2)
    unit: float = 10 ** math.floor(math.log10(peak))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= peak)
