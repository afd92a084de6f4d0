"""`async def` jobs, and arguments that arrive as their annotations say."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pytest
from celery import Celery

import celery_jobs
from celery_jobs import Job, WrongArguments, dispatch
from tests.support.life import Awaited, Blocking, Customer, Line, Order, Size
from tests.support.shop import echo

if TYPE_CHECKING:
    from nowhere import Unimportable

APP = "tests.support.life:app"
ID, AT = UUID(int=7), datetime(2030, 1, 2, tzinfo=UTC)
LINES, WHO = [Line(Size.SMALL, Decimal("1.10"))], Customer(id=ID, token="open sesame")
EXPECTED = repr((LINES, ID, "open sesame", (ID,), AT))


def test_async_jobs_share_a_loop_and_keep_their_own_context(anywhere, pool):
    anywhere.worker(pool=pool, concurrency=4 if pool == "threads" else 1, app=APP)
    results = [dispatch(Awaited.s(str(n), 0.05)) for n in range(4)]
    failing, slow = (
        dispatch(Awaited.s("bad", fail=True)),
        dispatch(Awaited.s("slow", 60), soft_time_limit=0.2),
    )
    assert [result.get(timeout=30) for result in results] == list("0123")
    assert [anywhere.lines("end", str(n))[0]["ids"] for n in range(4)] == [[r.id] for r in results]
    assert [error.type for error in anywhere.failure(failing).errors] == ["ValueError"] * 2
    assert [error.type for error in anywhere.failure(slow).errors] == ["SoftTimeLimitExceeded"] * 2
    assert len({line["loop"] for line in anywhere.lines("end")}) == 1


def test_adispatch_and_process_work_inside_an_event_loop(site):
    async def handler():
        result = await celery_jobs.adispatch(Awaited.s("job"), priority=1)
        return site.jobs.get(result.id).priority, site.jobs.process(), result.get(timeout=1)

    assert asyncio.run(handler()) == (1, 1, "job")


@pytest.mark.parametrize("serializer", ["json", "pickle", "msgpack"])
def test_arguments_arrive_as_annotated(site, serializer):
    site.configure(accept_content=["json", serializer])
    result = dispatch(Order.s(LINES, WHO, ID, at=AT), serializer=serializer)
    site.jobs.process()
    assert result.get(timeout=1) == EXPECTED


def test_typed_arguments_travel_by_every_route(anywhere):
    anywhere.worker(app=APP)
    results = [
        Order.delay(LINES, WHO, ID, at=AT),
        anywhere.app.send_task("order", [LINES, WHO, ID], {"at": AT}),
        dispatch(echo.s(1) | Order.si(LINES, WHO, ID, at=AT)),
    ]
    assert [result.get(timeout=30) for result in results] == [EXPECTED] * 3
    anywhere.configure(task_always_eager=True)
    assert Order.delay(LINES, WHO, ID, at=AT).get() == EXPECTED


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        (
            lambda: Order.s("lines", WHO),
            r"^order: `lines` is annotated `list\[Line\]` but got `str`",
        ),
        (lambda: Order.s([{"size": "s", "price": 1}], WHO), "a list whose items do not fit"),
        (lambda: Order.s([], None), r"but got None; write `Customer \| None`"),
        (lambda: Order.s([], WHO, str(ID)), "`ids` is annotated `UUID` but got `str`; pass a"),
        (lambda: Order.s([], WHO, at=AT.isoformat()), "`at`"),
        (lambda: Order.s([Line(object(), 1)], WHO), "`lines` holds a.* object, which json cannot"),
        (lambda: echo.s() | Order.si([], 7), "`who`"),
        (lambda: echo.s() | Order.s(7), "`who`"),
    ],
)
def test_a_wrong_call_raises_at_dispatch(site, signature, message):
    with pytest.raises(WrongArguments, match=message):
        dispatch(signature())
    assert site.jobs.pending_count() == 0


def test_wrong_arguments_from_elsewhere_fail_at_once(site):
    stranger = Celery(broker=site.settings["broker_url"], set_as_current=False)
    result = stranger.send_task("order", ["not lines", {}])
    site.configure(jobs_key=None).jobs.process()
    [job] = site.jobs.failed()
    assert (job.id, job.attempts, "`lines`" in job.fail_reason) == (result.id, 1, True)


def test_loose_annotations_leave_values_as_they_are(site):
    class Loose(Job):
        def handle(
            self,
            a: "Unimportable",
            b: dict[str, Any],
            c: dict[int, set[int]],
            d: str = None,  # noqa: RUF013
        ):
            return repr((a, b, c, d))

    result = dispatch(Loose.s([1], {"at": AT, "id": ID}, {1: {2}}, None))
    site.jobs.process()
    assert result.get(timeout=1) == repr(([1], {"at": AT, "id": ID}, {1: {2}}, None))


def test_an_async_job_that_blocks_its_loop_is_killed_at_its_timeout(both_pools):
    both_pools.worker(app=APP, concurrency=1)
    assert both_pools.failure(dispatch(Blocking.s())).errors[0].type == "TimeLimitExceeded"
    assert dispatch(Awaited.s("next")).get(timeout=30) == "next"
    assert both_pools.order("end") == ["next"]
