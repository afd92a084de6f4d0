"""Where the publish step puts a job that is bound for storage."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import IO

from celery_jobs.errors import QueueUnavailable
from celery_jobs.lifecycle.attempt import Attempt, current_attempt, outlast_outage
from celery_jobs.storage import NewJob, Storage

CHUNK_JOBS = 1000
CHUNK_BYTES = 8 * 1024 * 1024

Sink = Callable[[Storage, NewJob], None]
_sink: ContextVar[Sink | None] = ContextVar("celery_jobs.sink", default=None)


def put(storage: Storage, job: NewJob) -> None:
    if sink := _sink.get():
        sink(storage, job)
    else:
        _push(storage, [job])


def is_diverted() -> bool:
    return _sink.get() is not None


def _push(storage: Storage, jobs: Sequence[NewJob]) -> None:
    attempt = current_attempt.get()
    try:
        if attempt and attempt.returned and not attempt.eager:
            outlast_outage(partial(storage.push, jobs))  # The next step of a chain, say.
        else:
            storage.push(jobs)
    except QueueUnavailable as error:
        error.id = jobs[0].id
        raise


@contextmanager
def _diverted(sink: Sink) -> Iterator[None]:
    token = _sink.set(sink)
    try:
        yield
    finally:
        _sink.reset(token)


@contextmanager
def capture(attempt: Attempt) -> Iterator[None]:
    """Keep the message that `Task.retry` publishes, to be stored with the attempt's outcome."""

    def keep(storage: Storage, job: NewJob) -> None:
        if job.id == attempt.id:
            attempt.replacement = job
        else:  # Sent by a handler of the publish signals.
            _push(storage, [job])

    with _diverted(keep):
        yield


@contextmanager
def gathered() -> Iterator[None]:
    """Store the block's jobs in few writes once it has ended, and none of them if it raises.

    All but the last chunk wait in a temporary file that has no name, so memory stays flat.
    """
    if is_diverted():
        yield
        return
    with ExitStack() as files:
        piles: dict[Storage, _Pile] = {}

        def gather(storage: Storage, job: NewJob) -> None:
            (piles.get(storage) or piles.setdefault(storage, _Pile(files))).add(job)

        with _diverted(gather):
            yield
        for storage, pile in piles.items():
            for chunk in pile.chunks():
                _push(storage, chunk)


class _Pile:
    def __init__(self, files: ExitStack) -> None:
        self._files = files
        self._file: IO[bytes] | None = None
        self._spilled = 0
        self._jobs: list[NewJob] = []
        self._bytes = 0

    def add(self, job: NewJob) -> None:
        if len(self._jobs) >= CHUNK_JOBS or self._bytes >= CHUNK_BYTES:
            self._file = self._file or self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            pickle.dump([tuple(job) for job in self._jobs], self._file)
            self._jobs, self._bytes, self._spilled = [], 0, self._spilled + 1
        self._jobs.append(job)
        self._bytes += len(job.message)

    def chunks(self) -> Iterator[list[NewJob]]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._spilled):
                yield list(map(NewJob._make, pickle.load(self._file)))
        yield self._jobs
