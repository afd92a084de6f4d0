"""One call of a bulk Job's handler, in the pool: its mapping, and an ending for each job in it."""

import logging
import traceback
from collections.abc import Sequence
from typing import Any, cast

from celery.exceptions import Ignore

from celery_jobs import attempt_errors, timing
from celery_jobs.errors import WrongArguments
from celery_jobs.execution import decode
from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.context import call_failed_hook
from celery_jobs.execution.outcome import (
    COMPLETED,
    DROPPED,
    RELEASED,
    SKIPPED,
    Ending,
    after_failure,
)
from celery_jobs.execution.stored_message import StoredMessage
from celery_jobs.execution.verdicts import Abort, JobFailed
from celery_jobs.flow.names import Scope
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.delivery import StoredDelivery
from celery_jobs.worker.order import Member, Plan

logger = logging.getLogger(__name__)


def read(
    runtime: Runtime, members: Sequence[Member], secret: bool, scope: Scope
) -> dict[int, Ending]:
    """Read the messages that are still unread. Return, by key, those that cannot join the call.

    They go back to the queue, and are dealt with when they come on their own.
    """
    left_out, no_claims = {}, cast(Claims, None)
    for member in members:
        if member.args is None:
            message = StoredMessage(member.job, no_claims)
            delivery = StoredDelivery(member.job, no_claims, runtime)
            try:
                decode.admit(message, delivery, runtime.tasks)
                alike = (delivery.name, delivery.scope) == (member.job.name, scope)
                fits = (
                    alike and delivery.secret <= secret and not timing.has_expired(message.headers)
                )
            except Exception:
                fits = False
            if fits:
                member.take_from(delivery)
            else:
                left_out[member.job.key] = SKIPPED
    return left_out


class Call:
    def __init__(self, runtime: Runtime, task: Any, plan: Plan, stopped: dict[int, Ending]) -> None:
        self._task, self._plan, self._endings = task, plan, stopped
        self._keyring = runtime.settings.keyring if plan.secret else None
        self._members: list[Member] = []
        self._misfits: list[tuple[Member, Abort]] = []
        self.payloads: dict[str, Any] = {}
        for member in sorted(plan.members, key=lambda one: (-one.job.priority, one.job.key)):
            if member.job.key not in stopped:
                try:
                    [self.payloads[member.job.id]] = task.arguments.unpack(member.call).args
                    self._members.append(member)
                except (WrongArguments, ValueError) as error:
                    self._misfits.append(
                        (member, Abort(f"Its payload does not fit the handler: {error}"))
                    )
            elif (stop := stopped[member.job.key]).kind == "dropped" and not member.ignores_result:
                task.backend.mark_as_revoked(member.job.id, stop.error or "revoked")

    @property
    def running(self) -> list[Record]:
        return [member.job for member in self._members]

    @property
    def kind(self) -> str:
        """The worst of the endings, which picks the call's one callback."""
        kinds = {self._endings[member.job.key].kind for member in self._members}
        return next((kind for kind in ("failed", "retry", "completed") if kind in kinds), "")

    def ending(self, attempt: Attempt | None = None, exc: BaseException | None = None) -> Ending:
        for member, error in self._misfits:
            self._fail(member, error, "")
        if attempt:
            self._end_all(attempt, exc)
        return self._endings[self._plan.members[0].job.key]._replace(members=self._endings)

    def _end_all(self, attempt: Attempt, exc: BaseException | None) -> None:
        error = exc if attempt.error is None else attempt.error
        trace = "".join(traceback.format_exception(error)) if error is not None else ""
        for member in self._members:
            job = member.job
            if attempt.released:
                self._endings[job.key] = RELEASED._replace(delay=attempt.retry_in or 0)
            elif isinstance(exc, Ignore):
                self._endings[job.key] = DROPPED if attempt.expired else COMPLETED
            elif error is None and job.id in attempt.succeeded:
                self._endings[job.key] = COMPLETED
                if not member.ignores_result:
                    self._task.backend.mark_as_done(job.id, None)
            elif error is None:
                self._fail(member, JobFailed("The handler did not return its id"), "")
            else:
                self._fail(member, error, trace, not attempt.reported and attempt.retry_in is None)

    def _fail(
        self, member: Member, exc: BaseException, trace: str, unhandled: bool = False
    ) -> None:
        line = attempt_errors.entry(exc, member.job.id, self._keyring, trace, unhandled=unhandled)
        self._endings[member.job.key] = fail_member(self._task, member, exc, line, unhandled)


def fail_member(
    task: Any, member: Member, exc: BaseException, line: str, unhandled: bool
) -> Ending:
    """Celery's tracer knows only of the call, so each job's result and hook are seen to here."""
    job, ending = member.job, after_failure(task, member.job, exc, line, unhandled)
    try:
        if not member.ignores_result or task.store_errors_even_if_ignored:
            mark = (
                task.backend.mark_as_retry
                if ending.kind == "retry"
                else task.backend.mark_as_failure
            )
            mark(job.id, exc)
    except Exception:
        logger.exception("The result backend did not take the failure of %s", job.id)
    if ending.kind == "failed":
        call_failed_hook(task, job._replace(attempts=job.attempts + 1), line, exc, member.args, {})
    return ending
