"""Picks jobs by their queue, name, error, batch, age or text."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import cached_property
from itertools import chain

from celery_jobs import attempt_errors, entries, parsing
from celery_jobs.entries import Entry
from celery_jobs.errors import ConfigurationError
from celery_jobs.listing import Listing
from celery_jobs.queued_job import batch_id_of, waiting_state
from celery_jobs.runtime import Runtime
from celery_jobs.search import Search
from celery_jobs.storage import FullStorage, Record, require_full
from celery_jobs.storage.paging import PAGE_BYTES, PAGE_ROWS
from celery_jobs.storage.records import WAITING, FailureGroup, State
from celery_jobs.worker import stats

FIELDS = ("queue", "name", "error", "search", "batch", "state", "older_than", "newer_than")
STATES: tuple[State, ...] = (*WAITING, "running")
#: A scan gives a sign of life after looking at this many jobs.
STEP_JOBS = 500
#: How many matches it remembers, so as not to give again one that has moved on.
MAX_SEEN = 200_000
_LABELS = ("queue", "name", "error")
_AGES = ("older_than", "newer_than")

Progress = Callable[[int], object]
#: The matches, with None after each step of looking.
type Found[T] = Iterator[T | None]


def full_storage(runtime: Runtime) -> FullStorage:
    """Return the storage, or raise `ConfigurationError` if it has only the core interface."""
    return require_full(runtime.storage, "This command or page")


@dataclass(frozen=True)
class Selection:
    """Filters on jobs. A name matches exactly or, if none does, in any letter case and with `*`."""

    queue: str | None = None
    name: str | None = None
    #: The type of the last error.
    error: str | None = None
    #: Part of the id, the name, the queue, an argument or an error.
    search: str | None = None
    batch: str | None = None
    state: str | None = None
    #: Seconds since it ended or, for an unfinished job, since its dispatch.
    older_than: float | None = None
    newer_than: float | None = None

    @classmethod
    def parse(cls, **given: str | None) -> Selection:
        """Read typed filters. An empty one, as from an unset shell variable, is an error."""
        search = given.pop("search", None)
        text = {key: parsing.label(key, value) for key, value in given.items() if value is not None}
        ages = {key: parsing.duration(key, text.pop(key)) for key in _AGES if key in text}
        state = text.pop("state", "").lower() or None
        return cls(**text, **ages, search=search, state=state)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return self != Selection()

    @property
    def is_by_labels(self) -> bool:
        """Whether it goes only by what the storage counts failed jobs by."""
        return self == Selection(self.queue, self.name, self.error)


class Scan:
    """One pass over the jobs of a selection. Ages are as of its start, by the storage's clock."""

    def __init__(self, runtime: Runtime, chosen: Selection) -> None:
        self.runtime, self.chosen, self.listing = runtime, chosen, Listing(runtime)
        self.search = None if chosen.search is None else Search(chosen.search, runtime)
        self.looked_at, storage = 0, runtime.storage
        self.now = storage.read_clock() if isinstance(storage, FullStorage) else storage.now()

    def find(self, which: str, id: str | None = None) -> Found[Record | Entry]:
        """By the name of a listing: pending, running, failed, history, or search for all four."""
        if which == "running":
            self._check_state(["running"])
            self.chosen = replace(self.chosen, state="running")
        if which == "history":
            return self.history(None if id is None else parsing.label("id", id))
        if which == "search":
            return self._everywhere()
        return self.failed() if which == "failed" else self.unfinished()

    # Failed jobs

    @cached_property
    def groups(self) -> list[FailureGroup]:
        """The kinds of failure that match, the largest first. They go by the labels alone."""
        if self.chosen.state:
            raise ConfigurationError("state selects among unfinished jobs, not among failed ones")
        groups = full_storage(self.runtime).failure_groups()
        for field in _LABELS:
            matches = self._matcher(field, {getattr(group, field) for group in groups})
            groups = [group for group in groups if matches(getattr(group, field))]
        return sorted(groups, key=lambda group: (-group.jobs, -group.latest))

    def failed(self) -> Found[Record]:
        """The latest failure first."""
        if not self.chosen:
            return self._looking_at(self.runtime.storage.failed())
        return self._failed_of(self.groups)

    def _failed_of(self, groups: Sequence[FailureGroup]) -> Found[Record]:
        kinds = {(group.queue, group.name, group.error) for group in groups}
        values = {field: {getattr(group, field) for group in groups} for field in _LABELS}
        shared = {field: found.pop() for field, found in values.items() if len(found) == 1}
        is_any_kind = len(kinds) == 1 or not any(getattr(self.chosen, one) for one in _LABELS)
        for job in self._looking_at(self.runtime.storage.failed(**shared) if kinds else ()):
            if job is None:
                yield None
            elif (job.failed_at or 0) < self._since:
                return
            elif (is_any_kind or _kind(job) in kinds) and self._fits(job, job.failed_at or 0):
                yield job

    # Unfinished jobs

    def unfinished(self) -> Found[Record]:
        """The waiting jobs, by priority and then age; or the running ones, if that is the state."""
        self._check_state(STATES)
        if self.chosen.error:
            raise ConfigurationError("error selects among failed jobs, not among waiting ones")
        if self.chosen.state == "running":
            return self._select(self.listing.running, lambda job: job.created_at)
        return self._select(self._waiting, lambda job: job.created_at, self._is_waiting)

    def _waiting(self) -> Iterable[Record]:
        storage, state = self.listing.storage, self.chosen.state
        names = set(storage.queues())
        queues = list(filter(self._matcher("queue", names), names))
        states: list[State] = [one for one in STATES if state in (None, one)]
        if state == "ready":
            is_overdue = any(count.overdue for count in storage.queue_counts())
            states += ["running", "scheduled"] if is_overdue else ["running"]
        return storage.pending(queues[0] if len(queues) == 1 else None, states) if queues else ()

    def _is_waiting(self, job: Record) -> bool:
        is_in_state = self.chosen.state in (None, waiting_state(job, self.now))
        return is_in_state and not self.listing.start_of(job)

    # History

    def history(self, id: str | None = None) -> Found[Entry]:
        """Newest first."""
        self._check_state(entries.STATES)
        if self.chosen.error:
            raise ConfigurationError("error selects among failed jobs, not in history")
        return self._select(
            lambda: self.listing.history(id, self._since),
            lambda entry: entry.finished_at,
            lambda entry: self.chosen.state in (None, entry.state),
        )

    def _everywhere(self) -> Found[Record | Entry]:
        """In the order of a job's life, so that one that moves on meanwhile is still met."""
        seen: set[int] = set()
        running = self._select(self.listing.running, lambda job: job.created_at)
        for job in chain(running, self.unfinished(), self.failed(), self.history()):
            if not (job and job.key in seen):
                yield job
            if job and job.key and len(seen) < MAX_SEEN:
                seen.add(job.key)

    # What they share

    def _select[T: (Record, Entry)](
        self,
        read: Callable[[], Iterable[T]],
        time_of: Callable[[T], float],
        is_wanted: Callable[[T], bool] = bool,
    ) -> Found[T]:
        matchers = []
        for field in ("queue", "name"):
            found = yield from self._find_exact(field, read)
            matchers.append(self._matcher(field, found))
        is_queue, is_name = matchers
        for job in self._looking_at(read()):
            if job is None:
                yield None
            elif (
                is_queue(job.queue)
                and is_name(job.name)
                and is_wanted(job)
                and self._fits(job, time_of(job))
            ):
                yield job

    def _find_exact(
        self, field: str, read: Callable[[], Iterable[Record | Entry]]
    ) -> Generator[None, None, set[str]]:
        """Return the filter's value if some job has exactly that, and it is not known otherwise."""
        wanted, before = getattr(self.chosen, field), self.looked_at
        if wanted is None or "*" in wanted or self._is_known(field):
            return set()
        try:
            for job in self._looking_at(read()):
                if job is None:
                    yield None
                elif getattr(job, field) == wanted:
                    return {wanted}
            return set()
        finally:
            self.looked_at = before

    def _looking_at[T](self, jobs: Iterable[T]) -> Found[T]:
        for job in jobs:
            self.looked_at += 1
            yield job
            if not self.looked_at % STEP_JOBS:
                yield None

    @cached_property
    def _since(self) -> float:
        return 0.0 if self.chosen.newer_than is None else self.now - self.chosen.newer_than

    def _fits(self, job: Record | Entry, instant: float) -> bool:
        chosen = self.chosen
        return (
            instant >= self._since
            and (chosen.older_than is None or instant <= self.now - chosen.older_than)
            and (chosen.batch is None or batch_id_of(job) == chosen.batch)
            and (self.search is None or self.search.matches(job))
        )

    def _check_state(self, states: Sequence[str]) -> None:
        if self.chosen.state not in (None, *states):
            raise ConfigurationError(
                f"state is {self.chosen.state!r}; use one of {', '.join(states)}"
            )

    def _matcher(self, field: str, found: set[str]) -> Callable[[str], object]:
        """`found` has values that jobs are known to have."""
        if (wanted := getattr(self.chosen, field)) is None:
            return lambda value: True
        if wanted in found or self._is_known(field):
            return lambda value: value == wanted
        pattern = re.compile(translate(re.sub(r"[\[?]", r"[\g<0>]", wanted.casefold())))
        return lambda value: pattern.match(value.casefold())

    def _is_known(self, field: str) -> bool:
        """Whether the filter's value is exactly the name of a known queue or task.

        Such a name matches only itself, even when no job has it. Otherwise, repeating a delete of
        the queue "mail" would go on to delete the jobs of "Mail".
        """
        wanted, runtime = getattr(self.chosen, field), self.runtime
        if field != "queue":
            return field == "name" and wanted in runtime.tasks
        return wanted in runtime.known_queues() or wanted in stats.totals(full_storage(runtime))


def _kind(job: Record) -> tuple[str, str, str]:
    try:
        return job.queue, job.name, attempt_errors.type_of(attempt_errors.last(job.errors))
    except ValueError, LookupError, TypeError:
        return job.queue, job.name, ""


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
