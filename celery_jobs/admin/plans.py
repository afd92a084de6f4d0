"""Retrying, deleting, cancelling and running now: first the jobs are chosen, and then changed.

So an action applies to exactly the jobs that were counted, however late it is confirmed.
"""

import time
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from celery_jobs import fleet
from celery_jobs.admin.selection import Found, Progress, Scan, Selection, full_storage, pages
from celery_jobs.errors import JobNotFound
from celery_jobs.fleet import Fleet
from celery_jobs.listing import Listing
from celery_jobs.replay import replay
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Claim, FullStorage, Record
from celery_jobs.target import Target, delete_failures
from celery_jobs.worker import heartbeat

PAST_TENSE = {"retry": "retried", "delete": "deleted", "cancel": "cancelled", "run-now": "due"}
ON_FAILED = ("retry", "delete")
#: By then, a job that had only just started is in its worker's heartbeat.
LISTED_SECONDS = heartbeat.LISTED_SECONDS + heartbeat.LOOK_SECONDS + 0.2

#: How many jobs had each fate. `display.report` puts them into words.
type Report = dict[str, int]


class Plan(Struct):
    action: str
    #: When the jobs were chosen, by the storage's clock. A later failure of one is left alone.
    as_of: float
    #: In pages of bounded size.
    keys: list[list[int]] = []
    names: dict[str, int] = {}
    #: How many of them are running, and how many of those their workers could stop.
    running: int = 0
    stoppable: int = 0
    #: The running tasks that came over a stock broker, each as its `stop_name`.
    tasks: list[str | None] = []
    #: For a job that was named by its id or key: its id, and how many stored jobs have that.
    id: str | None = None
    shared_by: int = 0

    @classmethod
    def of_selection(cls, scan: Scan, action: str, found: Found[Record] | None = None) -> Plan:
        """`found` stands in for `candidates(scan, action)`."""
        plan = cls(action, scan.now)
        plan._add(filter(None, found or candidates(scan, action)), scan.listing)
        return plan

    @classmethod
    def of_target(cls, runtime: Runtime, action: str, target: Target) -> Plan:
        """Raise `JobNotFound` if no job fits."""
        scan, jobs = Scan(runtime, Selection()), _jobs_of(runtime, action, target)
        if action == "cancel":
            jobs += target.running_tasks(scan.listing.fleet)
        if not jobs:
            raise _not_found(action, target)
        plan = cls(action, max(scan.now, *(job.failed_at or 0 for job in jobs)), id=jobs[0].id)
        plan._add(jobs, scan.listing)
        sharing = len(keys_with_id(runtime, jobs[0].id)) if target.key is None else 1
        plan.shared_by = sharing if sharing > 1 else 0
        return plan

    def _add(self, jobs: Iterable[Record], listing: Listing) -> None:
        names: Counter[str] = Counter()
        for page in pages((job for job in jobs if (job.failed_at or 0) <= self.as_of), int):
            names.update(job.name for job in page)
            self.keys.append([job.key for job in page if job.key])
            for job in page:
                if start := listing.start_of(job):
                    self.running += 1
                    self.stoppable += bool(start.stop_name)
                    self.tasks += [] if job.key else [start.stop_name]
        self.names = dict(names.most_common())

    @property
    def count(self) -> int:
        return sum(self.names.values())

    @property
    def note(self) -> str | None:
        """Say which jobs are meant, if the id alone does not."""
        if not self.shared_by:
            return None
        if self.action in ON_FAILED:
            which = "the latest failure only" if self.count == 1 else "every failed one"
        else:
            which = "every unfinished one" if self.action == "cancel" else "every delayed one"
        return f"{self.shared_by:,} jobs share the id {self.id!r}; this applies to {which}"

    def apply(
        self, runtime: Runtime, progress: Progress = int, *, alone: bool = False, stop: bool = False
    ) -> Report:
        """`alone` retries members of a failed chord without it, and `stop` stops running jobs."""
        counts, done = Counter[str](), PAST_TENSE[self.action]
        cancellation = _Cancellation(runtime, self, stop) if self.action == "cancel" else None
        for keys in self.keys:
            if cancellation:
                cancellation.add(keys)
            elif self.action == "run-now":
                counts[done] += full_storage(runtime).make_due(keys)
            elif self.action == "delete":
                counts[done] += delete_failures(runtime.storage, self._failures(runtime, keys))
            else:
                jobs = self._failures(runtime, keys)
                retried, skipped = replay(jobs, runtime, alone, skip_chords=self.id is None)
                counts.update(retried=retried, skipped=skipped)
            progress(len(keys))
        counts.update(cancellation.settle() if cancellation else {})
        counts["gone"] = self.count - counts.total()
        return {done: counts[done]} | {fate: jobs for fate, jobs in counts.items() if jobs}

    def _failures(self, runtime: Runtime, keys: list[int]) -> list[Record]:
        storage = runtime.storage
        jobs = (
            storage.fetch(keys) if isinstance(storage, FullStorage) else storage.failed(id=self.id)
        )
        wanted = set(keys)
        return [
            job
            for job in jobs
            if job.key in wanted and job.state == "failed" and (job.failed_at or 0) <= self.as_of
        ]


class _Cancellation:
    """Cancels jobs, and finds out which of those that workers held had started."""

    def __init__(self, runtime: Runtime, plan: Plan, stop: bool) -> None:
        self._runtime, self._storage, self._stop = runtime, full_storage(runtime), stop
        self._before, self._tasks = Fleet(self._storage), plan.tasks
        self._held: list[Claim] = []
        self._counts: Counter[str] = Counter()

    def add(self, keys: list[int]) -> None:
        marked = self._storage.cancel(keys) if keys else []
        self._held += (held := [claim for claim in marked if claim.token])
        self._counts["cancelled"] += len(marked) - len(held)
        if self._stop:
            fleet.request_stop(self._storage, held)

    def settle(self) -> Counter[str]:
        starts, ended = self._before.starts, set()
        if self._stop:
            fleet.request_stop(self._storage, (), filter(None, self._tasks))
        if unknown := [claim.key for claim in self._held if claim not in starts]:
            time.sleep(LISTED_SECONDS)
            starts, ended = Fleet(self._storage).starts | starts, self._have_run(unknown)
        stop_names = list(self._tasks)
        for claim in self._held:
            if claim in starts:
                stop_names.append(starts[claim].stop_name)
            elif claim.key not in ended:
                self._counts["cancelled"] += 1
        self._counts.update("stopping" if self._stop and name else "running" for name in stop_names)
        return self._counts

    def _have_run(self, keys: list[int]) -> set[int]:
        past = Listing(self._runtime).history(since=self._before.now - LISTED_SECONDS)
        ran = {entry.key for entry in past if entry.state == "completed"}
        return ran | {job.key for job in self._storage.fetch(keys) if job.state == "failed"}


def candidates(scan: Scan, action: str) -> Found[Record]:
    if action in ON_FAILED:
        return scan.failed()
    jobs = scan.unfinished()
    return jobs if action == "cancel" else (job for job in jobs if not job or _is_delayed(job))


def _is_delayed(job: Record) -> bool:
    return job.state == "scheduled"


def _jobs_of(runtime: Runtime, action: str, target: Target) -> list[Record]:
    if action == "delete":
        return target.failures_to_delete(runtime.storage)
    if action == "retry":
        return [job] if (job := target.latest_failure(runtime.storage)) else []
    jobs = target.unfinished(full_storage(runtime))
    return jobs if action == "cancel" else list(filter(_is_delayed, jobs))


def _not_found(action: str, target: Target) -> JobNotFound:
    if action in ON_FAILED:
        return target.no_failed_job()
    if action == "cancel":
        return JobNotFound(f"No unfinished job in the storage has {target}")
    return JobNotFound(
        f"No delayed job has {target}; a job that is due waits for a worker or a rule"
    )


def keys_with_id(runtime: Runtime, id: str) -> list[int]:
    """Return the keys of the jobs that have this id. A core storage can find only failed ones."""
    storage = runtime.storage
    jobs = storage.find([id]) if isinstance(storage, FullStorage) else storage.failed(id=id)
    return [job.key for job in jobs]
