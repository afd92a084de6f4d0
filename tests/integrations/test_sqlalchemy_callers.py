"""Which transaction `after_commit=True` finds, and what happens to one that is never ended."""

import asyncio
import gc
import threading
from contextlib import suppress

import flask
import flask_sqlalchemy
import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celery_jobs import ConfigurationError, Job, adispatch, dispatch, dispatch_many
from tests.integrations.orders import SECRET, Order
from tests.support.shop import Act


def send(after_commit=True):
    return dispatch(Act.s(SECRET), after_commit=after_commit).id


async def asend(after_commit=True):
    return (await adispatch(Act.s(SECRET), after_commit=after_commit)).id


def client_of(web):
    return httpx.AsyncClient(transport=httpx.ASGITransport(web), base_url="http://shop")


def post(web):
    async def main():
        async with client_of(web) as client:
            return (await client.post("/")).status_code

    return asyncio.run(main())


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("kind", ["sync", "async handler", "async dependency", "async"])
def test_fastapi_with_a_transaction_that_a_dependency_begins(orders, kind, middleware, fails):
    web, ids = FastAPI(), []

    def begun():
        with Session(orders.engine()) as session, session.begin():
            yield session

    async def begun_async():
        async with AsyncSession(orders.engine(asynchronous=True)) as session, session.begin():
            yield session

    dependency = Depends(begun_async if kind in ("async dependency", "async") else begun)

    def finish(session, id):
        ids.append(id)
        assert not orders.stored(id)
        session.add(Order(id=2))
        if fails:
            raise HTTPException(409)

    def handler(session=dependency):
        finish(session, send())

    async def async_handler(session=dependency):
        finish(session, await asend())

    web.post("/")(async_handler if kind in ("async handler", "async") else handler)
    if middleware:
        web.middleware("http")(lambda request, call_next: call_next(request))
    assert post(web) == (409 if fails else 200)
    assert orders.changed() != fails
    orders.check(ids[0], not fails)


@pytest.mark.parametrize("commits", [False, True])
def test_fastapi_with_a_session_that_a_handler_commits_before_it_fails(orders, commits):
    web, ids = FastAPI(), []

    def opened():
        with Session(orders.engine()) as session:
            yield session

    def loaded(session=Depends(opened)):  # noqa: B008
        return session.get(Order, 1)

    @web.post("/")
    def handler(session=Depends(opened), order=Depends(loaded)):  # noqa: B008
        order.status = "paid"
        if commits:
            session.commit()
        ids.append(order.id and send())
        raise HTTPException(402)

    assert (post(web), orders.changed()) == (402, commits)
    orders.check(ids[0], commits)


@pytest.mark.parametrize("middleware", [False, True])
def test_concurrent_fastapi_requests_wait_only_for_their_own_transactions(orders, middleware):
    web, ids, engine, together = FastAPI(), {}, orders.engine(), threading.Barrier(12, timeout=30)

    def begun():
        with Session(engine) as session, session.begin():
            yield session

    def dispatch_among_the_others(n):
        together.wait()
        ids[n] = send()
        stored = orders.stored(ids[n])
        together.wait()
        return stored

    @web.post("/0/{n}")
    def innocent(n: int):
        assert dispatch_among_the_others(n)

    @web.post("/{ending}/{n}", dependencies=[Depends(begun)])
    def in_transaction(ending: int, n: int):
        assert not dispatch_among_the_others(n)
        if ending == 2:
            raise HTTPException(409)

    async def main():
        async with client_of(web) as client:
            await asyncio.gather(*(client.post(f"/{n % 3}/{n}") for n in range(12)))

    if middleware:
        web.middleware("http")(lambda request, call_next: call_next(request))
    asyncio.run(main())
    for n in range(12):
        orders.check(ids[n], n % 3 != 2)


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize(
    ("script", "committed"),
    [
        ("dispatch commit", True),
        ("commit dispatch", True),
        ("commit dispatch abort", True),
        ("dispatch abort", False),
        ("flush dispatch", False),
    ],
)
def test_flask_sqlalchemy(orders, script, committed, passed):
    web, ids = flask.Flask(__name__), []
    web.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{orders.path}"
    db = flask_sqlalchemy.SQLAlchemy(web)

    @web.post("/")
    def handler():
        db.session.add(order := Order(id=2))
        steps = {
            "dispatch": lambda: ids.append(order.id and send(db.session if passed else True)),
            "abort": lambda: flask.abort(409),
        }
        for step in script.split():
            (steps.get(step) or getattr(db.session, step))()
        return ""

    assert web.test_client().post("/").status_code == (409 if "abort" in script else 200)
    with web.app_context():
        db.engine.dispose()
    assert orders.changed() == committed
    orders.check(ids[0], committed)


def test_adispatch_refuses_a_scoped_session_that_its_thread_cannot_reach(orders):
    by_task = async_scoped_session(async_sessionmaker(orders.engine(True)), asyncio.current_task)
    for scoped in (by_task, scoped_session(sessionmaker(orders.engine()))):
        with pytest.raises(ConfigurationError, match=r"after_commit=Session\(\)"):
            asyncio.run(asend(scoped))


@pytest.mark.parametrize("commits", [False, True])
def test_a_transaction_with_changes_outranks_one_that_has_only_read(orders, commits):
    with Session(orders.engine()) as reader, Session(orders.engine()) as writer:
        reader.get(Order, 1)
        writer.add(Order(id=2))
        id = send()
        (writer.commit if commits else writer.rollback)()
        orders.check(id, commits)


def test_a_reader_does_not_drop_the_job_of_what_another_session_has_committed(orders):
    with Session(orders.engine()) as reader:
        reader.get(Order, 1)
        with Session(orders.engine()) as writer, writer.begin():
            writer.add(Order(id=2))
        id = send()
        reader.rollback()
    orders.check(id, True)


def test_a_session_that_has_just_committed_rivals_one_with_changes_until_it_is_closed(orders):
    with Session(orders.engine()) as outer:
        outer.add(Order(id=2))
        with Session(orders.engine()) as inner:
            inner.add(Order(id=3))
            inner.commit()
            with pytest.raises(ConfigurationError, match="could mean either"):
                send()
            orders.check(send(inner), True)
        id = send()
    orders.check(id, False)


def test_an_assignment_that_changes_nothing_is_no_change(orders):
    with Session(orders.engine()) as session:
        session.add(order := Order(id=2))
        session.commit()
        order.status = order.status
        id = send()
    orders.check(id, True)


def test_a_session_and_a_connection_are_ambiguous(orders):
    with (
        orders.engine().begin(),
        Session(orders.engine()).begin(),
        pytest.raises(ConfigurationError, match="after_commit=connection or after_commit=session"),
    ):
        send()


def test_sqlalchemy_1_is_refused(orders, monkeypatch):
    monkeypatch.setattr("sqlalchemy.__version__", "1.4.54")
    with pytest.raises(ConfigurationError, match="upgrade to SQLAlchemy 2"):
        send()


def test_a_generator_of_signatures_may_begin_the_transaction(orders):
    with Session(orders.engine()) as session:
        signatures = (session.add(Order(id=id)) or Act.s(SECRET) for id in (2, 3))
        results = dispatch_many(signatures, after_commit=True)
    assert len(results) == 2
    for result in results:
        orders.check(result.id, False)


def test_eager_mode_logs_a_drop(orders):
    orders.site.configure(task_always_eager=True)
    with suppress(ZeroDivisionError), orders.engine().begin():
        ids = [send(), Act.s(SECRET).apply_async(after_commit=True).id]
        raise ZeroDivisionError
    assert orders.site.starts() == []
    for id in ids:
        orders.check(id, False)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("kind", ["session", "connection"])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_transaction_that_is_garbage_collected(orders, kind, writes):
    holder = Session(orders.engine()) if kind == "session" else orders.engine().connect()
    holder.execute(text("DELETE FROM orders" if writes else "SELECT 1"))
    if writes and kind == "session":
        holder.add(Order(id=2))
    id = send()
    assert not orders.stored(id)
    del holder
    gc.collect()
    orders.site.until(lambda: writes or orders.stored(id))
    orders.check(id, not writes)


@pytest.mark.parametrize(
    ("scripts", "sent"),
    [
        (["add commit read dispatch"], True),
        (["read dispatch"], True),
        (["add commit", "read dispatch add rollback"], False),
        (["add", "dispatch"], True),
    ],
)
def test_a_session_that_outlives_the_jobs_that_use_it(orders, scripts, sent):
    db, ids = scoped_session(sessionmaker(orders.engine())), []
    steps = {
        "add": lambda: db.add(Order()),
        "read": lambda: db.get(Order, 1),
        "dispatch": lambda: ids.append(dispatch(Act.s(SECRET), after_commit=True, queue="q").id),
    }

    @orders.site.app.task(base=Job, shared=False)
    def run(script):
        for step in script.split():
            (steps.get(step) or getattr(db, step))()

    for script in scripts:
        run.delay(script)
        orders.site.jobs.process(queues=orders.site.queue)
    try:
        orders.check(ids[0], sent)
    finally:
        db.remove()


SCRIPT = """
import os, sys
from celery_jobs import dispatch
from tests.support.shop import Act, app
assert "sqlalchemy" not in sys.modules
from sqlalchemy import create_engine, text
engine = create_engine("sqlite:///orders.db")
def send(id, after_commit=True):
    dispatch(Act.s("job"), task_id=id, after_commit=after_commit)
with engine.connect() as connection, connection.begin() as transaction:
    send("undone")
    transaction.rollback()
assert "sqlalchemy.orm" not in sys.modules
from sqlalchemy.orm import Session
reader, writer = Session(engine), Session(engine)
reader.execute(text("SELECT 1"))
send("read")
writer.execute(text("DELETE FROM orders"))
send("unfinished")
if os.fork() == 0:
    send("child")
    sys.exit()
os.wait()
"""


def test_a_script_that_imports_sqlalchemy_late_forks_and_exits_with_open_sessions(orders):
    process = orders.site.spawn("-c", SCRIPT)
    assert process.popen.wait(60) == 0, process.logs()
    assert process.logs().splitlines() == [
        "act[undone] was not sent: its transaction was rolled back",
        "act[unfinished] was not sent: its transaction was left open and never committed",
    ]
    assert orders.site.jobs.pending_count() == 2
    assert orders.stored("read")
    assert orders.stored("child")
