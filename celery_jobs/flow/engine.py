"""Applies the rules at the three moments that matter: storing, starting and finishing a job."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from celery_jobs.flow import membership  # noqa: F401  (any job may be a batch's member)
from celery_jobs.flow.rule import KINDS, Refusal, Rule, StartRequest, Ties
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.storage import (
    Claim,
    FullStorage,
    NewJob,
    Outcome,
    Record,
)

#: PostgreSQL takes a lock for each cell, from a table that all its connections share.
MAX_CELLS = 200
#: A job that ends for one of these was admitted, which has woken the next in its wait queue.
_AFTER_ADMISSION = ("completed", "retry", "failed")


def _ties(text: str) -> Ties:
    """A rule of a newer release is unknown here. Its tie is kept, and otherwise left alone."""
    return json.loads(text) if text else {}


def _rules(ties: Ties) -> Iterator[tuple[type[Rule], list[Any]]]:
    return ((KINDS[kind], tie) for kind, tie in list(ties.items()) if kind in KINDS)


def _retie(transaction: Transaction, job: Record, ties: Ties) -> None:
    kept = {kind: tie for kind, tie in ties.items() if tie}
    if (text := json.dumps(kept) if kept else "") != transaction.held[job.claim].locks:
        transaction.change.locks[job.claim] = text


# Storing


def store(
    storage: FullStorage,
    jobs: Sequence[NewJob],
    before: Callable[[Transaction], None] | None = None,
    after: Callable[[Transaction], None] | None = None,
) -> dict[str, str]:
    """Return, for each job that was a duplicate, the id of the one that it repeats.

    `before` joins the first write, and `after` the last.
    """
    parsed = {text: _ties(text) for text in {job.ties for job in jobs}}
    step = MAX_CELLS if len(parsed) > MAX_CELLS else max(1, len(jobs))
    duplicates: dict[str, str] = {}
    for start in range(0, max(1, len(jobs)), step):
        part = jobs[start : start + step]

        def decide(
            transaction: Transaction, part: Sequence[NewJob] = part, start: int = start
        ) -> dict[str, str]:
            if before and start == 0:
                before(transaction)
            found = {job.id: _store_one(transaction, job, parsed[job.ties]) for job in part}
            if after and start + step >= len(jobs):
                after(transaction)
            return {id: twin for id, twin in found.items() if twin}

        cells = [tie[0] for job in part for tie in parsed[job.ties].values()]
        duplicates |= transact(storage, decide, cells)
    return duplicates


def _store_one(transaction: Transaction, job: NewJob, ties: Ties) -> str | None:
    for rule, tie in _rules(ties):
        if twin := rule.duplicate_of(transaction, tie):
            rule.repeated(transaction, job, tie)
            return twin
    for rule, tie in _rules(ties):
        rule.stored(transaction, job, tie)
    transaction.change.jobs.append(job)
    return None


# Starting


class Verdict(NamedTuple):
    """Those in neither list are not this worker's any more: they wait in the storage."""

    admitted: list[Claim]
    dropped: list[Claim]


def admit(
    storage: FullStorage, rules: Rules | None, entrants: list[StartRequest], *, skip_gate: bool
) -> Verdict:
    """Decide whether a job may start. Several entrants are one call of a bulk Job's handler."""
    active = (
        [rule for rule in rules.rules if not (skip_gate and rule is rules.gate)] if rules else []
    )
    bulk = bool(rules and rules.bulk_size)

    def decide(transaction: Transaction) -> Verdict:
        present, dropped = [], []
        for entrant in entrants:
            if held := transaction.held.get(entrant.job.claim):
                entrant.ties = _ties(held.locks)
                if held.cancelled or _is_forbidden(transaction, entrant.job.id, entrant.ties):
                    dropped.append(entrant.job.claim)
                else:
                    present.append(entrant)
        if not present:
            return Verdict([], dropped)
        first = present[0]
        admitted = _pass_limits(transaction, active, present, first.cells["gate"] if bulk else None)
        for entrant in present:
            if admitted:
                for rule, tie in _rules(entrant.ties):
                    entrant.ties[rule.kind] = rule.started(transaction, entrant.job, tie) or []
            _retie(transaction, entrant.job, entrant.ties)
        return Verdict([entrant.job.claim for entrant in present if admitted], dropped)

    names = [cell for kind, cell in entrants[0].cells.items() if kind != "gate"]
    names += [tie[0] for text in {e.job.ties for e in entrants} for tie in _ties(text).values()]
    return transact(storage, decide, names, [entrant.job.claim for entrant in entrants])


def _is_forbidden(transaction: Transaction, id: str, ties: Ties) -> bool:
    return any(rule.forbids(transaction, tie) for rule, tie in _rules(ties)) and not any(
        rule.is_awaited(transaction, id, tie) for rule, tie in _rules(ties)
    )


def cancel_forbidden(storage: FullStorage, jobs: Sequence[Record]) -> None:
    """Cancel those that a worker would drop, so that they need not wait for their turn."""

    def decide(transaction: Transaction) -> None:
        transaction.change.cancel += [
            j.key for j in part if _is_forbidden(transaction, j.id, _ties(j.ties))
        ]

    for start in range(0, len(jobs), MAX_CELLS):
        part = jobs[start : start + MAX_CELLS]
        transact(storage, decide, [tie[0] for job in part for tie in _ties(job.ties).values()])


def _pass_limits(
    transaction: Transaction, rules: list[Rule], group: list[StartRequest], stay_in: str | None
) -> bool:
    """Check all before charging any. A bulk Job's dispatches stay in one line whatever refuses."""
    first, waits_in = group[0], None
    for rule in rules:
        line = stay_in or first.cells[rule.kind]
        if refusal := rule.check(transaction, first, line):
            block(transaction, [entrant.job for entrant in group], line, refusal)
            waits_in = line
            break
    else:
        for rule in rules:
            rule.charge(transaction, first)
    came_from = first.job.line
    if came_from and came_from not in (waits_in, stay_in):
        owner = next((rule for rule in rules if first.cells[rule.kind] == came_from), None)
        if owner:
            owner.call_next(transaction, first, waits_in is None)
        else:  # The Job's rules have changed since it lined up.
            transaction.wake(came_from, first.job.queue, 2)
    return waits_in is None


def block(transaction: Transaction, jobs: Sequence[Record], line: str, refusal: Refusal) -> None:
    transaction.change.outcomes += [Outcome(job.claim, "block", wait_queue=line) for job in jobs]
    if refusal.delay is not None:
        transaction.wake(line, jobs[0].queue, 1, refusal.delay)


def apply_late(storage: FullStorage, rules: Rules, entrant: StartRequest) -> str:
    """For a job whose sender did not know its rules: do what its dispatch would have done.

    Return "duplicate", "waiting" (it is back in the storage) or "go".
    """
    job = entrant.job

    def decide(transaction: Transaction) -> str:
        held = transaction.held.get(job.claim)
        if not held:
            return "waiting"
        ties = _ties(held.locks)
        late = {r.kind: t for r in rules.rules if r.kind not in ties and (t := r.late_tie(entrant))}
        new = NewJob(job.id, job.name, job.queue, job.priority, b"", ties=held.locks)
        if any(rule.makes_needless(transaction, job, tie) for rule, tie in _rules(late)):
            return "duplicate"
        for rule, tie in _rules(late):
            rule.stored(transaction, new, tie)
        _retie(transaction, job, ties | late)
        wait = max(
            (rule.prepare(new).delay for rule in rules.rules if rule.kind in late), default=0
        )
        if (left := job.created_at + wait - transaction.now) > 0 and wait:
            transaction.change.outcomes.append(Outcome(job.claim, "release", delay=left))
            return "waiting"
        return "go"

    return transact(storage, decide, entrant.cells.values(), [job.claim])


# Finishing


def store_outcomes(storage: FullStorage, ended: Sequence[tuple[Record, Outcome]]) -> dict[str, str]:
    """Store each outcome in one write with what the job's locks and follow-ups call for.

    A claim that has ended is passed over, so the call can be repeated. Return, for each follow-up
    that was a duplicate, the id of the job that it repeats.
    """
    duplicates: dict[str, str] = {}
    for start in range(0, len(ended), MAX_CELLS):
        part = ended[start : start + MAX_CELLS]
        texts = {job.locks for job, _ in part}
        texts.update(new.locks for _, outcome in part for new in outcome.follow_ups)
        keys = [lock[0] for text in texts for lock in _ties(text).values()]
        # A concurrency lock is taken after the claim, so the record does not show it.
        keys += [job.wait_queue for job, _ in part if job.wait_queue]
        claims = [job.claim for job, _ in part]
        duplicates |= transact(storage, partial(_end_all, part), keys, claims)
    return duplicates


def _end_all(ended: Sequence[tuple[Record, Outcome]], transaction: Transaction) -> dict[str, str]:
    held = {claim: _ties(state.locks) for claim, state in transaction.held.items()}
    transaction.load(lock[0] for locks in held.values() for lock in locks.values())
    duplicates = {}
    for job, outcome in ended:
        if (locks := held.pop(job.claim, None)) is None:
            continue
        for rule, lock in _rules(locks):
            locks[rule.kind] = rule.ended(transaction, job, lock, _end_state(outcome)) or []
        if outcome.action != "complete":
            _retie(transaction, job, locks)
        if job.wait_queue and outcome.reason not in _AFTER_ADMISSION:
            transaction.wake(job.wait_queue, job.queue)
        if any(new.locks for new in outcome.follow_ups):
            for new in outcome.follow_ups:
                if original := _store_one(transaction, new, _ties(new.locks)):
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
    how: str
    #: Whether the rules have let it start, and so have seen to its line.
    admitted: bool


def finish(storage: FullStorage, finished: Sequence[Finished]) -> None:
    """Store the outcomes in one write with all that the jobs' ties call for."""

    def decide(transaction: Transaction) -> None:
        held = [
            (one, _ties(transaction.held[one.job.claim].locks))
            for one in part
            if one.job.claim in transaction.held
        ]
        transaction.load(tie[0] for _, ties in held for tie in ties.values())
        for (job, outcome, how, admitted), ties in held:
            for rule, tie in _rules(ties):
                ties[rule.kind] = rule.ended(transaction, job, tie, how) or []
            if outcome.action != "complete":
                _retie(transaction, job, ties)
            if job.line and not admitted:
                transaction.wake(job.line, job.queue)
            transaction.change.outcomes.append(outcome)

    for start in range(0, len(finished), MAX_CELLS):
        part = finished[start : start + MAX_CELLS]
        names = [tie[0] for text in {one.job.ties for one in part} for tie in _ties(text).values()]
        names += [one.job.line for one in part if one.job.line]
        transact(storage, decide, names, [one.job.claim for one in part])
