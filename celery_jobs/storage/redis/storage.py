"""The Redis storage. Each change is one Lua script; lua/common.lua describes the keys."""

import heapq
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.base import Watcher, check_version, new_token
from celery_jobs.storage.full import CONTROL_TOPIC, FullStorage
from celery_jobs.storage.paging import PAGE_ROWS, STEP_ROWS, by_size, list_pending
from celery_jobs.storage.records import (
    CLAIM_BYTES,
    WAITING,
    Change,
    Claim,
    ClaimRequest,
    ClaimState,
    FailureGroup,
    NewJob,
    Outcome,
    QueueCount,
    Record,
    Retention,
    Snapshot,
    State,
    Value,
)
from celery_jobs.storage.redis.memory import Memory
from celery_jobs.storage.redis.scripts import (
    Request,
    claim_lists,
    given,
    milliseconds,
    to_record,
    to_records,
)
from celery_jobs.storage.redis.server import Server

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1
MIN_SERVER_VERSION = (6, 2)
KEY_DIGITS = 13
#: How long a reading of `maxmemory`, and a count of the prunable failures, are trusted.
MEMORY_SECONDS, RECOUNT_SECONDS = 1.0, 600


class RedisStorage(FullStorage):
    def __init__(self, server: Server) -> None:
        self._server, self._prefix = server, server.prefix
        self._checked = False
        self._memory, self._memory_until = Memory(0, False), 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._server,)

    def _request(self, script: str) -> Request:
        self.check()
        return Request(self._server, script)

    def _run(self, script: str, **request: Any) -> Any:
        return self._request(script).send({k: v for k, v in request.items() if v is not None})

    def _info(self, *section: str) -> dict[str, str]:
        text = self._server.run("INFO", *section).decode(errors="replace")
        return dict(re.findall(r"(\w+):(\S*)", text))

    def check(self) -> None:
        if self._checked:
            return
        info = self._info()
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise ConfigurationError(
                f"This Redis has maxmemory-policy {policy}, and would drop jobs when it fills up; "
                "set maxmemory-policy to noeviction, or point jobs_database_url at another server"
            )
        if tuple(map(int, re.findall(r"\d+", info["redis_version"]))) < MIN_SERVER_VERSION:
            raise ConfigurationError(f"This Redis is {info['redis_version']}; use 6.2 or later")
        key = f"{self._prefix}schema_version"
        if (version := self._server.run("GET", key)) is None:
            self._server.run("SET", key, SCHEMA_VERSION, "NX")
        check_version(int(version or 0), SCHEMA_VERSION, "This Redis")
        self._checked = True

    def warnings(self) -> list[str]:
        info, found = self._info(), []
        if info.get("aof_enabled") == "0":
            found += [
                "A restart of Redis loses the jobs since its last snapshot; set appendonly yes"
            ]
        if info.get("maxmemory_policy", "").startswith("volatile") and info["maxmemory"] != "0":
            found += [
                "When this Redis fills up, it keeps jobs but drops results and the state of "
                "throttles; set maxmemory-policy to noeviction"
            ]
        return found

    def close(self) -> None:
        self._server.close()

    # The core

    def push(self, jobs: Sequence[NewJob]) -> None:
        request = self._request("push")
        # Prunable failures are bounded, and a worker that could not store one would stop draining.
        when_full = all(job.prunable for job in jobs)
        request.send({"jobs": request.jobs(jobs), "when_full": when_full}, replicated=True)

    def claim(self, demand: ClaimRequest) -> list[Record]:
        return self.finish_and_claim((), demand)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self.finish_and_claim(outcomes, ClaimRequest((), 0, 0))

    def finish_and_claim(self, outcomes: Sequence[Outcome], demand: ClaimRequest) -> list[Record]:
        request, token = self._request("turn"), new_token()
        asked = {
            **demand._asdict(),
            "token": token,
            "max_bytes": CLAIM_BYTES,
            "ended": self._ended(request, outcomes),
        }
        dropped, claimed = request.send(asked)
        _warn_of(dropped)
        return to_records(claimed, token)

    def _ended(self, request: Request, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        ended = request.outcomes(outcomes)
        if any(value.is_result for one in outcomes for value in one.values) and self.capacity():
            ended["limits"] = self._memory.result_limits()
        return ended

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        asked = {"lease": lease, "started": started, **claim_lists(claims)}
        lost = self._request("renew").send(asked, replicated=started)
        return [claims[position] for position in lost]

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
            for job in sorted(jobs, key=_failure, reverse=True):
                if any(
                    self._server.run("ZSCORE", self._prefix + one, _failure(job)) for one in lists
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

    def fetch(self, keys: list[int]) -> list[Record]:
        return to_records(self._run("fetch", keys=list(map(str, keys))))

    def retry(self, jobs: Sequence[Record]) -> int:
        request = self._request("retry")
        asked = [{**_this_failure(job), "message": request.blob(job.message)} for job in jobs]
        return int(request.send(asked, replicated=True))

    def flush(self, *, id: str | None = None, keep: int | None = None) -> int:
        if id is not None:
            return int(self._run("flush", id=id))
        before, total, deleted = self._run("clock").decode() + "~", 0, STEP_ROWS
        while deleted == STEP_ROWS:
            deleted = self._run("flush", keep=keep, before=before, limit=STEP_ROWS)
            total += deleted
        return total

    def prune_failures(self, retention: Retention) -> int:
        asked = {"record_bytes": retention.RECORD_BYTES, "recount_seconds": RECOUNT_SECONDS}
        total, deleted = 0, STEP_ROWS
        while deleted == STEP_ROWS:
            deleted = self._run("prune", limit=STEP_ROWS, **asdict(retention), **asked)
            total += deleted
        return total

    def count(self, queue: str | None = None) -> int:
        return int(self._run("count", queue=queue))

    # Listing and inspecting

    def pending(
        self, queue: str | None = None, states: Sequence[State] = WAITING
    ) -> Iterator[Record]:
        def stream(name: str) -> Iterator[tuple[int, int, int]]:
            for place, size in self._pages(name, False):
                yield int(place[3:]), size, 500 - int(place[:3])

        queues = self.queues() if queue is None else [queue]
        streams: list[Any] = [stream(f"{s}:{q}") for s in states if s != "running" for q in queues]
        if "running" in states:
            running = [(job.key, 0, job.priority) for job in self._running() if job.queue in queues]
            streams.append(sorted(running, key=lambda row: (-row[2], row[0])))
        return list_pending(streams, states, self.fetch)

    def _running(self) -> list[Record]:
        return [to_record(text, None, b"", "?") for text in self._run("running")]

    def queues(self) -> list[str]:
        return sorted(self._set("queues"))

    def _set(self, name: str) -> set[str]:
        return {member.decode() for member in self._server.run("SMEMBERS", self._prefix + name)}

    def get(self, id: str) -> Record | None:
        return max(to_records(self._run("fetch", id=id)), default=None)

    def blocked_heads(self, cursor: str | None, limit: int) -> tuple[str | None, list[Record]]:
        heads: dict[tuple[str | None, str], Record] = {}
        for job in self.pending(None, ("ready", "blocked")):
            heads.setdefault((job.line, job.queue), job._replace(message=b"", errors=""))
        return None, [job for job in heads.values() if job.state == "blocked"]

    def find(self, ids: Sequence[str]) -> list[Record]:
        found = [job for id in set(ids) for job in to_records(self._run("fetch", id=id))]
        return sorted(job._replace(message=b"", errors="") for job in found)

    def reap_before(self, instant: float) -> None:
        self.reap()

    def set_ttl(self, names: Sequence[str], ttl: float | None) -> None:
        for name in map(self._value, names):
            self._server.run(*(("PEXPIRE", name, milliseconds(ttl)) if ttl else ("PERSIST", name)))

    def cancel(self, keys: Sequence[int]) -> None:
        self._request("cancel").send(list(map(str, keys)), replicated=True)
        self._server.run("PUBLISH", f"{self._prefix}news", CONTROL_TOPIC)

    def purge(self, queue: str) -> int:
        asked, total = (
            {"queue": queue, "before": self._run("clock").decode(), "limit": STEP_ROWS},
            0,
        )
        for state in WAITING:
            cursor = "-"
            while cursor:
                purged, last = self._run("purge", state=state, cursor=cursor, **asked)
                total, cursor = total + purged, last and f"({last.decode()}"
        return total

    def queue_counts(self) -> list[QueueCount]:
        running = defaultdict(list)
        for job in self._running():
            running[job.queue].append(job)
        return [
            QueueCount(queue.decode(), state.decode(), jobs, float(since))
            for queue, state, jobs, since in self._run("tallies")
        ] + [
            QueueCount(queue, "running", len(jobs), min(jobs).available_at)
            for queue, jobs in running.items()
        ]

    def failure_groups(self) -> list[FailureGroup]:
        return [
            FailureGroup._make([*group.decode().split("\0"), jobs, float(last[:-KEY_DIGITS])])
            for group, jobs, last in self._run("failure_groups")
        ]

    def delete(self, jobs: Sequence[Record]) -> int:
        return int(self._request("delete").send(list(map(_this_failure, jobs))))

    def rewrite(self, pairs: Sequence[tuple[Record, Record]]) -> int:
        request = self._request("rewrite")
        asked = [
            given(
                key=str(old.key),
                old_message=request.blob(old.message),
                old_errors=old.errors,
                message=request.blob(new.message),
                errors=new.errors,
            )
            for old, new in pairs
        ]
        return int(request.send(asked))

    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        run, start, cursor = self._server.run, self._value(""), None
        pattern = re.sub(r"[*?\[\]\\]", r"\\\g<0>", start + prefix) + "*"
        while cursor != b"0":
            cursor, keys = run(
                "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string"
            )
            for key in keys:
                ttl, value = run("PTTL", key), run("GET", key)
                if value is not None:
                    yield key.decode().removeprefix(start), value, ttl / 1000 if ttl >= 0 else None

    # Wake-ups, values and notices

    def watch(self) -> Watcher | None:
        return self._server.subscribe(f"{self._prefix}news")

    def next_due(self, queues: Sequence[str]) -> float | None:
        wait = self._request("next_due").send(list(queues))
        return None if wait is None else max(0.0, float(wait))

    def _value(self, name: str) -> str:
        return f"{self._prefix}value:{name}"

    def get_values(self, names: Sequence[str]) -> list[bytes | None]:
        return list(self._server.run("MGET", *map(self._value, names))) if names else []

    def set_value(self, name: str, value: bytes, ttl: float | None) -> None:
        request = self._request("set_values")
        request.send({"values": request.values([Value(name, value, ttl)])})

    def delete_value(self, name: str) -> None:
        self._server.run("DEL", self._value(name))

    def add_member(self, name: str, member: str, ttl: float | None) -> int:
        return int(self._run("add_member", name=name, member=member, ttl=milliseconds(ttl)))

    def members(self, name: str) -> set[str]:
        return self._set(f"value:{name}")

    def publish(self, board: str, notice: bytes) -> None:
        request = self._request("post")
        request.blob(notice)
        request.send({"board": board, "ttl": self.MESSAGE_SECONDS * 1000})

    def read_published(self, board: str, cursor: str | None) -> tuple[str, list[bytes]]:
        stream = f"{self._prefix}board:{board}"
        if cursor is None:
            last = self._server.run("XREVRANGE", stream, "+", "-", "COUNT", 1)
            return last[0][0].decode() if last else "0-0", []
        entries = self._server.run("XRANGE", stream, f"({cursor}", "+", "COUNT", PAGE_ROWS)
        return entries[-1][0].decode() if entries else cursor, [fields[1] for _, fields in entries]

    # The memory limit

    def capacity(self) -> int:
        if time.monotonic() >= self._memory_until:
            info = self._info("memory")
            evicts = info.get("maxmemory_policy", "").startswith("volatile")
            self._memory = Memory(int(info.get("maxmemory", 0)), evicts)
            self._memory_until = time.monotonic() + MEMORY_SECONDS
        return self._memory.limit

    def evicts(self) -> bool:
        return bool(self.capacity()) and self._memory.evicts

    def check_room(self) -> None:
        self._server.run("SETRANGE", f"{self._prefix}nothing", 0, "")  # This makes no key.

    def set_result(self, result: Value) -> bool:
        request = self._request("set_values")
        values = request.values([result._replace(data=result.data or b"", is_result=True)])
        limits = self.capacity() and self._memory.result_limits()
        return not request.send(given(values=values, limits=limits))

    # Coordination

    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot:
        now, values, jobs = self._run("look", names=list(names), **claim_lists(claims))
        found = (
            (claim, json.loads(text)) for claim, text in zip(claims, jobs, strict=True) if text
        )
        held = {claim: ClaimState(job.get("ties", ""), "cancelled" in job) for claim, job in found}
        return Snapshot(float(now), dict(zip(names, values, strict=True)), held)

    def commit(self, change: Change) -> bool:
        request = self._request("commit")
        asked = {
            **claim_lists(change.claims),
            "expected": request.values([Value(*pair) for pair in change.expected.items()]),
            "values": request.values([Value(name, *new) for name, new in change.values.items()]),
            "ties": [
                given(key=str(k), token=t, ties=ties) for (k, t), ties in change.locks.items()
            ],
            "ended": self._ended(request, change.outcomes),
            "jobs": request.jobs(change.jobs),
            "cancel": list(map(str, change.cancel)),
            "wakes": change.wakes,
        }
        dropped = request.send(asked, replicated=change.must_last)
        _warn_of(dropped or ())
        return dropped is not None

    def peek_wait_queue(self, line: str, queue: str, limit: int) -> list[float]:
        return (
            list(map(float, self._run("peek", line=line, queue=queue, limit=limit)))
            if limit
            else []
        )

    def claim_wait_queue(self, line: str, queue: str, limit: int, lease: float) -> list[Record]:
        asked = {"line": line, "queue": queue, "limit": limit, "lease": lease, "token": new_token()}
        return to_records(self._run("claim_line", **asked), str(asked["token"]))

    def set_paused(self, queue: str, paused: bool) -> None:
        asked = {"queue": queue, "paused": paused, "news": CONTROL_TOPIC}
        self._request("pause").send(asked, replicated=True)

    def paused(self) -> set[str]:
        return self._set("paused")


def _failure(job: Record) -> str:
    return f"{job.failed_at:.6f}{job.key}"


def _this_failure(job: Record) -> dict[str, str]:
    return {"key": str(job.key), "failed_at": f"{job.failed_at:.6f}"}


def _warn_of(dropped: Sequence[bytes]) -> None:
    for name in dropped:
        logger.warning("Redis has no room for the result %s; raise maxmemory", name.decode())
