"""A soft time limit that lands on any line of a dispatch reaches the job, and breaks nothing."""

import traceback
import weakref
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from celery import signals, uuid
from celery.exceptions import SoftTimeLimitExceeded
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import celery_jobs

# Python swallows an exception that lands while it evaluates a class's annotations, on import.
import celery_jobs.transport.transport
from celery_jobs import Job, dispatch, dispatch_many
from celery_jobs.publish import buffer
from tests.support.shop import Act, echo
from tests.support.tracing import raised_under

LIBRARY = str(Path(celery_jobs.__file__).parent)
#: The storages have tests of their own.
STORAGE = str(Path(LIBRARY, "storage"))


@dataclass
class Address:
    street: str
    tags: set[str]


class Code(str):
    pass


class Ship(Job):
    unique = True

    def handle(self, address: Address, code: Code, extra: object = None): ...


def in_finalizer(frame):
    """Python ignores whatever is raised there."""
    finalize = weakref.finalize.__call__.__code__
    return any(one.f_code is finalize for one, _ in traceback.walk_stack(frame))


class Interrupter:
    """Raises at the first library line that it has not raised at before, by its call stack."""

    def __init__(self):
        self.seen, self.error, self.place = set(), None, None

    def _trace(self, frame, event, _):
        name = frame.f_code.co_filename
        if event == "call":
            return (
                self._trace if name.startswith(LIBRARY) and not name.startswith(STORAGE) else None
            )
        place = name, frame.f_lineno, frame.f_lasti, frame.f_back and frame.f_back.f_code.co_name
        # Python ignores whatever is raised while it finalizes a generator that was left suspended.
        if event == "exception" and _[0] is GeneratorExit:
            return None
        if event == "line" and place not in self.seen and not in_finalizer(frame):
            self.seen.add(place)
            self.error, self.place = SoftTimeLimitExceeded(), place
            raise self.error
        return self._trace

    def run(self, action):
        """Return what `action` raised."""
        self.error = None
        return raised_under(self._trace, action)


def typed(site):
    dispatch(Ship.s(Address("High Street", {"a"}), Code(uuid()), extra=(1, 2)))


def after_commit(site):
    with site.engine.begin() as connection:
        dispatch(Act.s("job"), after_commit=connection)


def after_a_sessions_commit(site):
    with Session(site.engine) as session, session.begin():
        session.execute(text("SELECT 1"))
        dispatch_many([Act.s("job"), echo.s()], after_commit=session)


def in_a_batch(site):
    with site.jobs.batch(then=Act.s()) as batch:
        batch.add(Act.s("job"), delay=5)


ACTIONS = {
    "dispatch": lambda site: dispatch(Act.s("job", data=(1,)), delay=5, headers={"a": (1,)}),
    "canvas": lambda site: dispatch(
        Act.s("job") | echo.s(), serializer="pickle", compression="zlib"
    ),
    "dispatch_many": lambda site: dispatch_many(Act.s(n) for n in range(2)),
    "typed": typed,
    "after_commit": after_commit,
    "session": after_a_sessions_commit,
    "batch": in_a_batch,
}


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("canvas", "session")))
        for name in ACTIONS
    ],
)
def test_it_comes_out_unchanged_from_every_line(site, action):
    site.engine, interrupter = create_engine("sqlite://"), Interrupter()
    for landings in count():  # noqa: B007
        error = interrupter.run(lambda: ACTIONS[action](site))
        assert error is interrupter.error, interrupter.place
        if error is None:
            break
        # As from the job's `except` clause, while the traceback keeps all frames alive.
        assert buffer.current_buffer() is None, interrupter.place
        assert site.jobs.get(dispatch(Act.s("next"), queue="next").id), interrupter.place
    assert landings > 100
    assert site.jobs.pending_count(site.queue) > 0


@pytest.mark.slow
@pytest.mark.parametrize("action", ACTIONS)
def test_the_same_call_works_after_each_landing(site, action):
    site.engine, interrupter = create_engine("sqlite://"), Interrupter()
    while interrupter.run(lambda: ACTIONS[action](site)):
        before = site.jobs.pending_count()
        ACTIONS[action](site)
        assert site.jobs.pending_count() > before, interrupter.place


def test_it_comes_out_of_a_receiver_and_of_kombus_serializers(site):
    def interrupt(*_, **__):
        raise SoftTimeLimitExceeded

    class Slow:
        __json__ = __reduce__ = interrupt

    for serializer in ("json", "pickle"):
        with pytest.raises(SoftTimeLimitExceeded):
            dispatch(Act.s("job", data=Slow()), serializer=serializer)
    signals.before_task_publish.connect(interrupt)
    try:
        with pytest.raises(SoftTimeLimitExceeded):
            dispatch(Act.s("job"))
    finally:
        signals.before_task_publish.disconnect(interrupt)
    assert site.jobs.pending_count() == 0


def test_a_job_that_handles_it_gets_other_errors_as_they_are(site):
    try:
        raise SoftTimeLimitExceeded
    except SoftTimeLimitExceeded:
        with pytest.raises(celery_jobs.WrongArguments):
            dispatch(Ship.s(Address("High Street", {object()}), Code("x")))
