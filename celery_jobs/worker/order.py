"""What a pool is given to run."""

from typing import Any

from celery.worker import state
from msgspec import Struct, structs

from celery_jobs.definition.arguments.parameters import PACKING, Call
from celery_jobs.execution.outcome import DROPPED, SKIPPED, Ending
from celery_jobs.flow.names import Scope
from celery_jobs.storage import Record
from celery_jobs.worker.delivery import Delivery, StoredDelivery


class Member(Struct):
    """A job that the storage has to hear of before it starts."""

    job: Record
    #: Whether its start is to go on record.
    mark: bool
    #: None until its message has been read.
    args: Any = None
    kwargs: Any = None
    #: Whether its sender did not know its flow rules.
    late: bool = False
    ignores_result: bool = False
    scope: Scope = ()
    packing: Any = None

    @property
    def call(self) -> Call:
        return Call(self.args, self.kwargs, self.packing)

    def take_from(self, one: StoredDelivery) -> None:
        self.args, self.kwargs, canvas = one.payload
        self.packing = canvas.get(PACKING)
        ignores = one.task.ignore_result if one.ignores_result is None else one.ignores_result
        self.late, self.ignores_result, self.scope = one.late, bool(ignores), one.scope

    def __reduce__(self) -> tuple[Any, ...]:
        if self.args is None:
            return _from_the_pipe, (Member, tuple(self.job), self.mark)
        return _for_the_pipe(self)


class Plan(Struct):
    job: Record | None
    trace: Any
    name: str
    id: str
    request: dict[str, Any]
    payload: Any
    secret: bool
    history: str
    unsealed_headers: bool
    #: Empty for most jobs, which simply start. Several for one call of a bulk Job's handler.
    members: tuple[Member, ...] = ()
    forced: bool = False
    #: Set where it is not to run after all.
    stop: Ending | None = None

    def __repr__(self) -> str:
        return f"<{self.name}[{self.id}]>"


def _for_the_pipe(value: Member | Plan) -> tuple[Any, ...]:
    """To a pool's child. It has the arguments, and need not get the message as well."""
    job, fields = value.job, structs.astuple(value)
    return _from_the_pipe, (type(value), job and (*job[:15], b"", *job[16:]), *fields[1:])


def _from_the_pipe(kind: Any, job: Any, *fields: Any) -> Any:
    return kind(job and Record._make(job), *fields)


class Order:
    """Becomes a plan as late as possible: the threads pool queues it until a thread is free."""

    def __init__(self, delivery: Delivery, trace: Any, request: dict[str, Any]) -> None:
        self.delivery, self._trace, self._request = delivery, trace, request

    def __reduce__(self) -> tuple[Any, ...]:
        return _for_the_pipe(self.plan())

    def __repr__(self) -> str:  # The pool logs it.
        return f"<{self.delivery.name}[{self.delivery.id}]>"

    def plan(self) -> Plan:
        return plan_for(self.delivery, self._trace, self._request)


def plan_for(one: Delivery, trace: Any, request: dict[str, Any]) -> Plan:
    call = one.name, request["id"], request, one.payload
    plan = Plan(one.job, trace, *call, one.secret, one.history, one.unsealed_headers)
    if not isinstance(one, StoredDelivery):
        return plan
    job, claims = one.job, one.claims
    if job.queue in claims.paused and not job.started:
        plan.stop = SKIPPED
    elif job.id in state.revoked:
        plan.stop = DROPPED
    elif (
        (doubtful := claims.is_doubtful(one.claim))
        or job.ties
        or job.line
        or one.rules
        or one.start_goes_on_record
    ):
        plan.members = tuple([member_of(each, doubtful) for each in (one, *one.followers)])
        plan.forced = one.forced
    return plan


def member_of(one: StoredDelivery, doubtful: bool = False) -> Member:
    member = Member(one.job, doubtful or one.start_goes_on_record)
    if one.payload:
        member.take_from(one)
    return member
