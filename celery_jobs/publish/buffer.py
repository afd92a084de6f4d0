"""Where the publish step puts a job: stored at once, or kept back to be stored with others."""

import logging
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any, Protocol

from celery_jobs import interruption
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.flow import engine
from celery_jobs.publish.held import HeldJobs
from celery_jobs.runtime import Runtime
from celery_jobs.storage import NewJob, Storage, require_full

logger = logging.getLogger(__name__)

CHUNK_JOBS = 1000
CHUNK_BYTES = 8 * 1024 * 1024


class Target(Protocol):
    """A storage, or the outlet to a broker."""

    def push(self, jobs: Sequence[NewJob]) -> None: ...


class DispatchBuffer:
    """Jobs that are kept back. All but the last chunk wait in a temporary file with no name."""

    def __init__(self) -> None:
        #: Set to store them only after a commit.
        self.on_commit: Callable[[HeldJobs], None] | None = None
        #: Whether the caller has said when to store them, which outranks `Job.after_commit`.
        self.decided = False
        #: A storage for all of them, even those bound for a broker. True: the usual one.
        self.storage: Any = None
        #: Set for a batch, whose members are stored even in eager mode.
        self.in_batch = False
        #: Once stored: by the id of each duplicate, the id of the job that it repeats.
        self.duplicates: dict[str, str] = {}
        #: The ids that their senders chose, and may look up though the jobs are duplicates.
        self.chosen_ids: set[str] = set()
        self._runtimes: dict[Target, Runtime] = {}
        self._spilled: list[Target] = []
        self._file: IO[bytes] | None = None
        self._last: dict[Target, list[NewJob]] = {}
        self._bytes = 0

    def add(self, runtime: Runtime, target: Target, job: NewJob) -> None:
        self._runtimes[target] = runtime
        chunk = self._last.setdefault(target, [])
        if chunk and (len(chunk) >= CHUNK_JOBS or self._bytes >= CHUNK_BYTES):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump([tuple(one) for one in chunk], self._file)
            self._spilled.append(target)
            chunk.clear()
            self._bytes = 0
        chunk.append(job)
        self._bytes += len(job.message)

    def __len__(self) -> int:
        """In chunks."""
        return len(self._spilled) + len(self._last)

    def __bool__(self) -> bool:
        return True

    def chunks(self) -> Iterator[tuple[Target, list[NewJob]]]:
        if self._file:
            with self._file:
                self._file.seek(0)
                for target in self._spilled:
                    yield target, list(map(NewJob._make, pickle.load(self._file)))
        yield from self._last.items()

    def move_to(self, other: "DispatchBuffer") -> None:
        other.chosen_ids |= self.chosen_ids
        for target, chunk in self.chunks():
            for job in chunk:
                other.add(self._runtimes[target], target, job)

    def store(self) -> None:
        for target, chunk in self.chunks():
            found = push(self._runtimes[target], target, chunk)
            self.duplicates |= found
            awaited = (
                found if self.on_commit else {i: found[i] for i in found.keys() & self.chosen_ids}
            )
            _end_duplicates(self._runtimes[target], chunk, awaited)

    def close(self) -> None:
        if self.on_commit:
            names = ((job.name, job.id) for _, chunk in self.chunks() for job in chunk)
            self.on_commit(HeldJobs(self.store, names))
        else:
            self.store()


_pile: ContextVar[DispatchBuffer | None] = ContextVar("celery_jobs.pile", default=None)
current_buffer = _pile.get


def put(runtime: Runtime, target: Target, job: NewJob) -> None:
    pile, attempt = _pile.get(), current_attempt.get()
    is_held = pile and (pile.on_commit or pile.storage)
    if attempt and not is_held and isinstance(target, Storage) and attempt.is_followed_by(job.id):
        attempt.follow_ups.append(job)
    elif pile:
        pile.add(runtime, target, job)
    else:
        _end_duplicates(runtime, [job], push(runtime, target, [job]))


def _end_duplicates(runtime: Runtime, jobs: Sequence[NewJob], twins: dict[str, str]) -> None:
    """For jobs whose sender holds their own ids, and may be waiting for their results."""
    for job in jobs:
        if twins.get(job.id, job.id) != job.id and not runtime.tasks[job.name].ignore_result:
            backend = runtime.tasks[job.name].backend
            try:
                backend.mark_as_revoked(job.id, f"duplicate of {twins[job.id]}")
            except Exception as error:  # The dispatch itself has succeeded.
                interruption.reraise(error)
                logger.exception("The result backend did not take the end of %s", job.id)


def push(runtime: Runtime, target: Target, jobs: Sequence[NewJob]) -> dict[str, str]:
    duplicates: dict[str, str] = {}
    try:
        if any(job.locks for job in jobs):
            duplicates = engine.store(require_full(target, "A flow rule"), jobs)
        else:
            target.push(jobs)
    except QueueUnavailable as error:
        error.id = jobs[0].id
        raise
    runtime.wake_runners()
    return duplicates


@contextmanager
def onto(pile: DispatchBuffer | None) -> Iterator[None]:
    token = _pile.set(pile)
    try:
        yield
    finally:
        _pile.reset(token)


@contextmanager
def gathered() -> Iterator[DispatchBuffer]:
    """Store the block's jobs in few writes once it has ended, and none of them if it raises.

    Inside another such block, they join that one's.
    """
    if outer := _pile.get():
        yield outer
        return
    with onto(pile := DispatchBuffer()):
        yield pile
    pile.close()


class _Capture(DispatchBuffer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._attempt, self.storage, self.decided = attempt, True, True

    def add(self, runtime: Runtime, target: Target, job: NewJob) -> None:
        if job.id == self._attempt.id:
            self._attempt.replacement = job
        else:  # Sent by a handler of the publish signals.
            push(runtime, target, [job])


def capture(attempt: Attempt) -> Any:
    """Keep the message that `Task.retry` publishes, to be stored with the attempt's outcome."""
    return onto(_Capture(attempt))


def marked(result: Any, duplicates: dict[str, str], app: Any) -> Any:
    """The result to give the caller: for a duplicate, that of the job that it repeats."""
    twin = duplicates.get(result.id)
    if twin:
        result = app.AsyncResult(twin)
    result.duplicate = bool(twin) or getattr(result, "duplicate", False)
    return result
