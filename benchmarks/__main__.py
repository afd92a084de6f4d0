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

#: Row, column, the row and column that it is compared with, and the target for the ratio.
DRAIN, ONE, MANY = "drain /s", "send one /s", "send many /s"
TARGETS = [
    ("Pool, SQLite", DRAIN, "Huey, SQLite", DRAIN, 5),
    ("Pool, Redis", DRAIN, "Taskiq, Redis", DRAIN, 2),
    ("Pool, PostgreSQL", DRAIN, "PgQueuer, PostgreSQL", DRAIN, 1.5),
    *((f"prefork, {name}", DRAIN, "Celery, Redis", DRAIN, 2) for name in stage.STORAGES),
    ("Jobs beside Redis", DRAIN, "Celery, Redis", DRAIN, 2),
    ("Jobs beside RabbitMQ", DRAIN, "Celery, RabbitMQ", DRAIN, 0.8),
    *(
        (f"plain tasks beside {n}", DRAIN, f"Celery, {n}", DRAIN, 0.9)
        for n in ("Redis", "RabbitMQ")
    ),
    *((f"prefork, {name}", ONE, f"bare write, {name}", ONE, 0.6) for name in stage.STORAGES),
    *((f"prefork, {name}", ONE, "Celery, Redis", ONE, 2) for name in stage.STORAGES),
    *((f"Pool, {name}", MANY, "Celery, Redis", ONE, 10) for name in stage.STORAGES),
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


def ratios(found):
    for row, column, other, its_column, target in TARGETS:
        if (ours := found.get((row, column))) and (theirs := found.get((other, its_column))):
            ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
            verdict = "met" if ratio >= target else "**missed**"
            yield [
                f"{row}: {column[:-3]}",
                f"{other}: {its_column[:-3]}",
                f"{ratio:.2f}x",
                f"{target}x",
                verdict,
            ]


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
        print(
            table(
                [name, *columns], [[r, *(cell(found.get((r, c))) for c in columns)] for r in rows]
            ),
            flush=True,
        )
        if name == "peers":
            print(
                table(["Measure", "Against", "Ratio", "Target", ""], list(ratios(found))),
                flush=True,
            )
            if options.chart:
                chart.draw({r: found[r, DRAIN] for r in rows if (r, DRAIN) in found}, options.chart)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    with stage.lasting:
        main()
