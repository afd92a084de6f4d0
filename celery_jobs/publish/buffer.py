"""Where a new job goes: to the storage at once, into a buffer that is stored in a few writes, or
into the write that ends the running job."""

import logging
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import IO, Any, NamedTuple

from celery_jobs import interruption
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.flow import engine
from celery_jobs.publish.held import HeldJobs
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob, Storage, require_full

logger = logging.getLogger(__name__)

_locks_of = attrgetter("ties")
_job_from_row = partial(tuple.__new__, NewJob)

CHUNK_JOBS = 1000
CHUNK_BYTES = 8 * 1024 * 1024


class PlainTask(NamedTuple):
    """A task for a stock broker that waits for a commit."""

    name: str
    id: str
    publish: Callable[[], None]


class _Chunk(NamedTuple):
    """The jobs of one write."""

    jobs: list[NewJob]
    #: By the index of each delayed job: when it is due, by the monotonic clock.
    due: dict[int, float]


class DispatchBuffer:
    """Jobs that are not stored yet. All but the last chunk wait in an unnamed temporary file."""

    def __init__(self) -> None:
        #: Set to store them only after a commit.
        self.on_commit: Callable[[HeldJobs], None] | None = None
        #: Whether the caller passed `after_commit` or `connection`, which outranks a Job's option.
        self.decided = False
        #: If set, plain tasks are stored too, and not sent to a stock broker: in this storage, or
        #: for True in the app's own.
        self.storage: Any = None
        #: Set for a batch, whose members are stored even in eager mode.
        self.in_batch = False
        #: Once stored: by the id of each duplicate, the id of the job that it repeats.
        self.duplicates: dict[str, str] = {}
        #: The ids that their senders chose, and may look up though the jobs are duplicates.
        self.chosen_ids: set[str] = set()
        #: The id that `dispatch` has made up for the job that it is sending.
        self.generated_id: str | None = None
        #: By Job name: its debounce period, which counts from when a job is stored.
        self.min_delays: dict[str, float] = {}
        self.plain_tasks: list[PlainTask] = []
        self._runtimes: dict[Storage, Runtime] = {}
        self._spilled: list[Storage] = []
        self._file: IO[bytes] | None = None
        self._last: dict[Storage, _Chunk] = {}
        self._bytes = 0

    def add(self, runtime: Runtime, storage: Storage, job: NewJob) -> None:
        if (chunk := self._last.get(storage)) is None:
            self._runtimes[storage] = runtime
            chunk = self._last[storage] = _Chunk([], {})
        elif len(chunk.jobs) >= CHUNK_JOBS or self._bytes >= CHUNK_BYTES:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump((list(map(tuple, chunk.jobs)), chunk.due), self._file)
            self._spilled.append(storage)
            chunk = self._last[storage] = _Chunk([], {})
            self._bytes = 0
        if job.delay:
            chunk.due[len(chunk.jobs)] = time.monotonic() + job.delay
        chunk.jobs.append(job)
        self._bytes += len(job.message)

    def __len__(self) -> int:
        """The number of chunks."""
        return len(self._spilled) + len(self._last)

    def __bool__(self) -> bool:
        return True  # Callers test for a buffer, which may be empty.

    def chunks(self) -> Iterator[tuple[Storage, list[NewJob]]]:
        """The jobs, each with what is left of its delay. Call it only once."""
        if self._file:
            with self._file:
                self._file.seek(0)
                for storage in self._spilled:
                    rows, due = pickle.load(self._file)
                    yield storage, self._aged(_Chunk(list(map(_job_from_row, rows)), due))
        for storage, chunk in self._last.items():
            yield storage, self._aged(chunk)

    def _aged(self, chunk: _Chunk) -> list[NewJob]:
        jobs, now = chunk.jobs, time.monotonic()
        for index, due in chunk.due.items():
            job = jobs[index]
            jobs[index] = job._replace(delay=max(due - now, self.min_delays.get(job.name, 0.0)))
        return jobs

    def move_to(self, other: DispatchBuffer) -> None:
        other.chosen_ids |= self.chosen_ids
        other.min_delays |= self.min_delays
        other.plain_tasks += self.plain_tasks
        for storage, chunk in self.chunks():
            for job in chunk:
                other.add(self._runtimes[storage], storage, job)

    def store(self) -> None:
        for storage, chunk in self.chunks():
            runtime = self._runtimes[storage]
            if found := push(runtime, storage, chunk):
                self.duplicates |= found
                known = found.keys() if self.on_commit else found.keys() & self.chosen_ids
                _end_duplicates(runtime, chunk, {id: found[id] for id in known})
        for task in self.plain_tasks:
            task.publish()

    def close(self) -> None:
        """Store the jobs, now or after the commit."""
        if self.on_commit:
            self.on_commit(HeldJobs(self.store, self._names()))
        else:
            self.store()

    def _names(self) -> Iterator[tuple[str, str]]:
        yield from ((job.name, job.id) for _, chunk in self.chunks() for job in chunk)
        yield from ((task.name, task.id) for task in self.plain_tasks)

    def collect[**P, T](self, send: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `send`, and keep the jobs that it sends in this buffer."""
        outer = _current.get()
        try:
            try:
                _current.set(self)
                return send(*args, **kwargs)
            finally:
                _current.set(outer)
        finally:
            # Twice, as a time limit can land on either line. If the buffer stayed in place, later
            # jobs would vanish into it.
            _current.set(outer)


_current: ContextVar[DispatchBuffer | None] = ContextVar("celery_jobs.buffer", default=None)
current_buffer = _current.get


def gather[T](send: Callable[[DispatchBuffer], T]) -> tuple[T, dict[str, str]]:
    """Call `send`, then store its jobs in a few writes, or none of them if it raises.

    Inside another buffer, they join that one. Return the result, and the buffer's `duplicates`.
    """
    if outer := _current.get():
        return send(outer), outer.duplicates
    buffer = DispatchBuffer()
    result = buffer.collect(send, buffer)
    buffer.close()
    return result, buffer.duplicates


def put(runtime: Runtime, storage: Storage, job: NewJob) -> None:
    buffer, attempt = _current.get(), current_attempt.get()
    is_held = buffer is not None and (buffer.on_commit or buffer.storage)
    if attempt and not is_held and attempt.is_followed_by(job.id):
        attempt.add_follow_up(job)
    elif buffer is not None:
        buffer.add(runtime, storage, job)
    elif duplicates := push(runtime, storage, [job]):
        _end_duplicates(runtime, [job], duplicates)


def push(runtime: Runtime, storage: Storage, jobs: Sequence[NewJob]) -> dict[str, str]:
    """Write the jobs. Return, by the id of each duplicate, the id of the job that it repeats."""
    duplicates: dict[str, str] = {}
    try:
        if any(map(_locks_of, jobs)):
            duplicates = engine.store(require_full(storage, "A flow rule"), jobs)
        else:
            storage.push(jobs)
    except QueueUnavailable as error:
        error.id = jobs[0].id
        raise
    runtime.wake_runners()
    return duplicates


def _end_duplicates(runtime: Runtime, jobs: Sequence[NewJob], originals: dict[str, str]) -> None:
    """End the results of duplicates whose senders hold their ids, and may be waiting on them."""
    for job in jobs:
        if originals.get(job.id, job.id) != job.id and not runtime.tasks[job.name].ignore_result:
            backend = runtime.tasks[job.name].backend
            try:
                backend.mark_as_revoked(job.id, f"duplicate of {originals[job.id]}")
            except Exception as error:  # The dispatch itself has succeeded.
                interruption.reraise(error)
                logger.exception("The result backend did not take the end of %s", job.id)


class _RetryCapture(DispatchBuffer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._attempt, self.storage, self.decided = attempt, True, True

    def add(self, runtime: Runtime, storage: Storage, job: NewJob) -> None:
        if job.id == self._attempt.id:
            self._attempt.replacement = job
        else:  # Sent by a receiver of the publish signals.
            push(runtime, storage, [job])


def capture(attempt: Attempt, retry: Callable[[], object]) -> None:
    """Keep the message that `retry` publishes, to be stored with the attempt's outcome."""
    _RetryCapture(attempt).collect(retry)


def marked(result: Any, duplicates: dict[str, str], app: Any) -> Any:
    """The result to give the caller: for a duplicate, that of the job that it repeats."""
    if original := duplicates.get(result.id):
        result = app.AsyncResult(original)
        result.duplicate = True
    elif getattr(result, "duplicate", None) is None:
        result.duplicate = False
    return result
