"""The last step before a job's code runs: its flow rules, and the record of its start."""

import time
from typing import Any

from celery_jobs.execution.attempt import outlast_outage
from celery_jobs.execution.outcome import DROPPED, DUPLICATE, PARKED, SKIPPED, Ending
from celery_jobs.flow import engine, membership
from celery_jobs.flow.rule import StartRequest
from celery_jobs.runtime import Runtime
from celery_jobs.storage import require_full
from celery_jobs.worker.batch_size import CLAIM_SECONDS
from celery_jobs.worker.order import Member, Plan

_LATE = {"duplicate": DUPLICATE, "waiting": PARKED}


def turn_away(runtime: Runtime, task: Any, plan: Plan) -> dict[int, Ending]:
    """By key, how those of the plan's jobs end that are not to run."""
    storage, rules = runtime.storage, getattr(task, "flow_rules", None)
    stopped: dict[int, Ending] = {}
    # A bulk call has passed its gate, which is all the rules that most bulk Jobs have.
    limited = rules and not (rules.bulk_size and len(rules.rules) == 1)
    if limited or any(
        member.job.ties or (member.job.line and not rules) for member in plan.members
    ):
        stopped = _check_rules(runtime, task, plan)
    if marked := [m.job.claim for m in plan.members if m.mark and m.job.key not in stopped]:
        lost = outlast_outage(lambda: storage.renew(marked, runtime.settings.lease, started=True))
        stopped |= {claim.key: SKIPPED for claim in lost}
    return stopped


def _check_rules(runtime: Runtime, task: Any, plan: Plan) -> dict[int, Ending]:
    """All that a mere member of a batch needs to know is that the batch has not been cancelled.
    What was found for another job of its claim, a moment ago, is as good as a look of its own."""
    job = plan.members[0].job
    alike = job.token, job.ties
    if not getattr(task, "flow_rules", None) and not job.line and membership.is_only_tie(job.ties):
        if time.monotonic() < runtime.cleared.get(alike, 0):
            return {}
        until = time.monotonic() + CLAIM_SECONDS
    else:
        until = 0.0
    stopped = outlast_outage(lambda: _apply_rules(runtime, task, plan))
    if until and not stopped:
        runtime.cleared = {alike: until}
    return stopped


def _apply_rules(runtime: Runtime, task: Any, plan: Plan) -> dict[int, Ending]:
    storage = require_full(runtime.storage, f"A flow rule of {task.name}")
    rules, stopped, entrants = getattr(task, "flow_rules", None), {}, []

    def cells(member: Member) -> Any:
        salt = runtime.flow_salt
        return rules.cells(task, member.call, salt, member.scope) if rules else {}

    shared = cells(plan.members[0])
    for member in plan.members:
        entrant = StartRequest(member.job, cells(member) if member.late else shared)
        verdict = engine.apply_late(storage, rules, entrant) if rules and member.late else "go"
        if verdict in _LATE:
            stopped[member.job.key] = _LATE[verdict]
        else:
            entrants.append(entrant)
    if entrants:
        skip_gate = plan.forced or bool(rules and rules.bulk_size)
        admitted, dropped = map(set, engine.admit(storage, rules, entrants, skip_gate=skip_gate))
        for claim in {entrant.job.claim for entrant in entrants} - admitted:
            stopped[claim.key] = DROPPED if claim in dropped else PARKED
    return stopped
