"""Applies the rules at the three moments that matter: storing, starting and finishing a job.

A job's *locks* name the rule states that it counts in. A `Take` asks the storage for room under
throttles and concurrency limits in one atomic step, and blocks the job if there is none.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from celery_jobs.flow import membership  # noqa: F401  (any job may be a batch's member)
from celery_jobs.flow.locks import Locks, parse_locks
from celery_jobs.flow.rule import KINDS, Refusal, Rule, StartRequest
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.storage import (
    Claim,
    FullStorage,
    NewJob,
    Outcome,
    Record,
)
from celery_jobs.storage.counters import Limit, Take
from celery_jobs.storage.records import ClaimState

#: PostgreSQL takes a lock for each key, from a table that all its connections share.
MAX_KEYS = 200
#: How many jobs are woken by one that leaves their wait queue.
MAX_WOKEN_JOBS = 8
#: These outcomes follow a start, at which the next job in the wait queue was woken already.
_AFTER_ADMISSION = ("completed", "retry", "failed")


def _rules(locks: Locks) -> Iterator[tuple[type[Rule], list[Any]]]:
    return ((KINDS[kind], lock) for kind, lock in list(locks.items()) if kind in KINDS)


def _lock_keys(texts: Iterable[str]) -> list[str]:
    return [lock[0] for text in set(texts) for lock in parse_locks(text).values()]


def _save_locks(transaction: Transaction, job: Record, locks: Locks) -> None:
    kept = {kind: lock for kind, lock in locks.items() if lock}
    if (text := json.dumps(kept) if kept else "") != transaction.held[job.claim].locks:
        transaction.change.locks[job.claim] = text


# Storing


def store(
    storage: FullStorage,
    jobs: Sequence[NewJob],
    before: Callable[[Transaction], None] | None = None,
    after: Callable[[Transaction], None] | None = None,
) -> dict[str, str]:
    """Store new jobs. Return, by the id of each duplicate, the id of the job that it repeats.

    `before` adds to the first write, and `after` to the last.
    """
    parsed = {text: parse_locks(text) for text in {job.locks for job in jobs}}
    step = MAX_KEYS if len(parsed) > MAX_KEYS else max(1, len(jobs))
    duplicates: dict[str, str] = {}
    for start in range(0, max(1, len(jobs)), step):
        part = jobs[start : start + step]

        def decide(
            transaction: Transaction, part: Sequence[NewJob] = part, start: int = start
        ) -> dict[str, str]:
            if before and start == 0:
                before(transaction)
            for locks in map(parsed.__getitem__, {job.locks for job in part}):
                for rule, lock in _rules(locks):
                    rule.before_storing(transaction, lock)
            found = {job.id: _store_one(transaction, job, parsed[job.locks]) for job in part}
            if after and start + step >= len(jobs):
                after(transaction)
            return {id: original for id, original in found.items() if original}

        duplicates |= transact(storage, decide, _lock_keys(job.locks for job in part))
    return duplicates


def _store_one(transaction: Transaction, job: NewJob, locks: Locks) -> str | None:
    for rule, lock in _rules(locks):
        if original := rule.duplicate_of(transaction, lock):
            rule.repeated(transaction, job, lock)
            return original
    for rule, lock in _rules(locks):
        rule.stored(transaction, job, lock)
    transaction.change.jobs.append(job)
    return None


# Starting


class Verdict(NamedTuple):
    """A claim in neither list has ended: its job waits in the storage, or is another worker's."""

    admitted: list[Claim]
    dropped: list[Claim]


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
            transaction.take = Take(limits, [[job.claim for job in group]], leader.queue)
            running = {rule.kind: rule.running_lock(keys[rule.kind]) for rule in rules.rules}
            running_locks = {kind: lock for kind, lock in running.items() if lock}
            _save_locks(transaction, leader, locks[leader.claim] | running_locks)
        else:
            _start(group, transaction)
        if leader.wait_queue and leader.wait_queue not in covered:
            transaction.wake(leader.wait_queue, leader.queue, MAX_WOKEN_JOBS)
        return transaction, group, dropped

    names = _lock_keys(job.locks for job in jobs)
    names += [gate.state_name(first.keys["gate"], first.job.queue)] if gate else []
    # Under limits alone there is nothing to read: the take checks that the claims are unchanged.
    assumed = {job.claim: ClaimState(job.locks, job.cancelled) for job in jobs}
    claims = list(assumed)
    done, group, dropped = transact(
        storage, decide, names, claims, assumed if limits and not names else None
    )
    if done.take and not done.taken:
        return Verdict([], dropped)
    texts = {done.held[job.claim].locks for job in group} if done.take else ()
    if any(rule.acts_at_start(lock) for text in texts for rule, lock in _rules(parse_locks(text))):
        transact(storage, partial(_start, group), names, claims)
    return Verdict([job.claim for job in group], dropped)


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
            for rule, lock in _rules(locks):
                if rule.acts_at_start(lock):
                    locks[rule.kind] = rule.started(transaction, job, lock) or []
            _save_locks(transaction, job, locks)


def _is_forbidden(transaction: Transaction, job: Record, locks: Locks) -> bool:
    return any(rule.forbids(transaction, lock) for rule, lock in _rules(locks)) and not any(
        rule.is_awaited(transaction, job, lock) for rule, lock in _rules(locks)
    )


def cancel_forbidden(storage: FullStorage, jobs: Sequence[Record]) -> None:
    """Cancel the waiting jobs that a worker would drop, so that they are dropped at once."""

    def decide(transaction: Transaction) -> None:
        transaction.find_ahead(job.id for job in part)
        transaction.change.cancel += [
            j.key for j in part if _is_forbidden(transaction, j, parse_locks(j.locks))
        ]

    for start in range(0, len(jobs), MAX_KEYS):
        part = jobs[start : start + MAX_KEYS]
        transact(storage, decide, _lock_keys(job.locks for job in part))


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
        if any(rule.is_superseded(transaction, job, lock) for rule, lock in _rules(late)):
            return "duplicate"
        for rule, lock in _rules(late):
            rule.stored(transaction, new, lock)
        _save_locks(transaction, job, locks | late)
        wait = max(
            (rule.prepare(new).delay for rule in rules.rules if rule.kind in late), default=0
        )
        if (left := job.created_at + wait - transaction.now) > 0 and wait:
            transaction.change.outcomes.append(Outcome(job.claim, "release", delay=left))
            return "waiting"
        return "go"

    return transact(storage, decide, request.keys.values(), [job.claim])


# Finishing


def store_outcomes(storage: FullStorage, ended: Sequence[tuple[Record, Outcome]]) -> dict[str, str]:
    """Store each outcome in one write with what the job's locks and follow-ups call for.

    A claim that has ended is passed over, so the call can be repeated. Return, for each follow-up
    that was a duplicate, the id of the job that it repeats.
    """
    duplicates: dict[str, str] = {}
    for start in range(0, len(ended), MAX_KEYS):
        part = ended[start : start + MAX_KEYS]
        texts = {job.locks for job, _ in part}
        texts.update(new.locks for _, outcome in part for new in outcome.follow_ups)
        claims = [job.claim for job, _ in part]
        duplicates |= transact(storage, partial(_end_all, part), _lock_keys(texts), claims)
    return duplicates


def _end_all(ended: Sequence[tuple[Record, Outcome]], transaction: Transaction) -> dict[str, str]:
    held = {claim: parse_locks(state.locks) for claim, state in transaction.held.items()}
    transaction.find_ahead(job.id for job, _ in ended)
    duplicates = {}
    for job, outcome in ended:
        if (locks := held.pop(job.claim, None)) is None:
            continue
        for rule, lock in _rules(locks):
            locks[rule.kind] = rule.ended(transaction, job, lock, _end_state(outcome)) or []
        if outcome.action != "complete":
            _save_locks(transaction, job, locks)
        if job.wait_queue and outcome.reason not in _AFTER_ADMISSION:
            transaction.wake(job.wait_queue, job.queue)
        if any(new.locks for new in outcome.follow_ups):
            for new in outcome.follow_ups:
                if original := _store_one(transaction, new, parse_locks(new.locks)):
                    duplicates[new.id] = original
            outcome = outcome._replace(follow_ups=())
        transaction.change.outcomes.append(outcome)
    return duplicates


def _end_state(outcome: Outcome) -> str:
    if outcome.action == "fail" or outcome.reason in ("failed", "refused"):
        return "failed"
    if outcome.action == "complete":
        return "completed" if outcome.reason == "completed" else "dropped"
    return "waiting"
