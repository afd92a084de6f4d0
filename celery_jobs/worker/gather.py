"""Claims the other jobs of a bulk call, in the process that holds the claims."""

from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import Any

from celery.worker import state

from celery_jobs import timing
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.outcome import SKIPPED
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.flow import engine
from celery_jobs.flow.gate import Gate
from celery_jobs.flow.names import scope_of, state_key
from celery_jobs.flow.rule import Refusal, StartRequest
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.runtime import Runtime
from celery_jobs.storage import (
    Change,
    FullStorage,
    Outcome,
    Record,
    Wake,
    require_full,
)
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.delivery import StoredDelivery


def gate_lines(runtime: Runtime, names: Collection[str], queue: str) -> list[str]:
    """The lines in which these Jobs wait for their gates. A bulk Job has one for each scope."""
    lines = {state_key(Gate.kind, name, None, runtime.flow_salt) for name in names}
    if isinstance(storage := runtime.storage, FullStorage):
        waiting = storage.pending(queue, ("blocked", "scheduled"))
        lines |= {job.line for job in waiting if job.line and job.name in names}
    return sorted(line for line in lines if line.startswith(Gate.kind))


def _gate_line(leader: StoredDelivery) -> str:
    return state_key(Gate.kind, leader.name, None, leader.runtime.flow_salt, leader.scope)


def gather(
    leader: StoredDelivery, message: Any, nearby: deque[Record], limit: int | None = None
) -> bool:
    """Give `leader` its followers. Return False if its gate is shut, and it has gone back to wait.

    `nearby` holds jobs that are claimed and not yet delivered. The call takes its own kind from
    there, and leaves there any that need a delivery of their own.
    """
    if is_stopped(leader.job) or may_be_stopped(message.headers):
        return True
    job, claims, rules = leader.job, leader.claims, leader.task.flow_rules
    require_full(claims.storage, f"{job.name}'s bulk option")
    size = min(rules.bulk_size, limit or rules.bulk_size)
    hand = [job]
    try:
        with claims.contact():
            hand += _same_kind(leader, nearby, size - 1)
            leaving = _fill(leader, hand, size)
    except QueueUnavailable:
        for one in hand:
            claims.settle(Outcome(one.claim, "release"))
        return False
    for one in leaving:
        claims.forget(one.claim)
    claims.fronts.pop(job.claim, None)
    leader.followers = _followers(
        leader, [one for one in hand[1:] if one.claim in claims.open], nearby
    )
    return leader.is_open


def _fill(leader: StoredDelivery, hand: list[Record], size: int) -> list[Record]:
    """Add to `hand`, and return those of it that have been put back in the line."""
    job, claims = leader.job, leader.claims
    storage, line = require_full(claims.storage, "bulk"), _gate_line(leader)
    if job.line != line and len(hand) < size:
        hand += _from_the_queue(leader, size - len(hand))
    if job.line and job.line != line:  # The scope headers have changed since it lined up.
        storage.commit(Change(wakes=[Wake(job.line, job.queue, size)]))
    opened = float("inf") if leader.forced else _pass_gate(leader, line, hand)
    if opened is None:
        return hand
    taken = storage.claim_wait_queue(line, job.queue, size - len(hand), claims.lease)
    claims.hold(taken)
    hand += taken
    late = [one for one in taken if one.available_at > opened]
    if late:
        outcomes = [Outcome(one.claim, "block", wait_queue=line) for one in late]
        storage.commit(Change(outcomes=outcomes, wakes=[Wake(line, job.queue)]))
    return late


# Celery's request drops or fails these, and should not take others down with them.


def is_stopped(job: Record) -> bool:
    return job.started or job.cancelled or job.id in state.revoked


def may_be_stopped(headers: dict[str, Any]) -> bool:
    return bool(timing.has_expired(headers) or (state.revoked_stamps and headers.get("stamps")))


def _can_join(leader: StoredDelivery, job: Record, line: str) -> bool:
    """A first sorting, which spares most jobs a look at their message. `bulk.read` decides."""
    if (job.name, job.queue) != (leader.job.name, leader.job.queue):
        return False
    names = leader.runtime.settings.scope_headers
    return job.line == line or (
        scope_of(StoredMessage(job, leader.claims).headers, names) == leader.scope
    )


def _same_kind(leader: StoredDelivery, nearby: deque[Record], most: int) -> list[Record]:
    line = _gate_line(leader)
    found = list(islice((one for one in nearby if _can_join(leader, one, line)), most))
    for one in found:
        nearby.remove(one)
    return found


def _from_the_queue(leader: StoredDelivery, most: int) -> list[Record]:
    """Jobs whose sender did not know them as bulk ones stand in the queue, not in the line."""
    claims, line, found = leader.claims, _gate_line(leader), []
    for other in claims.take([leader.job.queue], most, -MAX_PRIORITY, reap=False):
        if _can_join(leader, other, line):
            found.append(other)
        else:
            claims.settle(Outcome(other.claim, "release"))
    return found


def _pass_gate(leader: StoredDelivery, line: str, hand: list[Record]) -> float | None:
    """When the run that they belong to was opened. None after blocking them."""
    gate, entrant = leader.task.flow_rules.gate, StartRequest(leader.job, {"gate": line})
    if gate.is_always_open:
        return float("inf")

    def decide(transaction: Transaction) -> float | None:
        refusal: Refusal | None = gate.check_group(
            transaction, entrant, [j.available_at for j in hand]
        )
        if refusal is None:
            return float(gate.opened_at(transaction, entrant))
        engine.block(transaction, hand, line, refusal)
        return None

    storage = require_full(leader.claims.storage, "A gate")
    return transact(storage, decide, [f"{line}:{leader.job.queue}"], [job.claim for job in hand])


def _followers(
    leader: StoredDelivery, jobs: list[Record], nearby: deque[Record]
) -> list[StoredDelivery]:
    """Their messages are left for the pool to read, as this process may feed many children."""
    claims, ids, followers = leader.claims, {leader.id}, []
    for job in jobs:
        stamped = state.revoked_stamps and may_be_stopped(StoredMessage(job, claims).headers)
        if stamped or is_stopped(job):
            nearby.append(job)
            continue
        follower = StoredDelivery(job, claims, leader.runtime)
        follower.assign(leader.task)
        if job.id in ids:
            follower.end(SKIPPED)
            continue
        follower.secret = leader.secret
        ids.add(job.id)
        claims.riding.add(follower.claim)
        claims.fronts.pop(follower.claim, None)
        followers.append(follower)
    return followers
