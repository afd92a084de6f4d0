"""Times one job with each kind of argument, from `dispatch` through `process()`."""

import dataclasses
import json
import time
from decimal import Decimal

from benchmarks.systems.celery_app import app, jobs
from celery_jobs import Job

ROWS = 10_000


@dataclasses.dataclass
class Line:
    item: str
    price: Decimal


def lines(count):
    return [Line(f"item {n}", Decimal(n)) for n in range(count)]


def rows(count):
    return [{"id": n, "total": n * 2} for n in range(count)]


def measure():
    def take_rows(value: list[dict[str, int]]): ...

    def take_lines(value: list[Line]): ...

    for kind, work, make in (("dicts", take_rows, rows), ("dataclasses", take_lines, lines)):
        for typed in (False, True):
            task = app.task(base=Job, typed=typed, name=f"{kind} {typed}", ignore_result=True)(work)
            for count, times in ((1, 500), (ROWS, 5)):
                row, value = f"{kind}, {'typed' if typed else 'base=Job'}", make(count)
                began = time.perf_counter()
                for _ in range(times):
                    task.delay(value)
                sent = time.perf_counter()
                if jobs.process(times) != times:
                    raise RuntimeError(f"{row}: not every job ran")
                yield row, f"send {count:,}", (sent - began) / times * 1000
                yield row, f"run {count:,}", (time.perf_counter() - sent) / times * 1000


if __name__ == "__main__":
    print(json.dumps(list(measure())))
