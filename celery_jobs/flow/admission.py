"""Decides whether a claimed job may start.

A `Take` asks the storage for room under throttles and concurrency limits in one atomic step, and
blocks the job if there is none.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from celery_jobs.flow.engine import as_claimed, lock_keys, rules_of, save_locks
from celery_jobs.flow.locks import Locks, parse_locks
from celery_jobs.flow.rule import Refusal, StartRequest
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.transaction import Assumed, Transaction, transact
from celery_jobs.storage import (
    Claim,
    FullStorage,
    NewJob,
    Outcome,
    Record,
)
from celery_jobs.storage.counters import Limit, Take, Taken

#: How many jobs are woken by one that leaves their wait queue.
MAX_WOKEN_JOBS = 8


class Verdict(NamedTuple):
    """A claim in neither list has ended: its job waits in the storage, or is another worker's."""

    admitted: list[Claim]
    dropped: list[Claim]


def needs_admission(rules: Rules | None, job: Record) -> bool:
    """False where the job's locks, if it has any, matter only as it is stored and as it ends."""
    if job.wait_queue or (rules and rules.has_wait_queue):
        return True
    locks = rules_of(parse_locks(job.locks))
    return any(rule.is_checked_at_start or rule.acts_at_start(lock) for rule, lock in locks)


def admit(
    storage: FullStorage, rules: Rules | None, requests: list[StartRequest], *, skip_gate: bool
) -> Verdict:
    """Decide whether a job may start. Several requests are one call of a bulk Job's handler."""
    first, gate = requests[0], rules.gate if rules and not skip_gate else None
    limits = _limits(rules, first) if rules else []
    jobs = [request.job for request in requests]

    def decide(transaction: Transaction) -> tuple[Transaction, list[Record], list[Claim]]:
        locks = {claim: parse_locks(state.locks) for claim, state in transaction.held.items()}
        group, dropped = [], []
        for job in jobs:
            if job.claim not in locks:
                continue
            if transaction.is_cancelled(job) or _is_forbidden(transaction, job, locks[job.claim]):
                dropped.append(job.claim)
            else:
                group.append(job)
        if not group:
            return transaction, [], dropped
        leader, keys = group[0], first.keys
        # The wait queues that need no wake-up here: the `Take` or the next bulk call wakes them.
        covered = {limit.wait_queue for limit in limits}
        covered.update([keys["gate"]] if rules and rules.bulk_size else [])
        if gate and (refusal := gate.check_group(transaction, first, [leader.available_at])):
            block(transaction, group, keys["gate"], refusal)
            group, covered = [], {keys["gate"]}
        elif rules and limits:
            transaction.takes = [Take(limits, [[job.claim for job in group]], leader.queue)]
            save_locks(transaction, leader, locks[leader.claim] | _running_locks(rules, keys))
        else:
            _start(group, transaction)
        if leader.wait_queue and leader.wait_queue not in covered:
            transaction.wake(leader.wait_queue, leader.queue, MAX_WOKEN_JOBS)
        return transaction, group, dropped

    names = lock_keys(job.locks for job in jobs)
    names += [gate.state_name(first.keys["gate"], first.job.queue)] if gate else []
    # Under limits alone there is nothing to read: the take checks that the claims are unchanged.
    assumed = as_claimed(jobs)
    claims = list(assumed)
    done, group, dropped = transact(
        storage, decide, names, claims, Assumed(assumed) if limits and not names else None
    )
    if done.takes and not done.taken[0].groups:
        return Verdict([], dropped)
    texts = {done.held[job.claim].locks for job in group} if done.takes else ()
    if any(
        rule.acts_at_start(lock) for text in texts for rule, lock in rules_of(parse_locks(text))
    ):
        transact(storage, partial(_start, group), names, claims)
    return Verdict([job.claim for job in group], dropped)


class Series(NamedTuple):
    """Jobs of one claim, under the same limits, that one thread is about to run in this order."""

    rules: Rules
    keys: dict[str, str]
    jobs: list[Record]


class Grant(NamedTuple):
    """What one series got."""

    #: With their new locks.
    admitted: list[Record]
    blocked: list[Claim]
    #: Its throttle, if it has one.
    window: Limit | None
    taken: Taken


def may_be_admitted_early(rules: Rules, request: StartRequest) -> bool:
    """Whether only throttles and concurrency limits stand between the job and its start."""
    job = request.job
    if rules.gate or not rules.has_wait_queue or job.wait_queue not in request.keys.values():
        return False
    return not any(rule.acts_at_start(lock) for rule, lock in rules_of(parse_locks(job.locks)))


def admit_early(storage: FullStorage, series: Sequence[Series], within: float) -> list[Grant]:
    """Take places, in one write, for jobs that are to start `within` so many seconds.

    A job that has been cancelled or lost is left to `admit`.
    """

    def decide(transaction: Transaction) -> Transaction:
        for rules, keys, jobs in series:
            groups, running = [], _running_locks(rules, keys)
            for job in jobs:
                held = transaction.held.get(job.claim)
                locks = parse_locks(held.locks) if held else {}
                if held and not (held.cancelled or _is_forbidden(transaction, job, locks)):
                    groups.append([job.claim])
                    save_locks(transaction, job, locks | running)
            if groups:
                limits = [
                    # Waking more jobs than start is what lets the next claims grow.
                    one._replace(
                        seconds=one.seconds and one.seconds + within,
                        wakes=one.wakes and max(one.wakes, 2 * len(groups)),
                    )
                    for one in _limits(rules, StartRequest(jobs[0], keys))
                ]
                transaction.takes.append(Take(limits, groups, jobs[0].queue, is_serial=True))
        return transaction

    records = {job.claim: job for one in series for job in one.jobs}
    names = lock_keys(job.locks for job in records.values())
    assumed = None if names else Assumed(as_claimed(records.values()))
    done = transact(storage, decide, names, list(records), assumed)
    grants = []
    for take, taken in zip(done.takes, done.taken, strict=True):
        claims = [Claim(*claim) for (claim,) in take.groups]
        admitted = [
            records[claim]._replace(ties=done.change.locks.get(claim, done.held[claim].locks))
            for claim in claims[: taken.groups]
        ]
        window = next((limit for limit in take.limits if limit.seconds), None)
        grants.append(Grant(admitted, claims[taken.groups :], window, taken))
    return grants


def _running_locks(rules: Rules, keys: dict[str, str]) -> Locks:
    locks = {rule.kind: rule.running_lock(keys[rule.kind]) for rule in rules.rules}
    return {kind: lock for kind, lock in locks.items() if lock}


def _limits(rules: Rules, request: StartRequest) -> list[Limit]:
    limits = filter(None, (rule.as_limit(request.keys[rule.kind]) for rule in rules.rules))
    if rules.bulk_size:  # Its dispatches stay together, whichever limit is full.
        return [limit._replace(wait_queue=request.keys["gate"]) for limit in limits]
    came_from = request.job.wait_queue
    return [
        limit._replace(wakes=MAX_WOKEN_JOBS) if limit.wait_queue == came_from else limit
        for limit in limits
    ]


def _start(jobs: Sequence[Record], transaction: Transaction) -> None:
    for job in jobs:
        if held := transaction.held.get(job.claim):
            locks = parse_locks(held.locks)
            for rule, lock in rules_of(locks):
                if rule.acts_at_start(lock):
                    locks[rule.kind] = rule.started(transaction, job, lock) or []
            save_locks(transaction, job, locks)


def _is_forbidden(transaction: Transaction, job: Record, locks: Locks) -> bool:
    return any(rule.forbids(transaction, lock) for rule, lock in rules_of(locks)) and not any(
        rule.is_awaited(transaction, job, lock) for rule, lock in rules_of(locks)
    )


def cancel_forbidden(storage: FullStorage, jobs: Sequence[Record]) -> None:
    """Cancel the waiting jobs that a worker would drop, so that they are dropped at once."""

    def decide(transaction: Transaction) -> None:
        transaction.find_ahead(job.id for job in part)
        transaction.change.cancel += [
            j.key for j in part if _is_forbidden(transaction, j, parse_locks(j.locks))
        ]

    for start in range(0, len(jobs), storage.max_keys):
        part = jobs[start : start + storage.max_keys]
        transact(storage, decide, lock_keys(job.locks for job in part))


def block(
    transaction: Transaction, jobs: Sequence[Record], wait_queue: str, refusal: Refusal
) -> None:
    transaction.change.outcomes += [
        Outcome(job.claim, "block", wait_queue=wait_queue) for job in jobs
    ]
    if refusal.delay is not None:
        transaction.wake(wait_queue, jobs[0].queue, 1, refusal.delay)


def apply_late(storage: FullStorage, rules: Rules, request: StartRequest) -> str:
    """For a job whose sender did not know its rules: do what its dispatch would have done.

    Return "duplicate", "waiting" (it is back in the storage) or "go".
    """
    job = request.job

    def decide(transaction: Transaction) -> str:
        held = transaction.held.get(job.claim)
        if not held:
            return "waiting"
        locks = parse_locks(held.locks)
        late = {
            r.kind: t for r in rules.rules if r.kind not in locks and (t := r.late_lock(request))
        }
        new = NewJob(job.id, job.name, job.queue, job.priority, b"", ties=held.locks)
        if any(rule.is_superseded(transaction, job, lock) for rule, lock in rules_of(late)):
            return "duplicate"
        for rule, lock in rules_of(late):
            rule.stored(transaction, new, lock)
        save_locks(transaction, job, locks | late)
        wait = max(
            (rule.prepare(new).delay for rule in rules.rules if rule.kind in late), default=0
        )
        if (left := job.created_at + wait - transaction.now) > 0 and wait:
            transaction.change.outcomes.append(Outcome(job.claim, "release", delay=left))
            return "waiting"
        return "go"

    return transact(storage, decide, request.keys.values(), [job.claim])
