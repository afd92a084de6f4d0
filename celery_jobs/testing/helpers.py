"""Shorthand for the contract suite."""

import select
import time
from collections.abc import Callable, Iterable
from typing import Any

from celery_jobs.storage import ClaimRequest, FullStorage, NewJob, Outcome, Record, Storage, Watcher


def job(id: str, queue: str = "q", priority: int = 0, delay: float = 0, **fields: Any) -> NewJob:
    fields = {"name": "task", "message": id.encode(), **fields}
    fields.setdefault("state", "scheduled" if delay else "ready")
    return NewJob(id, queue=queue, priority=priority, delay=delay, **fields)


def claim(storage: Storage, limit: int = 100, *queues: str, **request: Any) -> list[Record]:
    return storage.claim(ClaimRequest(queues or ("q",), limit, **{"lease": 60, **request}))


def ids(records: Iterable[Record]) -> list[str]:
    return [record.id for record in records]


def fail(storage: Storage, *jobs: NewJob, prunable: bool = False) -> None:
    for new in jobs:
        storage.push([new])
        [record] = claim(storage, 1, new.queue)
        storage.finish(
            [Outcome(record.claim, "fail", 1, "error\n", prunable=prunable, error="Oops")]
        )


def eventually[T](condition: Callable[[], T], seconds: float = 10) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def stored(storage: FullStorage, id: str) -> Record:
    record = storage.get(id)
    assert record, f"no job has the id {id}"
    return record


def notifications(watcher: Watcher, topic: str) -> set[str]:
    """Wait for a notification under this topic, and return all that came up to then."""
    topics: set[str] = set()

    def has_come() -> bool:
        if select.select([watcher], [], [], 0.1)[0]:
            topics.update(watcher.drain())
        return topic in topics

    eventually(has_come)
    return topics
