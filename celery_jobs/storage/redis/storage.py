"""The Redis storage: the calls that change jobs. Each change is one Lua script."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from celery_jobs.storage.base import Watcher, new_token
from celery_jobs.storage.counters import Take, Taken
from celery_jobs.storage.full import CONTROL_TOPIC, LISTENERS
from celery_jobs.storage.paging import STEP_ROWS
from celery_jobs.storage.records import (
    CLAIM_BYTES,
    WAITING,
    Change,
    Claim,
    ClaimRequest,
    ClaimState,
    NewJob,
    Outcome,
    Record,
    Retention,
    Snapshot,
    Value,
)
from celery_jobs.storage.redis.base import warn_of_dropped
from celery_jobs.storage.redis.encoding import (
    MAX_SECONDS,
    Payload,
    claim_lists,
    counter_fields,
    failure_fields,
    given,
    prefix_pattern,
    seconds,
    to_record,
    to_records,
)
from celery_jobs.storage.redis.history import RedisHistory
from celery_jobs.storage.redis.listing import RedisListing
from celery_jobs.storage.redis.values import RedisValues

#: How long a count of the prunable failures is trusted.
RECOUNT_SECONDS = 600
#: How many of the database's keys each pass of `blocked_heads` searches for unindexed wait queues.
SCAN_KEYS = 5000
#: A claimed message above this size is read by a command of its own.
LARGE_BYTES = 100_000


class RedisStorage(RedisHistory, RedisListing, RedisValues):
    drops_results = True

    def push(self, jobs: Sequence[NewJob]) -> None:
        payload = Payload()
        request = {
            "jobs": payload.jobs(jobs),
            # Prunable failures are bounded, and a worker that cannot store one stops draining.
            "when_full": all(map(attrgetter("prunable"), jobs)),
            "seen_key": self._seen_key,
        }
        last_key = self._send("push", request, payload, replicated=True)
        self._seen_key = max(self._seen_key, last_key)

    def claim(self, request: ClaimRequest) -> list[Record]:
        return self.finish_and_claim((), request)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self.finish_and_claim(outcomes, ClaimRequest((), 0, 0))

    def finish_and_claim(self, outcomes: Sequence[Outcome], request: ClaimRequest) -> list[Record]:
        payload, token = Payload(), new_token()
        asked = {
            "queues": request.queues,
            "limit": request.limit,
            "reap": request.reap,
            "min_priority": request.min_priority,
            "lease": seconds(request.lease),
            "token": token,
            "max_bytes": CLAIM_BYTES,
            "listeners": LISTENERS,
            "large_bytes": LARGE_BYTES,
            "ended": self._ended(payload, outcomes),
            "seen_key": self._seen_key,
        }
        dropped, listeners, claimed = self._send("finish_and_claim", asked, payload)
        self.has_listeners = bool(listeners), time.monotonic()
        warn_of_dropped(dropped)
        jobs = to_records(claimed, token)
        if jobs:
            self._seen_key = max(self._seen_key, jobs[-1].key)
        return self._with_large_messages(jobs) if None in claimed[2] else jobs

    def _with_large_messages(self, jobs: list[Record]) -> list[Record]:
        """A job that has gone in the meantime, because its lease has ended, is left out."""
        keys = [job.key for job in jobs if job.message is None]
        messages = self._server.run("HMGET", f"{self._prefix}messages", *keys)
        found = dict(zip(keys, messages, strict=True))
        whole = (job._replace(message=found.get(job.key, job.message)) for job in jobs)
        return [job for job in whole if job.message is not None]

    def _ended(self, payload: Payload, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        ended = payload.outcomes(outcomes)
        if entries := {n: one.entry for n, one in enumerate(outcomes, 1) if one.entry}:
            history = self._history(payload, list(entries.values()))
            ended["history"] = history | {"owners": list(entries)}
        if payload.has_results and (limits := self._result_limits()):
            ended["limits"] = limits
        return ended

    def renew(self, claims: Sequence[Claim], lease: float, *, started: bool = False) -> list[Claim]:
        request = {"lease": seconds(lease), "started": started, **claim_lists(claims)}
        return [claims[position] for position in self._send("renew", request, replicated=started)]

    def when_a_lease_has_ended(self) -> float | None:
        now = self._run("when_a_lease_has_ended")
        return None if now is None else float(now)

    def reap_before(self, instant: float) -> None:
        instant = min(max(instant, 0), MAX_SECONDS)  # JSON has no infinity.
        while self._run("reap", instant=instant, limit=STEP_ROWS) == STEP_ROWS:
            pass

    def set_lost(self, lost: Mapping[Claim, int]) -> None:
        self._send("set_lost", {"lost": list(lost.values()), **claim_lists(list(lost))})

    def set_job_state(self, claim: Claim, name: str, data: bytes) -> bool:
        payload = Payload()
        request = {
            "key": str(claim.key),
            "token": claim.token,
            "name": name,
            "data": payload.blob(data),
        }
        return bool(self._send("set_job_state", request, payload, replicated=True))

    def job_state(self, key: int) -> dict[str, bytes]:
        reply = self._run("job_state", key=str(key))
        return {name.decode(): data for name, data in zip(reply[::2], reply[1::2], strict=True)}

    def watch(self) -> Watcher | None:
        return self._server.subscribe(f"{self._prefix}news")

    def next_due(self, queues: Sequence[str]) -> float | None:
        wait = self._send("next_due", list(queues))
        return None if wait is None else max(0.0, float(wait))

    def cancel(self, keys: Sequence[int]) -> list[Claim]:
        request = {"keys": list(map(str, set(keys))), "control_topic": CONTROL_TOPIC}
        marked = self._send("cancel", request, replicated=True)
        return [Claim(int(key), token.decode()) for key, token in marked]

    def make_due(self, keys: Sequence[int]) -> int:
        return int(self._send("make_due", list(map(str, keys)), replicated=True))

    def purge(self, queue: str) -> int:
        asked = {"queue": queue, "before": self._run("clock").decode(), "limit": STEP_ROWS}
        total = 0
        for state in WAITING:
            cursor = "-"
            while cursor:
                purged, last = self._run("purge", state=state, cursor=cursor, **asked)
                total, cursor = total + purged, last and f"({last.decode()}"
        return total

    def set_paused(self, queue: str, paused: bool) -> None:
        request = {"queue": queue, "paused": paused, "control_topic": CONTROL_TOPIC}
        self._send("pause", request, replicated=True)

    def paused(self) -> set[str]:
        return self._set("paused")

    def retry(self, jobs: Sequence[Record]) -> int:
        payload = Payload()
        request = [{**failure_fields(job), "message": payload.blob(job.message)} for job in jobs]
        return int(self._send("retry", request, payload, replicated=True))

    def delete(self, jobs: Sequence[Record]) -> int:
        return int(self._send("delete", list(map(failure_fields, jobs))))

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

    def rewrite(self, pairs: Sequence[tuple[Record, Record]]) -> int:
        payload = Payload()
        asked = [
            given(
                key=str(old.key),
                old_message=payload.blob(old.message),
                old_errors=old.errors,
                message=payload.blob(new.message),
                errors=new.errors,
            )
            for old, new in pairs
        ]
        return int(self._send("rewrite", asked, payload))

    def snapshot(self, names: Sequence[str], claims: Sequence[Claim] = ()) -> Snapshot:
        now, values, jobs = self._run("snapshot", names=list(names), **claim_lists(claims))
        found = (
            (claim, json.loads(text)) for claim, text in zip(claims, jobs, strict=True) if text
        )
        held = {claim: ClaimState(job.get("ties", ""), "cancelled" in job) for claim, job in found}
        return Snapshot(float(now), dict(zip(names, values, strict=True)), held)

    def commit_and_take(self, change: Change, takes: Sequence[Take]) -> list[Taken] | None:
        payload = Payload()
        request = {
            **claim_lists(change.claims),
            "expected": payload.values([Value(*pair) for pair in change.expected.items()]),
            "values": payload.values([Value(name, *new) for name, new in change.values.items()]),
            "locks": [
                given(key=str(claim.key), token=claim.token, locks=locks)
                for claim, locks in change.locks.items()
            ],
            "ended": self._ended(payload, change.outcomes),
            "jobs": payload.jobs(change.jobs),
            "cancel": list(map(str, change.cancel)),
            "wakes": [{**wake._asdict(), "delay": seconds(wake.delay)} for wake in change.wakes],
            **counter_fields(change, takes),
            "control_topic": CONTROL_TOPIC,
            "seen_key": self._seen_key,
        }
        reply = self._send("commit", request, payload, replicated=change.must_last or bool(takes))
        taken, dropped = reply or (None, ())
        warn_of_dropped(dropped)
        return (
            None
            if taken is None
            else [Taken(int(n), float(ends), int(left)) for n, ends, left in taken]
        )

    def peek_wait_queue(self, wait_queue: str, queue: str, limit: int) -> list[float]:
        if not limit:
            return []
        found = self._run("peek_wait_queue", wait_queue=wait_queue, queue=queue, limit=limit)
        return list(map(float, found))

    def claim_wait_queue(
        self, wait_queue: str, queue: str, limit: int, lease: float
    ) -> list[Record]:
        token = new_token()
        request = {
            "wait_queue": wait_queue,
            "queue": queue,
            "limit": limit,
            "lease": seconds(lease),
        }
        return to_records(self._run("claim_wait_queue", token=token, **request), token)

    def blocked_heads(self, cursor: str | None, limit: int) -> tuple[str | None, list[Record]]:
        pattern = prefix_pattern(f"{self._prefix}line:")
        last, heads = self._run(
            "blocked_heads", cursor=cursor, limit=limit, pattern=pattern, scan_keys=SCAN_KEYS
        )
        return last and last.decode(), [to_record(fields, None, b"", None) for fields in heads]
