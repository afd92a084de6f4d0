"""Picks jobs by queue, name, error and age, and retries, deletes or cancels them all."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

from celery_jobs import attempt_errors, parsing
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
_AGES = ("older_than", "newer_than")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

Progress = Callable[[int], object]


def full_storage(runtime: Runtime) -> FullStorage:
    """Return the storage, or raise `ConfigurationError` if it has only the core interface."""
    return require_full(runtime.storage, "This command or page")


@dataclass(frozen=True)
class Selection:
    """Filters on jobs. Names match whole, in any letter case, and `*` stands for any text."""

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
    #: When the operator was asked to confirm, by the storage's clock. Later jobs are left out.
    until: float = math.inf

    @classmethod
    def parse(cls, **given: str | None) -> Selection:
        """Read typed filters. An empty one, as from an unset shell variable, is an error."""
        text = {key: parsing.label(key, value) for key, value in given.items() if value is not None}
        ages = {key: _age(key, text.pop(key)) for key in _AGES if key in text}
        state = text.pop("state", "").lower()
        if state and state not in STATES:
            raise ConfigurationError(f"state is {state!r}; use one of {', '.join(STATES)}")
        return cls(**text, **ages, state=state or None)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self != Selection(until=self.until)

    def as_of_now(self, runtime: Runtime) -> Selection:
        return replace(self, until=full_storage(runtime).snapshot(()).now)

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
        groups = [
            group for group in groups if self._mentions(*_kind(group)) and group.latest >= since
        ]
        return sorted(groups, key=lambda group: -group.latest)

    def failed(
        self, runtime: Runtime, groups: Sequence[FailureGroup] | None = None
    ) -> Iterator[Record]:
        """Iterate over the failed jobs that match, the latest failure first."""
        if groups is None:
            groups = self.groups(runtime) if self else None
        jobs = runtime.storage.failed() if groups is None else self._of_groups(runtime, groups)
        return (job for job in jobs if (job.failed_at or 0) <= self.until)

    def _of_groups(self, runtime: Runtime, groups: Sequence[FailureGroup]) -> Iterator[Record]:
        kinds, now = {_kind(group) for group in groups}, time.time()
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
        """Iterate over the matches among the first `look_at` jobs, by priority and then age."""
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
        """Return the filter's value if it is exactly the name of a known queue or task.

        Such a name matches only itself, even when no job has it. Otherwise, repeating a delete of
        the queue "mail" would go on to delete the jobs of "Mail".
        """
        if (wanted := getattr(self, field)) is None or field == "error":
            return set()
        if field == "name":
            return {wanted}.intersection(runtime.tasks)
        served = stats.totals(full_storage(runtime))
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
        """Retry the matches. Members of a chord that has failed are counted as `skipped`."""
        counts = {"retried": 0, "skipped": 0}
        for page in pages(self.failed(runtime), progress):
            replayed = replay(page, runtime, alone, skip_chords=True)
            counts["retried"] += replayed.retried
            counts["skipped"] += replayed.skipped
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
            full_storage(runtime).cancel([job.key for job in page])
            cancelled += len(page)
        return {"cancelled": cancelled}


def _kind(group: FailureGroup) -> tuple[str, str, str]:
    return group.queue, group.name, group.error


def error_type(job: Record) -> str:
    try:
        return attempt_errors.type_of(attempt_errors.last(job.errors))
    except ValueError, LookupError, TypeError:
        return ""


def pages(jobs: Iterable[Record], progress: Progress) -> Iterator[list[Record]]:
    """Split jobs into lists of bounded length and size, and report each once it is handled."""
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
