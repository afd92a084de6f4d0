"""Claims the other jobs of a bulk call, in the process that holds the claims."""

import math
from collections import deque
from collections.abc import Collection
from itertools import islice

from celery.worker import state

from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.flow import admission
from celery_jobs.flow.gate import Gate
from celery_jobs.flow.names import scope_of, state_key
from celery_jobs.flow.rule import Refusal, StartRequest
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Change, Outcome, Record, Wake, require_full
from celery_jobs.storage.records import MAX_PRIORITY
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.revocation import has_revoked_stamp, reason_to_stop


def gate_wait_queues(runtime: Runtime, names: Collection[str], queue: str) -> list[str]:
    """The wait queues in which these Jobs wait for their gates. A bulk Job has one per scope."""
    found = {state_key(Gate.kind, name, None, runtime.flow_salt) for name in names}
    waiting = require_full(runtime.storage, "A gate").pending(queue, ("blocked", "scheduled"))
    found |= {job.wait_queue for job in waiting if job.wait_queue and job.name in names}
    return sorted(name for name in found if name.startswith(Gate.kind))


def gather(leader: Attempt, claims: Claims, nearby: deque[Record], limit: int | None) -> bool:
    """Give `leader` its members. Return False if its gate is shut, and it has gone back to wait.

    `nearby` holds jobs that are claimed and not yet delivered. The call takes its own kind from
    there, and leaves there any that need a delivery of their own.
    """
    assert leader.record
    if leader.record.started or reason_to_stop(leader, claims):
        return True  # It ends alone, and takes no other job with it.
    size = min(leader.rules.bulk_size, limit or leader.rules.bulk_size)
    return _Gathering(leader, leader.record, claims, size).run(nearby)


class _Gathering:
    def __init__(self, leader: Attempt, record: Record, claims: Claims, size: int) -> None:
        self._leader, self._record, self._claims, self._size = leader, record, claims, size
        self._storage = require_full(claims.storage, f"{record.name}'s bulk option")
        self._jobs = [record]

    def run(self, nearby: deque[Record]) -> bool:
        leader, claims = self._leader, self._claims
        try:
            with claims.health.contact():
                salt = leader.runtime.flow_salt
                self._wait_queue = state_key(Gate.kind, leader.name, None, salt, leader.scope)
                self._take_from(nearby)
                blocked = self._fill()
        except QueueUnavailable:
            for job in self._jobs:
                claims.give_back(job)
            return False
        for job in blocked:
            claims.forget(job.claim)
        leader.members = self._members(nearby)
        return self._record.claim in claims.open

    def _take_from(self, nearby: deque[Record]) -> None:
        found = list(islice(filter(self._can_join, nearby), self._size - 1))
        for job in found:
            nearby.remove(job)
        self._jobs += found

    def _fill(self) -> list[Record]:
        """Claim more jobs, and return those that have been put back in the wait queue."""
        record, jobs, storage, name = self._record, self._jobs, self._storage, self._wait_queue
        if record.wait_queue != name and len(jobs) < self._size:
            self._take_from_the_queue()
        if record.wait_queue and record.wait_queue != name:  # The scope headers have changed.
            storage.commit(Change(wakes=[Wake(record.wait_queue, record.queue, self._size)]))
        opened_at = math.inf if self._leader.is_forced else self._pass_gate()
        if opened_at is None:
            return jobs
        lease = self._claims.leases.seconds
        taken = storage.claim_wait_queue(name, record.queue, self._size - len(jobs), lease)
        self._claims.hold(taken)
        jobs += taken
        if late := [job for job in taken if job.available_at > opened_at]:
            outcomes = [Outcome(job.claim, "block", wait_queue=name) for job in late]
            storage.commit(Change(outcomes=outcomes, wakes=[Wake(name, record.queue)]))
        return late

    def _can_join(self, job: Record) -> bool:
        """A first sorting, which spares most jobs a look at their message. Decoding decides."""
        if (job.name, job.queue) != (self._record.name, self._record.queue):
            return False
        names = self._leader.runtime.settings.scope_headers
        return (
            job.wait_queue == self._wait_queue
            or scope_of(StoredMessage(job).headers, names) == self._leader.scope
        )

    def _take_from_the_queue(self) -> None:
        """Jobs whose sender did not know them as bulk ones are in no wait queue."""
        most = self._size - len(self._jobs)
        for job in self._claims.take([self._record.queue], most, -MAX_PRIORITY):
            if self._can_join(job):
                self._jobs.append(job)
            else:
                self._claims.give_back(job)

    def _pass_gate(self) -> float | None:
        """When the run that the jobs belong to was opened. None after blocking them."""
        gate, jobs, name = self._leader.rules.gate, self._jobs, self._wait_queue
        if gate.is_always_open:
            return math.inf
        request = StartRequest(self._record, {"gate": name})

        def decide(transaction: Transaction) -> float | None:
            due = [job.available_at for job in jobs]
            refusal: Refusal | None = gate.check_group(transaction, request, due)
            if refusal is None:
                return float(gate.opened_at(transaction, request))
            admission.block(transaction, jobs, name, refusal)
            return None

        names = [f"{name}:{self._record.queue}"]
        return transact(self._storage, decide, names, [job.claim for job in jobs])

    def _members(self, nearby: deque[Record]) -> list[Attempt]:
        """Their messages are left for the pool to decode: this process may feed many children."""
        leader, claims = self._leader, self._claims
        ids, members = {leader.id}, []
        for job in self._jobs[1:]:
            if job.claim not in claims.open:
                continue
            is_revoked = state.revoked_stamps and has_revoked_stamp(StoredMessage(job).headers)
            if job.started or job.cancelled or job.id in state.revoked or is_revoked:
                nearby.append(job)
            elif job.id in ids:  # The handler's mapping goes by id.
                claims.give_back(job)
            else:
                ids.add(job.id)
                claims.members.add(job.claim)
                members.append(claims.introduce(Attempt.of(job, leader.runtime)))
                members[-1].assign(leader.task)
        return members
