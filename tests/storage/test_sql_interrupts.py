"""An exception from a signal handler, at any point of a call to a SQL storage."""

import gc
import itertools
import random
import signal
import sys

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_jobs.storage import Change, ClaimRequest, Outcome, Value
from celery_jobs.storage.postgres import pool
from celery_jobs.testing.helpers import claim, job
from tests.support.tracing import raised_under

# An interrupted `connect` or `open` leaves its object to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def end_and_claim(storage, held):
    outcome = Outcome(held.claim, "complete", follow_ups=[job("next")], values=[Value("v", b"1")])
    storage.finish_and_claim([outcome], ClaimRequest(["q", "b"], 1, 60))


CALLS = {
    "push": lambda storage, held: storage.push([job("a")]),
    "finish_and_claim": end_and_claim,
    "conflict": lambda storage, held: storage.commit(Change({"missing": b"1"})),
    "renew": lambda storage, held: storage.renew([held.claim], 60, started=True),
    "reconnect": lambda storage, held: (storage.close(), storage.count()),
}


def interrupt_at(line, error, call, where):
    """Raise `error` at the nth line that runs in files whose path has one of `where` in it."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_name == "__del__":  # Python itself ignores what is raised there.
            sys.settrace(None)
        if not any(part in frame.f_code.co_filename for part in where):
            return None
        if event == "line" and next(lines) == line:
            raised.append(error)
            raise error
        return trace

    raised = []
    caught = raised_under(trace, call)
    if caught and caught is not error:
        raise caught
    assert caught or not raised, "the exception was swallowed"
    return caught is error


@pytest.fixture
def storages(database, opened, monkeypatch):
    """With one connection, a slot that is not given back stops the next call."""
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 1)
    other = opened(database.url, 3)
    other.check()
    return opened(database.url, 3), other


def assert_usable(storage, other):
    other.set_value("probe", mark := random.randbytes(8), None)
    assert storage.commit(Change({"probe": mark}, values={"probe": (None, None)}))
    assert other.get_values(["probe"]) == [None]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_at_every_line_of_a_busy_workers_call(storages):
    try_every_line(storages, "finish_and_claim", [SoftTimeLimitExceeded], ["celery_jobs/storage"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_at_every_line_of_each_call_and_of_the_driver(storages, name):
    kinds = [SoftTimeLimitExceeded, KeyboardInterrupt, TimeoutError]
    try_every_line(storages, name, kinds, ["celery_jobs/storage", "psycopg/cursor"])


def try_every_line(storages, name, kinds, where):
    storage, other = storages
    for line in itertools.count():
        other.push([job("held", "held")])
        [held] = claim(storage, 1, "held")
        # Its traceback keeps the call's frames alive, as a log record would.
        error = kinds[line % len(kinds)]()
        if not interrupt_at(line, error, lambda h=held: CALLS[name](storage, h), where):
            break
        assert_usable(storage, other)
    assert line > 20


def test_with_real_timers(storages):
    storage, other = storages
    seeded = random.Random(1)

    def interrupt(number, frame):
        raise SoftTimeLimitExceeded

    before = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, 0)
    gc.disable()  # Python ignores an exception that lands in a finalizer.
    try:
        for _ in range(25):
            with pytest.raises(SoftTimeLimitExceeded):  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, seeded.uniform(0.0001, 0.004))
                for _ in range(500):
                    storage.push([job("a")])
                    end_and_claim(storage, *claim(storage, 1))
            assert_usable(storage, other)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)


@pytest.mark.slow
def test_the_callers_connection_can_roll_back_and_go_on(pg, opened):
    storage = opened(pg.url)
    change = Change({"n": None}, jobs=[job("a")])
    with pg.connect() as application:
        inside = storage.within(application)
        where = ["celery_jobs/storage"]
        for line in itertools.count():
            more = interrupt_at(line, SoftTimeLimitExceeded(), lambda: inside.commit(change), where)
            application.rollback()
            assert (application.execute("SELECT 1").fetchall(), storage.count()) == ([(1,)], 0)
            if not more:
                break


def test_a_time_limit_ends_a_wait_on_the_callers_connection(pg, opened):
    storage, change = opened(pg.url), Change({"n": None}, jobs=[job("a")])

    def interrupt(number, frame):
        raise SoftTimeLimitExceeded

    with pg.connect() as holder, pg.connect() as application:
        storage.within(holder).commit(change)
        inside, before = storage.within(application), signal.signal(signal.SIGALRM, interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            with pytest.raises(SoftTimeLimitExceeded):
                inside.commit(change)
        finally:
            signal.signal(signal.SIGALRM, before)
            signal.setitimer(signal.ITIMER_REAL, *timer)
        application.rollback()
        assert application.execute("SELECT 1").fetchall() == [(1,)]
