"""Finding, listing and counting the jobs in Redis."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from celery_jobs.storage.paging import PAGE_ROWS, STEP_ROWS, by_size, list_pending
from celery_jobs.storage.records import (
    WAITING,
    FailureGroup,
    QueueCount,
    Record,
    State,
)
from celery_jobs.storage.redis.base import RedisBase
from celery_jobs.storage.redis.encoding import (
    failure_member,
    to_record,
    to_records,
)

KEY_DIGITS = 13


class RedisListing(RedisBase):
    def get(self, id: str) -> Record | None:
        return max(to_records(self._run("fetch", id=id)), default=None)

    def find(self, ids: Sequence[str]) -> list[Record]:
        distinct, found = list(set(ids)), []
        for start in range(0, len(distinct), STEP_ROWS):
            found += _without_bodies(*self._send("find", distinct[start : start + STEP_ROWS]))
        return sorted(found, key=attrgetter("key"))

    def fetch(self, keys: list[int]) -> list[Record]:
        return to_records(self._run("fetch", keys=list(map(str, keys))))

    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        def stream(name: str) -> Iterator[tuple[int, int, int]]:
            for place, size in self._pages(name, False):
                yield int(place[3:]), size, 500 - int(place[:3])

        queues = self.queues() if queue is None else [queue]
        streams: list[Any] = [stream(f"{s}:{q}") for s in states if s != "running" for q in queues]
        if "running" in states:
            running = [(job.key, 0, job.priority) for job in self.claimed() if job.queue in queues]
            streams.append(sorted(running, key=lambda row: (-row[2], row[0])))
        return list_pending(streams, states, self.fetch)

    def failed(
        self,
        *,
        queue: str | None = None,
        name: str | None = None,
        error: str | None = None,
        id: str | None = None,
    ) -> Iterator[Record]:
        lists = ["failed"]
        if (wanted := (queue, name, error)) != (None, None, None):
            lists = [
                "group:" + "\0".join(group[:3])
                for group in self.failure_groups()
                if all(one in (None, found) for one, found in zip(wanted, group, strict=False))
            ]
        if id is not None:
            jobs = [job for job in to_records(self._run("fetch", id=id)) if job.state == "failed"]
            for job in sorted(jobs, key=failure_member, reverse=True):
                if any(
                    self._server.run("ZSCORE", self._prefix + one, failure_member(job))
                    for one in lists
                ):
                    yield job
            return
        # With many groups, each gets a smaller page, so that the first job comes as soon.
        size = max(20, PAGE_ROWS // max(1, len(lists)))
        merged = heapq.merge(*(self._pages(one, True, size) for one in lists), reverse=True)
        rows = ((int(member[-KEY_DIGITS:]), size) for member, size in merged)
        yield from (job for job in by_size(rows, self.fetch) if job.state == "failed")

    def _pages(self, name: str, reverse: bool, size: int = PAGE_ROWS) -> Iterator[list[Any]]:
        cursor = "+" if reverse else "-"
        while page := self._run("page", list=name, cursor=cursor, reverse=reverse, limit=size):
            yield from page
            cursor = f"({page[-1][0].decode()}"

    def claimed(self) -> list[Record]:
        return _without_bodies(*self._run("claimed"))

    def queues(self) -> list[str]:
        return sorted(self._set("queues"))

    def count(self, queue: str | None = None) -> int:
        return int(self._run("count", queue=queue))

    def queue_counts(self) -> list[QueueCount]:
        running = defaultdict(list)
        for job in self.claimed():
            running[job.queue].append(job)
        return [
            QueueCount(queue.decode(), state.decode(), jobs, float(since), overdue)
            for queue, state, jobs, since, overdue in self._run("queue_counts", steps=STEP_ROWS)
        ] + [
            QueueCount(queue, "running", len(jobs), min(jobs).available_at)
            for queue, jobs in running.items()
        ]

    def failure_groups(self) -> list[FailureGroup]:
        return [
            FailureGroup._make(
                [*group.decode().split("\0"), jobs, *(float(one[:-KEY_DIGITS]) for one in ends)]
            )
            for group, jobs, *ends in self._run("failure_groups")
        ]


def _without_bodies(jobs: list[bytes], tokens: list[bytes | None]) -> list[Record]:
    return [
        to_record(fields, None, b"", token.decode() if token else None)
        for fields, token in zip(jobs, tokens, strict=True)
    ]
