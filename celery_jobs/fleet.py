"""Which workers there are, and which jobs they have really started.

A claim does not say that: workers claim jobs ahead, and a write for each start would halve their
speed. So each worker lists in its heartbeat the jobs that have been running for a moment.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from celery_jobs.attempt_errors import Progress
from celery_jobs.storage import Change, Claim, FullStorage, NewJob, Record

#: A worker counts as lost after this much silence, and is forgotten after that much.
LOST_SECONDS, KEEP_SECONDS = 10, 600
#: How long a request to stop a job waits for its worker.
STOP_SECONDS = 60


class StartedJob(NamedTuple):
    key: int
    token: str
    started_at: float
    #: Whether it is in another job's bulk call.
    is_member: bool = False


class StartedTask(NamedTuple):
    """One that came over a stock broker."""

    id: str
    name: str
    queue: str
    started_at: float


class Worker(msgspec.Struct):
    """A heartbeat. Its times are by the storage's clock."""

    name: str
    started_at: float
    seen_at: float
    queues: list[str] = []
    #: Empty for `process()` and the runner, which serve no queue for certain.
    pool: str = ""
    concurrency: int | None = None
    running: int = 0
    processed: int = 0
    #: Unlike its name, no other worker has it.
    id: str = ""
    can_stop: bool = False
    jobs: list[StartedJob] = []
    tasks: list[StartedTask] = []


class Live(msgspec.Struct, array_like=True):
    """What a running job has reported. `contents` is as in `entries.Entry`, and has its log."""

    progress: Progress | None = None
    is_sealed: bool = False
    contents: bytes = b""


class Start(NamedTuple):
    worker: str
    started_at: float
    #: The value whose presence asks the worker to stop the job. None if it cannot.
    stop_name: str | None
    live: Live = Live()


def live_name(claim: Claim) -> str:
    return f"live:{claim.key}:{claim.token}"


def stop_name(claim_or_task: tuple[object, object]) -> str:
    """For a claim, or for a worker's id and the id of a task that has no claim."""
    return "stop:{}:{}".format(*claim_or_task)


def worker_name(id: str) -> str:
    return f"worker:{id}"


def index_name(instant: float) -> str:
    """Workers' ids are kept in a new set for each period, so that dead ones fall away."""
    return f"workers:{int(instant // KEEP_SECONDS)}"


class Fleet:
    """The workers as they were when this was made."""

    def __init__(self, storage: FullStorage) -> None:
        self._storage, self.now = storage, storage.read_clock()
        periods = self.now, self.now - KEEP_SECONDS
        ids = {id for instant in periods for id in storage.members(index_name(instant))}
        values = storage.get_values([worker_name(id) for id in sorted(ids)]) if ids else []
        self.processes = [msgspec.json.decode(one, type=Worker) for one in values if one]
        #: By claim, which may have ended since.
        self.starts: dict[Claim, Start] = {}
        #: The tasks that came over a stock broker, as records with no key.
        self.tasks: dict[Record, Start] = {}
        for worker in self.processes:
            if not self.is_lost(worker):
                self._add_starts(worker)

    def _add_starts(self, worker: Worker) -> None:
        for key, token, started_at, is_member in worker.jobs:
            stop = stop_name((key, token)) if worker.can_stop and not is_member else None
            self.starts[Claim(key, token)] = Start(worker.name, started_at, stop)
        for id, name, queue, started_at in worker.tasks:
            record = NewJob(id, name, queue, 0, b"").as_record(started_at)._replace(state="running")
            stop = stop_name((worker.id, id)) if worker.can_stop else None
            self.tasks[record] = Start(worker.name, started_at, stop)

    def is_lost(self, worker: Worker) -> bool:
        return self.now - worker.seen_at > LOST_SECONDS

    @property
    def workers(self) -> list[Worker]:
        """Lost ones too."""
        return [worker for worker in self.processes if worker.pool]

    def served_queues(self) -> list[str]:
        """Each as often as it has workers."""
        return [queue for one in self.workers if not self.is_lost(one) for queue in one.queues]

    def read_live(self, claims: Iterable[Claim]) -> None:
        """Add to the starts of these claims what their jobs have reported."""
        started = [claim for claim in claims if claim in self.starts]
        for claim, live in zip(started, read_live(self._storage, started), strict=True):
            self.starts[claim] = self.starts[claim]._replace(live=live)


def request_stop(storage: FullStorage, claims: Iterable[Claim], tasks: Iterable[str] = ()) -> None:
    """For jobs that have been cancelled, and for the `stop_name` of each of these tasks."""
    held = [claim for claim in claims if claim.token]
    if names := [*map(stop_name, held), *tasks]:
        # Cancelling them again notifies their workers, now that there is something to find.
        values = dict.fromkeys(names, (b"1", float(STOP_SECONDS)))
        storage.commit(Change(values={**values}, cancel=[claim.key for claim in held]))


def read_live(storage: FullStorage, claims: list[Claim]) -> list[Live]:
    values = storage.get_values(list(map(live_name, claims))) if claims else []
    return [msgspec.msgpack.decode(value, type=Live) if value else Live() for value in values]
