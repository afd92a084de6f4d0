"""A Job in `link_error` gets what its parameters ask for, in the class form as in the others."""

from dataclasses import dataclass

import pytest
from celery import chord, shared_task

from celery_jobs import Job, dispatch
from tests.support.shop import Once, echo

calls = []


@dataclass
class Order:
    id: int


class Report(Job):
    def handle(self, request, exc: Exception, traceback, order: Order | None = None):
        calls.append((request.id, str(exc), order))


class AsyncReport(Job):
    async def handle(self, request, exc, traceback, order: Order):
        calls.append((request.id, str(exc), order))


@shared_task(base=Job, bind=True)
def bound_report(self, request, exc, traceback, order: Order):
    calls.append((request.id, str(exc), order))


@shared_task(base=Job)
def report(request, exc, traceback, order: Order):
    calls.append((request.id, str(exc), order))


class Undo(Job):
    def handle(self, task_id, order: Order, reason=""):
        calls.append((task_id, order, reason))


@pytest.fixture(autouse=True)
def forget_calls():
    calls.clear()


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("errback", [Report, AsyncReport, bound_report, report], ids=range(4))
def test_one_with_celerys_three_parameters_is_called_with_them(site, errback, eager):
    site.configure(task_always_eager=eager)
    result = dispatch(Once.s("job", "raise"), link_error=errback.s(Order(7)))
    site.jobs.process()
    assert calls == [(result.id, "job went wrong", Order(7))]
    assert "job went wrong" in site.failure(result).fail_reason


def test_it_is_called_for_a_chain_and_for_a_chord(site):
    dispatch((echo.s("step") | Once.si("step", "raise")).on_error(Report.s()))
    dispatch(chord([Once.s("member", "raise")], echo.s().on_error(Report.s())))
    site.until(lambda: site.jobs.process() is None or len(calls) == 2)
    assert sorted("step went wrong" in text for _, text, _ in calls) == [False, True]


def test_one_that_can_take_an_id_is_a_job_of_its_own(site):
    errbacks = [Undo.s(Order(7), "partial"), Undo.si("own", Order(8), "immutable")]
    result = dispatch(Once.s("job", "raise"), link_error=errbacks)
    assert site.jobs.process() == 3
    assert calls == [(result.id, Order(7), "partial"), ("own", Order(8), "immutable")]
