"""Applies the rules as a job is stored and as it ends. admission.py does so as it starts.

A job's *locks* name the rule states that it counts in.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any

from celery_jobs.flow import membership  # noqa: F401  (any job may be a batch's member)
from celery_jobs.flow.locks import Locks, parse_locks
from celery_jobs.flow.rule import KINDS, Rule
from celery_jobs.flow.transaction import Assumed, Transaction, transact
from celery_jobs.storage import (
    Claim,
    FullStorage,
    NewJob,
    Outcome,
    Record,
)
from celery_jobs.storage.records import ClaimState

#: These outcomes follow a start, at which the next job in the wait queue was woken already.
_AFTER_ADMISSION = ("completed", "retry", "failed")


def rules_of(locks: Locks) -> Iterator[tuple[type[Rule], list[Any]]]:
    return ((KINDS[kind], lock) for kind, lock in list(locks.items()) if kind in KINDS)


def lock_keys(texts: Iterable[str]) -> list[str]:
    """The states to read for jobs with these locks."""
    locks = (pair for text in set(texts) for pair in rules_of(parse_locks(text)))
    return [lock[0] for rule, lock in locks if rule.reads_at_end]


def as_claimed(jobs: Iterable[Record]) -> dict[Claim, ClaimState]:
    return {job.claim: ClaimState(job.locks, job.cancelled) for job in jobs}


def save_locks(transaction: Transaction, job: Record, locks: Locks) -> None:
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
    step = storage.max_keys if len(parsed) > storage.max_keys else max(1, len(jobs))
    duplicates: dict[str, str] = {}
    for start in range(0, max(1, len(jobs)), step):
        part = jobs[start : start + step]

        def decide(
            transaction: Transaction, part: Sequence[NewJob] = part, start: int = start
        ) -> dict[str, str]:
            if before and start == 0:
                before(transaction)
            for locks in map(parsed.__getitem__, {job.locks for job in part}):
                for rule, lock in rules_of(locks):
                    rule.before_storing(transaction, lock)
            found = {job.id: _store_one(transaction, job, parsed[job.locks]) for job in part}
            if after and start + step >= len(jobs):
                after(transaction)
            return {id: original for id, original in found.items() if original}

        duplicates |= transact(storage, decide, lock_keys(job.locks for job in part))
    return duplicates


def _store_one(transaction: Transaction, job: NewJob, locks: Locks) -> str | None:
    for rule, lock in rules_of(locks):
        if original := rule.duplicate_of(transaction, lock):
            rule.repeated(transaction, job, lock)
            return original
    for rule, lock in rules_of(locks):
        rule.stored(transaction, job, lock)
    transaction.change.jobs.append(job)
    return None


# Finishing


def store_outcomes(
    storage: FullStorage,
    ended: Sequence[tuple[Record, Outcome]],
    counts: dict[str, bytes | None] | None = None,
) -> dict[str, str]:
    """Store each outcome in one write with what the job's locks and follow-ups call for.

    A claim that has ended is passed over, so the call can be repeated. Return, for each follow-up
    that was a duplicate, the id of the job that it repeats. A caller that keeps `counts`
    between calls saves the members of a batch a read.
    """
    duplicates: dict[str, str] = {}
    known = {} if counts is None else counts
    is_wide = len({job.locks for job, _ in ended}) > storage.max_keys
    for part in batched(ended, storage.max_keys if is_wide else len(ended) or 1, strict=False):
        texts = {job.locks for job, _ in part}
        texts.update(new.locks for _, outcome in part for new in outcome.follow_ups)
        names, claimed = lock_keys(texts), as_claimed(job for job, _ in part)
        # A record without locks is that of a job which took some after it was claimed.
        is_known = known.keys() >= set(names) and all(job.locks for job, _ in part)
        assumed = Assumed(claimed, known) if is_known else None
        done, found = transact(storage, partial(_end_all, part), names, list(claimed), assumed)
        duplicates |= found
        known.clear()
        known |= done.counts_as_read()
    return duplicates


def _end_all(
    ended: Sequence[tuple[Record, Outcome]], transaction: Transaction
) -> tuple[Transaction, dict[str, str]]:
    held = {claim: parse_locks(state.locks) for claim, state in transaction.held.items()}
    transaction.find_ahead(job.id for job, _ in ended)
    duplicates = {}
    for job, outcome in ended:
        if (locks := held.pop(job.claim, None)) is None:
            continue
        for rule, lock in rules_of(locks):
            locks[rule.kind] = rule.ended(transaction, job, lock, _end_state(outcome)) or []
        if outcome.action != "complete":
            save_locks(transaction, job, locks)
        if job.wait_queue and outcome.reason not in _AFTER_ADMISSION:
            transaction.wake(job.wait_queue, job.queue)
        if any(new.locks for new in outcome.follow_ups):
            for new in outcome.follow_ups:
                if original := _store_one(transaction, new, parse_locks(new.locks)):
                    duplicates[new.id] = original
            outcome = outcome._replace(follow_ups=())
        transaction.change.outcomes.append(outcome)
    return transaction, duplicates


def _end_state(outcome: Outcome) -> str:
    if outcome.action == "fail" or outcome.reason in ("failed", "refused"):
        return "failed"
    if outcome.action == "complete":
        return "completed" if outcome.reason == "completed" else "dropped"
    return "waiting"
