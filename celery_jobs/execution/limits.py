"""The last step before a job's code runs: its flow rules, and the record of its start."""

import time
from collections.abc import Sequence
from functools import partial

from celery_jobs.execution.attempt import Attempt, Cause, outlast_outage
from celery_jobs.flow import admission, membership
from celery_jobs.flow.rule import StartRequest
from celery_jobs.storage import Record, require_full
from celery_jobs.timing import claim_seconds

#: What the result of a job says, if it was dropped for one of these causes.
REVOKED_AS = {
    Cause.CANCELLED: "revoked",
    Cause.EXPIRED: "expired",
    Cause.DUPLICATE: "duplicate of a job that was dispatched before it",
}
_AFTER_LATE_RULES = {"duplicate": Cause.DUPLICATE, "waiting": Cause.BLOCKED}


def admit(attempts: Sequence[Attempt]) -> None:
    """Set `stop` on each attempt that must not start. Several are one call of a bulk handler."""
    runtime, rules = attempts[0].runtime, attempts[0].rules
    records = [one.record for one in attempts if one.record]
    # A bulk call has passed its gate, which is the only rule that most bulk Jobs have.
    is_limited = rules and not (rules.bulk_size and len(rules.rules) == 1)
    has_rules = is_limited or any(job.locks or (job.wait_queue and not rules) for job in records)
    if has_rules and not attempts[0].is_admitted:
        _check_rules(attempts, records)
    starting = {
        job.claim: one
        for one, job in zip(attempts, records, strict=True)
        if one.records_start and not one.stop
    }
    if starting:
        record = partial(
            runtime.storage.renew, list(starting), runtime.settings.lease, started=True
        )
        for claim in outlast_outage(record):
            starting[claim].stop = Cause.SKIPPED


def _check_rules(attempts: Sequence[Attempt], records: Sequence[Record]) -> None:
    first, job, now = attempts[0], records[0], time.monotonic()
    if not (first.is_late or first.is_bulk or admission.needs_admission(first.rules, job)):
        return
    only_batch = not (first.rules or job.wait_queue) and membership.has_only_batch_lock(job.locks)
    # That a batch has not been cancelled holds for the other jobs of the claim too.
    if only_batch and now < first.runtime.cleared.get((job.token, job.locks), 0):
        return
    outlast_outage(partial(_apply_rules, attempts, records))
    if only_batch and not first.stop:
        ended = time.monotonic()
        until = ended + claim_seconds(ended - now)
        first.runtime.cleared = {(job.token, job.locks): until}


def _apply_rules(attempts: Sequence[Attempt], records: Sequence[Record]) -> None:
    first = attempts[0]
    runtime, rules = first.runtime, first.rules
    storage = require_full(runtime.storage, f"A flow rule of {first.name}")

    def keys_of(one: Attempt) -> dict[str, str]:
        return rules.keys(one.task, one.call, runtime.flow_salt, one.scope) if rules else {}

    shared, waiting = keys_of(first), []
    for attempt, job in zip(attempts, records, strict=True):
        request = StartRequest(job, keys_of(attempt) if attempt.is_late else shared)
        if attempt.is_late and not attempt.stop:
            attempt.stop = _AFTER_LATE_RULES.get(admission.apply_late(storage, rules, request))
        if not attempt.stop:
            waiting.append((attempt, request))
    if not waiting:
        return
    skip_gate = first.is_forced or first.is_bulk
    verdict = admission.admit(
        storage, rules, [request for _, request in waiting], skip_gate=skip_gate
    )
    admitted, dropped = set(verdict.admitted), set(verdict.dropped)
    for attempt, request in waiting:
        if request.job.claim not in admitted:
            attempt.stop = Cause.CANCELLED if request.job.claim in dropped else Cause.BLOCKED
