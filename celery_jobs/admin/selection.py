"""Picks jobs by queue, name, error and age, and retries, deletes or cancels them all."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

from celery_jobs import attempt_errors, control, parsing
from celery_jobs.errors import ConfigurationError
from celery_jobs.replay import replay
from celery_jobs.runtime import Runtime
from celery_jobs.storage import FullStorage, Record, require_full
from celery_jobs.storage.paging import PAGE_BYTES, PAGE_ROWS
from celery_jobs.storage.records import WAITING, FailureGroup, State
from celery_jobs.worker import stats

FIELDS = ("queue", "name", "error", "search", "state", "older_than", "newer_than")
STATES: tuple[State, ...] = (*WAITING, "running")
_LABELS = ("queue", "name", "error")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

Progress = Callable[[int], object]


def full_storage(runtime: Runtime) -> FullStorage:
    if isinstance(storage := runtime.storage, FullStorage):
        return storage
    raise ConfigurationError(
        f"The command line and the dashboard need an FullStorage storage, which "
        f"{type(storage).__name__} is not; use SQLite, PostgreSQL or Redis"
    )


@dataclass(frozen=True)
class Selection:
    """Names match whole, in any letter case, and `*` stands for any text."""

    queue: str | None = None
    name: str | None = None
    #: The type of the last error.
    error: str | None = None
    #: Part of the queue, the name or the error's type.
    search: str | None = None
    state: State | None = None
    #: Seconds since it failed or, for an unfinished job, since its dispatch.
    older_than: float | None = None
    newer_than: float | None = None
    #: By the storage's clock. It leaves out what came after someone was asked to confirm.
    until: float = math.inf

    @classmethod
    def parse(cls, **given: str | None) -> "Selection":
        """An empty value is an error: from an unset shell variable, it would select everything."""
        text = {key: parsing.label(key, value) for key, value in given.items() if value is not None}
        ages = {key: _age(key, text.pop(key)) for key in FIELDS[-2:] if key in text}
        state = text.pop("state", "").lower()
        if state and state not in STATES:
            raise ConfigurationError(f"state is {state!r}; use one of {', '.join(STATES)}")
        return cls(**text, **ages, state=state or None)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self != Selection(until=self.until)

    def as_of_now(self, runtime: Runtime) -> "Selection":
        return replace(self, until=require_full(runtime.storage, "This").snapshot(()).now)

    def count_failed(self, runtime: Runtime) -> int:
        if self.has_age:
            return sum(1 for _ in self.failed(runtime))
        return sum(group.jobs for group in self.groups(runtime))

    @property
    def has_age(self) -> bool:
        return self.older_than is not None or self.newer_than is not None

    def groups(self, runtime: Runtime) -> list[FailureGroup]:
        """The kinds of failure that match, the latest first. Their counts ignore the age."""
        if self.state:
            raise ConfigurationError("state selects among unfinished jobs, not among failed ones")
        groups = full_storage(runtime).failure_groups()
        for field in _LABELS:
            found = {getattr(group, field) for group in groups}
            names = _matching(getattr(self, field), found | self._known(runtime, field))
            groups = [group for group in groups if getattr(group, field) in names]
        since = 0 if self.newer_than is None else time.time() - self.newer_than
        groups = [group for group in groups if self._mentions(*group[:3]) and group.latest >= since]
        return sorted(groups, key=lambda group: -group.latest)

    def failed(
        self, runtime: Runtime, groups: Sequence[FailureGroup] | None = None
    ) -> Iterator[Record]:
        """The latest failure first."""
        if groups is None:
            groups = self.groups(runtime) if self else None
        jobs = runtime.storage.failed() if groups is None else self._of_groups(runtime, groups)
        return (job for job in jobs if (job.failed_at or 0) <= self.until)

    def _of_groups(self, runtime: Runtime, groups: Sequence[FailureGroup]) -> Iterator[Record]:
        kinds, now = {group[:3] for group in groups}, time.time()
        values = {field: {getattr(group, field) for group in groups} for field in _LABELS}
        shared = {field: found.pop() for field, found in values.items() if len(found) == 1}
        for job in runtime.storage.failed(**shared) if kinds else ():
            age = now - (job.failed_at or 0)
            if self.newer_than is not None and age > self.newer_than:
                return
            if self._is_aged(age) and (
                len(kinds) == 1 or (job.queue, job.name, error_type(job)) in kinds
            ):
                yield job

    def unfinished(self, runtime: Runtime, look_at: int | None = None) -> Iterator[Record]:
        """By priority, then oldest first. It gives up after `look_at` jobs."""
        if self.error:
            raise ConfigurationError("error selects among failed jobs, not among waiting ones")
        storage, now = full_storage(runtime), time.time()
        queues = _matching(self.queue, {*storage.queues(), *self._known(runtime, "queue")})
        exact = self._known(runtime, "name")
        only = next(iter(queues)) if len(queues) == 1 else None
        jobs = storage.pending(only, [self.state] if self.state else WAITING) if queues else ()
        return (
            job
            for job in islice(jobs, look_at)
            if job.queue in queues
            and job.created_at <= self.until
            and (self.name is None or job.name in _matching(self.name, {job.name, *exact}))
            and self._mentions(job.queue, job.name)
            and self._is_aged(now - job.created_at)
        )

    def _known(self, runtime: Runtime, field: str) -> set[str]:
        """The filter, if it is an exact name though no job has it now. Or a repeated delete would
        go on to the name's other spellings."""
        if (wanted := getattr(self, field)) is None or field == "error":
            return set()
        if field == "name":
            return {wanted}.intersection(runtime.tasks)
        served = stats.totals(require_full(runtime.storage, "This"))
        return {wanted}.intersection([*runtime.known_queues(), *served])

    def _mentions(self, *labels: str) -> bool:
        return self.search is None or self.search.casefold() in "\n".join(labels).casefold()

    def _is_aged(self, age: float) -> bool:
        return (self.older_than is None or age >= self.older_than) and (
            self.newer_than is None or age <= self.newer_than
        )

    def retry(
        self, runtime: Runtime, alone: bool = False, progress: Progress = int
    ) -> dict[str, int]:
        """`skipped` are members of a chord that has failed."""
        counts = {"retried": 0, "skipped": 0}
        for page in pages(self.failed(runtime), progress):
            retried, skipped = replay(page, runtime, alone, skip_chords=True)
            counts["retried"] += retried
            counts["skipped"] += skipped
        return counts

    def delete(self, runtime: Runtime, progress: Progress = int) -> dict[str, int]:
        storage = full_storage(runtime)
        if not self and all(
            (job.failed_at or 0) <= self.until for job in islice(runtime.storage.failed(), 1)
        ):
            return {"deleted": runtime.storage.flush()}
        return {"deleted": sum(map(storage.delete, pages(self.failed(runtime), progress)))}

    def cancel(self, runtime: Runtime, progress: Progress = int) -> dict[str, int]:
        cancelled = 0
        for page in pages(self.unfinished(runtime), progress):
            control.cancel(runtime, full_storage(runtime), [job.id for job in page])
            cancelled += len(page)
        return {"cancelled": cancelled}


def error_type(job: Record) -> str:
    try:
        return attempt_errors.type_of(attempt_errors.last(job.errors))
    except (ValueError, LookupError, TypeError):
        return ""


def pages(jobs: Iterable[Record], progress: Progress) -> Iterator[list[Record]]:
    page, size = [], 0
    for job in jobs:
        page.append(job)
        size += len(job.message) + len(job.errors)
        if len(page) == PAGE_ROWS or size >= PAGE_BYTES:
            yield page
            progress(len(page))
            page, size = [], 0
    if page:
        yield page
        progress(len(page))


def _matching(pattern: str | None, names: set[str]) -> set[str]:
    if pattern is None:
        return names
    if pattern in names:
        return {pattern}
    glob = re.sub(r"[\[?]", r"[\g<0>]", pattern.casefold())
    return {name for name in names if fnmatchcase(name.casefold(), glob)}


def _age(what: str, text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw]?)", text.lower()):
        return float(match[1]) * _UNITS[match[2]]
    raise ConfigurationError(f"{what} is {text!r}; use an age such as 90s, 15m, 2h, 7d or 1w")
