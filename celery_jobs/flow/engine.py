"""Applies the rules at the three moments that matter: storing, starting and finishing a job."""

import json
from collections.abc import Callable, Iterator, Sequence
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

#: PostgreSQL takes a lock for each key, from a table that all its connections share.
MAX_KEYS = 200
#: A job that ends for one of these was admitted, which has woken the next in its wait queue.
_AFTER_ADMISSION = ("completed", "retry", "failed")


def _rules(locks: Locks) -> Iterator[tuple[type[Rule], list[Any]]]:
    return ((KINDS[kind], lock) for kind, lock in list(locks.items()) if kind in KINDS)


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

        keys = [lock[0] for job in part for lock in parsed[job.locks].values()]
        duplicates |= transact(storage, decide, keys)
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
    active = (
        [rule for rule in rules.rules if not (skip_gate and rule is rules.gate)] if rules else []
    )
    bulk = bool(rules and rules.bulk_size)

    def decide(transaction: Transaction) -> Verdict:
        present, dropped = [], []
        for request in requests:
            if held := transaction.held.get(request.job.claim):
                request.locks = parse_locks(held.locks)
                if held.cancelled or _is_forbidden(transaction, request.job, request.locks):
                    dropped.append(request.job.claim)
                else:
                    present.append(request)
        if not present:
            return Verdict([], dropped)
        first = present[0]
        admitted = _pass_limits(transaction, active, present, first.keys["gate"] if bulk else None)
        for request in present:
            if admitted:
                for rule, lock in _rules(request.locks):
                    request.locks[rule.kind] = rule.started(transaction, request.job, lock) or []
            _save_locks(transaction, request.job, request.locks)
        return Verdict([request.job.claim for request in present if admitted], dropped)

    names = [key for kind, key in requests[0].keys.items() if kind != "gate"]
    names += [
        lock[0] for text in {e.job.locks for e in requests} for lock in parse_locks(text).values()
    ]
    return transact(storage, decide, names, [request.job.claim for request in requests])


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
        transact(
            storage, decide, [lock[0] for job in part for lock in parse_locks(job.locks).values()]
        )


def _pass_limits(
    transaction: Transaction, rules: list[Rule], group: list[StartRequest], stay_in: str | None
) -> bool:
    """Check every rule before charging any. A bulk Job always waits in `stay_in`."""
    first, waits_in = group[0], None
    for rule in rules:
        wait_queue = stay_in or first.keys[rule.kind]
        if refusal := rule.check(transaction, first, wait_queue):
            block(transaction, [request.job for request in group], wait_queue, refusal)
            waits_in = wait_queue
            break
    else:
        for rule in rules:
            rule.charge(transaction, first)
    came_from = first.job.wait_queue
    if came_from and came_from not in (waits_in, stay_in):
        owner = next((rule for rule in rules if first.keys[rule.kind] == came_from), None)
        if owner:
            owner.wake_next(transaction, first, waits_in is None)
        else:  # The Job's rules have changed since it joined that wait queue.
            transaction.wake(came_from, first.job.queue, 2)
    return waits_in is None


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
        if any(rule.makes_needless(transaction, job, lock) for rule, lock in _rules(late)):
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
        keys = [lock[0] for text in texts for lock in parse_locks(text).values()]
        # A concurrency lock is taken after the claim, so the record does not show it.
        keys += [job.wait_queue for job, _ in part if job.wait_queue]
        claims = [job.claim for job, _ in part]
        duplicates |= transact(storage, partial(_end_all, part), keys, claims)
    return duplicates


def _end_all(ended: Sequence[tuple[Record, Outcome]], transaction: Transaction) -> dict[str, str]:
    held = {claim: parse_locks(state.locks) for claim, state in transaction.held.items()}
    transaction.load(lock[0] for locks in held.values() for lock in locks.values())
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


class Finished(NamedTuple):
    job: Record
    outcome: Outcome
    #: "completed", "dropped", "failed" or "waiting"
    end_state: str
    #: Whether the rules have let it start, and so have woken its wait queue.
    admitted: bool


def finish(storage: FullStorage, finished: Sequence[Finished]) -> None:
    """Store the outcomes in one write with all that the jobs' locks call for."""

    def decide(transaction: Transaction) -> None:
        held = [
            (one, parse_locks(transaction.held[one.job.claim].locks))
            for one in part
            if one.job.claim in transaction.held
        ]
        transaction.load(lock[0] for _, locks in held for lock in locks.values())
        for (job, outcome, end_state, admitted), locks in held:
            for rule, lock in _rules(locks):
                locks[rule.kind] = rule.ended(transaction, job, lock, end_state) or []
            if outcome.action != "complete":
                _save_locks(transaction, job, locks)
            if job.wait_queue and not admitted:
                transaction.wake(job.wait_queue, job.queue)
            transaction.change.outcomes.append(outcome)

    for start in range(0, len(finished), MAX_KEYS):
        part = finished[start : start + MAX_KEYS]
        names = [
            lock[0]
            for text in {one.job.locks for one in part}
            for lock in parse_locks(text).values()
        ]
        names += [one.job.wait_queue for one in part if one.job.wait_queue]
        transact(storage, decide, names, [one.job.claim for one in part])
