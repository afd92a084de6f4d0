"""What a pool is given to run."""

from typing import Any, NamedTuple

from celery.worker import state

from celery_jobs.lifecycle.finish import DROPPED, SKIPPED, Ending
from celery_jobs.storage import Record
from celery_jobs.worker.delivery import Delivery, StoredDelivery


class Member(NamedTuple):
    """A job that the storage has to hear of before it starts."""

    job: Record
    args: Any
    kwargs: Any
    #: Whether its start is to go on record.
    mark: bool
    #: Whether its sender did not know its flow rules.
    late: bool
    ignores_result: bool


class Plan(NamedTuple):
    """Crosses the pipe to a pool's child, so it holds no message a second time."""

    trace: Any
    name: str
    id: str
    request: dict[str, Any]
    payload: Any
    secret: bool
    history: str
    job: Record | None
    #: Empty for most jobs, which simply start. Several for one call of a bulk Job's handler.
    members: tuple[Member, ...] = ()
    forced: bool = False
    #: Set where it is not to run after all.
    stop: Ending | None = None

    def __repr__(self) -> str:
        return f"<{self.name}[{self.id}]>"


class Order:
    """Becomes a plan as late as possible: the threads pool queues it until a thread is free."""

    def __init__(self, delivery: Delivery, trace: Any, request: dict[str, Any]) -> None:
        self.delivery, self._trace, self._request = delivery, trace, request

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, tuple(self.plan())

    def __repr__(self) -> str:  # The pool logs it.
        return f"<{self.delivery.name}[{self.delivery.id}]>"

    def plan(self) -> Plan:
        return plan_for(self.delivery, self._trace, self._request)


def plan_for(one: Delivery, trace: Any, request: dict[str, Any]) -> Plan:
    head = trace, one.name, request["id"], request, one.payload, one.secret, one.history
    if not isinstance(one, StoredDelivery):
        return Plan(*head, None)
    job, claims = one.job, one.claims
    light = Record(*job[:15], b"", job.line, job.ties)
    if job.queue in claims.paused and not job.started:
        return Plan(*head, light, stop=SKIPPED)
    if job.id in state.revoked:
        return Plan(*head, light, stop=DROPPED)
    doubtful = claims.is_doubtful(job.claim)
    if not (
        doubtful
        or job.ties
        or job.line
        or one.start_goes_on_record
        or getattr(one.task, "flow_rules", None)
    ):
        return Plan(*head, light)
    members = tuple([member_of(each, doubtful) for each in (one, *one.followers)])
    return Plan(*head, light, members, one.forced)


def member_of(one: StoredDelivery, doubtful: bool = False) -> Member:
    job, ignores = (
        one.job,
        one.task.ignore_result if one.ignores_result is None else one.ignores_result,
    )
    light = Record(*job[:15], b"", job.line, job.ties)
    args, kwargs, _ = one.payload
    return Member(
        light, args, kwargs, doubtful or one.start_goes_on_record, one.late, bool(ignores)
    )
