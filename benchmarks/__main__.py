"""Measures this library beside its peers, and prints Markdown tables.

Each run takes every system in turn, so that a machine's drift touches them alike.
"""

import argparse
import re
import signal
import statistics
import sys
from collections import defaultdict

from benchmarks import chart, stage
from benchmarks.scenarios import SCENARIOS

AGAINST_CELERY = [(f"Pool, {storage}", "Celery, Redis") for storage in stage.STORAGES]
AGAINST_PEERS = [
    ("Pool, SQLite", "Huey, SQLite"),
    ("Pool, Redis", "ArdiQ, Redis"),
    ("Pool, Redis", "Taskiq, Redis"),
    ("Pool, Redis", "Celery, Redis"),
    ("Pool, PostgreSQL", "PgQueuer, PostgreSQL"),
    ("Pool, PostgreSQL", "PgQueuer, PostgreSQL, new table"),
    ("prefork, Redis", "Celery, Redis"),
    *((f"Jobs beside {name}", f"Celery, {name}") for name in ("Redis", "RabbitMQ")),
    *((f"plain tasks beside {name}", f"Celery, {name}") for name in ("Redis", "RabbitMQ")),
]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def cell(figures):
    if not figures:
        return ""
    median = statistics.median(figures)
    spread = (
        f" ±{(max(figures) - min(figures)) / 2 / median:.0%}" if len(figures) > 1 and median else ""
    )
    return number(median) + spread


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]) + "\n"


def ratio(ours, theirs):
    """The median of each run's own ratio."""
    if not (ours and theirs):
        return ""
    return f"{statistics.median(a / b for a, b in zip(ours, theirs, strict=True)):.2f}x"


def ratios(scenario, found, columns):
    is_everyday = scenario in ("everyday", "integrations", "canvas")
    for row, other in AGAINST_CELERY if is_everyday else AGAINST_PEERS:
        cells = [ratio(found.get((row, c)), found.get((other, c))) for c in columns]
        if any(cells):
            yield [f"**{row}** against {other}", *cells]


def main():
    parser = argparse.ArgumentParser("./run bench", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="scenario", help=", ".join(SCENARIOS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the systems to run")
    parser.add_argument("--chart", help="where to write the drain rates, as SVG")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario {', '.join(unknown)}")
    for name in options.scenarios or SCENARIOS:
        found = defaultdict(list)
        for _ in range(options.runs):
            for row, column, figure in SCENARIOS[name](re.compile(options.only).search):
                found[row, column].append(figure)
                print(f"{row}: {column}: {number(figure)}", file=sys.stderr, flush=True)
        rows, columns = (list(dict.fromkeys(key[n] for key in found)) for n in (0, 1))
        figures = [[r, *(cell(found.get((r, c))) for c in columns)] for r in rows]
        print(table([name, *columns], [*figures, *ratios(name, found, columns)]), flush=True)
        if name == "peers" and options.chart:
            chart.draw({row: found[row, "drain /s"] for row in rows}, options.chart)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    with stage.lasting:
        main()
