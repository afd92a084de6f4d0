"""One page of a listing. Where finding its jobs takes long, it is sent while they are found."""

import math
import time
from collections.abc import Iterator
from typing import Any

from celery_jobs import errors
from celery_jobs.admin import display
from celery_jobs.admin.selection import Found, Scan
from celery_jobs.entries import Entry
from celery_jobs.storage import Record

ROWS = 50
#: How long it looks, and counts the matches beyond its own, before anything is sent.
QUICK_SECONDS = 0.06
PROGRESS_SECONDS = 0.2
#: A page that took longer than this does not refresh itself.
LIVE_SECONDS = 1.0


class Page:
    def __init__(
        self, scan: Scan, found: Found[Record | Entry], number: int, total: int | None
    ) -> None:
        """`total` is the number of matches, if the storage's counts give it."""
        self.scan, self.number, self.total = scan, number, total
        self.matches, self.is_exhausted = 0, False
        #: Why the search broke off.
        self.problem: str | None = None
        self._found, self._began = found, time.monotonic()
        self._rows: list[dict[str, Any]] = []
        self._look(QUICK_SECONDS, counts_on=total is None)

    def _look(self, seconds: float, counts_on: bool = False) -> None:
        deadline, first = time.monotonic() + seconds, (self.number - 1) * ROWS
        for job in self._found:
            if job is None:
                if time.monotonic() > deadline:
                    return
                continue
            self.matches += 1
            if first < self.matches <= first + ROWS:
                self._rows.append(display.summary(job, self.scan.listing))
            if self.has_more and not counts_on:
                return
        self.is_exhausted, self.total = True, self.matches

    @property
    def has_more(self) -> bool:
        return self.matches > self.number * ROWS

    @property
    def is_complete(self) -> bool:
        return self.is_exhausted or self.has_more or self.problem is not None

    @property
    def pages(self) -> int | None:
        return None if self.total is None else max(1, math.ceil(self.total / ROWS))

    @property
    def is_live(self) -> bool:
        return time.monotonic() - self._began < LIVE_SECONDS

    def rows(self) -> Iterator[dict[str, Any] | None]:
        """Each job's summary, and None whenever there is progress to tell of."""
        while True:
            yield from self._rows
            self._rows = []
            if self.is_complete:
                return
            yield None
            try:
                self._look(PROGRESS_SECONDS)
            except errors.EXPLAINED as error:
                self.problem = str(error)
