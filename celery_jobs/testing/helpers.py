"""Shorthand for the contract suite."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pytest

from celery_jobs.storage import ClaimRequest, NewJob, Outcome, Record, Storage

T = TypeVar("T")


def job(id: str, queue: str = "q", priority: int = 0, delay: float = 0, **fields: Any) -> NewJob:
    fields = {"name": "task", "message": id.encode(), **fields}
    fields.setdefault("state", "scheduled" if delay else "ready")
    return NewJob(id, queue=queue, priority=priority, delay=delay, **fields)


def claim(storage: Storage, limit: int = 100, *queues: str, **demand: Any) -> list[Record]:
    return storage.claim(ClaimRequest(queues or ("q",), limit, **{"lease": 60, **demand}))


def ids(records: Iterable[Record]) -> list[str]:
    return [record.id for record in records]


def fail(storage: Storage, *jobs: NewJob, prunable: bool = False) -> None:
    for new in jobs:
        storage.push([new])
        [record] = claim(storage, 1, new.queue)
        storage.finish(
            [Outcome(record.claim, "fail", 1, "error\n", prunable=prunable, error="Oops")]
        )


def eventually(condition: Callable[[], T], seconds: float = 10) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def require(storage: Any, part: type) -> None:
    if not isinstance(storage, part):
        pytest.skip(f"{type(storage).__name__} is not {part.__name__}")
