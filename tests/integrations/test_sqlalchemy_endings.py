"""`after_commit` over the ways in which a SQLAlchemy transaction begins and ends.

A row is a script. `dispatch` stands for one job, `sent` and `held` check where it is at that point,
and `!` marks a step that fails.
"""

import asyncio
import gc
import inspect

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from celery_jobs import adispatch, dispatch
from tests.integrations.orders import SECRET, Order
from tests.support.shop import Act

SQL = {
    "read": "SELECT 1",
    "read_with": "/* a comment */ WITH t AS (SELECT 1) SELECT * FROM t",
    "write": "INSERT INTO orders VALUES (2, 'new', NULL)",
    "write_with": "WITH t AS (SELECT 1) UPDATE orders AS o SET status = 'paid'",
    "write_orphan": "INSERT INTO orders VALUES (3, 'new', 99)",
    "write_twin": "INSERT INTO orders VALUES (1, 'new', NULL)",
    "sql_savepoint": "SAVEPOINT mine",
    "sql_rollback": "ROLLBACK",
    "sql_undo": "ROLLBACK TO mine",
}


class Script:
    """Runs steps on `holder`, a session or a connection, whether it is async or not."""

    def __init__(self, orders, holder, passed):
        self.orders, self.holder, self.passed = orders, holder, passed
        self.savepoints, self.outer = [], None

    async def run(self, script):
        for step in script.split():
            if step.endswith("!"):
                with pytest.raises(DBAPIError):
                    await self.step(step[:-1])
            else:
                await self.step(step)

    async def step(self, step):
        holder = self.holder
        match step:
            case "dispatch":
                send = adispatch if "Async" in type(holder).__name__ else dispatch
                option = holder if self.passed else True
                self.id = (await done(send(Act.s(SECRET), after_commit=option))).id
            case "sent" | "held":
                assert self.orders.stored(self.id) == (step == "sent")
            case "add" | "add_twin":
                holder.add(Order(id=1 if step == "add_twin" else 2))
            case "load":
                self.order = await done(holder.get(Order, 1))
            case "set":
                self.order.status = "paid"
            case "delete":
                await done(holder.delete(self.order))
            case "savepoint":
                self.savepoints.append(await done(holder.begin_nested()))
            case "release":
                await done(self.savepoints.pop().commit())
            case "undo":
                await done(self.savepoints.pop().rollback())
            case _ if step in SQL:
                await done(holder.execute(text(SQL[step])))
            case _ if step.startswith("outer_"):
                await done(getattr(self.outer, step.removeprefix("outer_"))())
            case _:
                await done(getattr(holder, step)())


async def done(value):
    return await value if inspect.isawaitable(value) else value


def play(orders, script, holder, passed=False, asynchronous=False, engine=None, **options):
    """`holder` is "connection", "session", or the mode in which a session joins a connection."""
    engine = engine or orders.engine(asynchronous, **options)
    session = AsyncSession if asynchronous else Session

    async def main():
        connection = holder != "session" and await done(engine.connect())
        if holder in ("session", "connection"):
            player = Script(orders, connection or session(engine), passed)
        else:
            player = Script(orders, session(connection, join_transaction_mode=holder), passed)
        player.outer = connection
        try:
            await player.run(script)
        finally:
            await done(player.holder.close())
            await done(connection and connection.close())
        return player.id

    return asyncio.run(main())


def check_each_way(orders, script, holder, sent, changed=None, **options):
    """Sync and async, each with `True` or with the holder passed, by turns."""
    is_even = len(script) % 2 == 0
    for asynchronous, passed in [(False, is_even), (False, not is_even), (True, is_even)]:
        orders.reset()
        id = play(orders, script, holder, passed, asynchronous, **options)
        assert orders.changed() == (sent if changed is None else changed)
        orders.check(id, sent)


EITHER = [
    ("begin dispatch write held commit sent", True),
    ("begin dispatch write rollback", False),
    ("begin dispatch write close", False),
    ("write dispatch held commit sent", True),
    ("write dispatch rollback commit", False),
    ("write dispatch close", False),
    ("write_with dispatch close", False),
    ("write dispatch invalidate", False),
    ("write dispatch sql_rollback commit", False),
    ("read dispatch write held commit sent", True),
    ("read dispatch write close", False),
    ("read dispatch write rollback", False),
    ("write commit dispatch sent close", True),
    ("write commit read dispatch sent rollback", True),
    ("write commit read_with dispatch sent close", True),
    ("read commit write dispatch close", False),
    ("read commit begin dispatch write rollback", False),
    ("write_orphan dispatch commit! rollback commit", False),
    ("write_orphan dispatch commit! close", False),
    ("write dispatch write_twin! commit", True),
    ("begin savepoint write dispatch release held commit", True),
    ("begin savepoint write dispatch release rollback", False),
    ("begin savepoint dispatch write undo commit", False),
    ("begin savepoint savepoint write dispatch release undo commit", False),
    ("write dispatch savepoint write_twin! undo commit", True),
    ("savepoint write dispatch commit", True),
    ("savepoint write dispatch close", False),
    ("write commit savepoint write_twin! undo dispatch sent", True),
    ("begin sql_savepoint write dispatch sql_undo commit", False),
    ("write dispatch sql_savepoint sql_undo sql_undo commit", True),
]
UNFLUSHED = [
    ("add dispatch held commit sent", True),
    ("add dispatch close", False),
    ("add dispatch rollback commit", False),
    ("add flush dispatch close", False),
    ("add dispatch expunge_all close", False),
    ("load set dispatch held commit", True),
    ("load set dispatch close", False),
    ("load dispatch set close", False),
    ("load delete dispatch held commit", True),
    ("load delete dispatch close", False),
    ("load dispatch delete close", False),
    ("load dispatch add close", False),
    ("load commit set dispatch close", False),
    ("add commit load dispatch sent close", True),
    ("load commit close load dispatch set rollback", False),
    ("add_twin dispatch commit! rollback commit", False),
    ("add_twin flush! dispatch close", False),
    ("begin savepoint add_twin flush! dispatch undo commit", False),
    ("add dispatch savepoint add_twin flush! undo commit", True),
]


@pytest.mark.parametrize(("script", "committed"), EITHER + UNFLUSHED)
def test_a_session_sends_the_job_only_if_its_data_was_committed(orders, script, committed):
    check_each_way(orders, script, "session", committed)


@pytest.mark.parametrize(("script", "committed"), EITHER)
def test_a_connection_sends_the_job_only_if_its_data_was_committed(orders, script, committed):
    check_each_way(orders, script, "connection", committed)


@pytest.mark.parametrize("holder", ["session", "connection"])
@pytest.mark.parametrize(
    ("script", "sent"),
    [
        ("read dispatch held close", True),
        ("read_with dispatch held commit", True),
        ("read dispatch rollback", False),
        ("begin read dispatch close", False),
    ],
)
def test_a_transaction_that_has_only_read(orders, holder, script, sent):
    check_each_way(orders, script, holder, sent, changed=False)


@pytest.mark.parametrize(
    ("holder", "script", "committed"),
    [
        ("connection", "write dispatch sent rollback", True),
        ("connection", "begin write dispatch sent close", True),
        ("session", "write dispatch sent close", True),
        ("session", "begin add flush dispatch sent rollback", True),
        ("session", "add dispatch held close", False),
        ("session", "load set dispatch held rollback", False),
        ("session", "add dispatch flush close", True),
        ("session", "add dispatch flush rollback", True),
        ("session", "add_twin dispatch flush! rollback", False),
        ("rollback_only", "outer_begin add dispatch held commit sent outer_rollback", True),
    ],
)
def test_an_autocommit_engine(orders, holder, script, committed):
    check_each_way(orders, script, holder, committed, autocommit=True)


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
@pytest.mark.parametrize(
    ("script", "committed"),
    [
        ("outer_begin add dispatch commit held outer_commit sent", True),
        ("outer_begin add dispatch commit outer_rollback", False),
        ("outer_begin add commit dispatch held outer_rollback", False),
        ("outer_begin add commit load dispatch close held outer_commit", True),
        ("outer_begin add dispatch close outer_commit", False),
        ("outer_begin add dispatch flush rollback outer_commit", False),
        ("outer_begin begin savepoint dispatch add undo commit outer_commit", False),
        ("add dispatch held commit sent", True),
    ],
)
def test_a_session_inside_the_transaction_of_a_connection(orders, mode, script, committed):
    check_each_way(orders, script, mode, committed)


@pytest.mark.parametrize(
    ("mode", "ending", "committed"),
    [
        ("rollback_only", "close outer_commit", True),
        ("create_savepoint", "close outer_commit", False),
        ("control_fully", "commit sent", True),
    ],
)
def test_what_a_joined_session_has_flushed(orders, mode, ending, committed):
    check_each_way(orders, f"outer_begin add dispatch flush {ending}", mode, committed)


@pytest.mark.parametrize(
    ("script", "committed"),
    [("dispatch held add commit", True), ("dispatch add close", False)],
)
def test_a_passed_session_is_waited_for_before_its_first_use(orders, script, committed):
    orders.check(play(orders, script, "session", passed=True), committed)
    assert orders.changed() == committed


@pytest.mark.parametrize("holder", ["session", "connection"])
@pytest.mark.parametrize(("script", "sent"), [("read", True), ("write", False)])
def test_an_exception_that_is_being_handled_is_no_evidence(orders, holder, script, sent):
    try:
        raise ValueError
    except ValueError:
        orders.check(play(orders, f"{script} dispatch close", holder), sent)


@pytest.mark.parametrize("holder", ["session", "connection"])
def test_a_listener_that_stops_the_commit(orders, holder):
    def refuse(connection):
        raise OperationalError("COMMIT", None, Exception())

    event.listen(engine := orders.engine(), "commit", refuse)
    id = play(orders, "write dispatch commit! close", holder, engine=engine)
    gc.collect(1)
    assert not orders.changed()
    orders.check(id, False)


@pytest.mark.parametrize("holder", ["session", "connection"])
@pytest.mark.parametrize(
    ("script", "committed"),
    [
        ("write dispatch write_twin! commit", False),
        ("write dispatch savepoint write_twin! undo commit", True),
    ],
)
def test_postgres_takes_the_commit_of_a_failed_transaction_for_a_rollback(
    orders, postgres_server_url, holder, script, committed
):
    engine = create_engine(postgres_server_url.replace("://", "+psycopg://"), pool_size=1)
    with engine.begin() as connection:
        connection.execute(text("CREATE TEMP TABLE orders (id int UNIQUE, status text, p int)"))
        connection.execute(text(SQL["write_twin"]))
    id = play(orders, script, holder, engine=engine)
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM orders")) == 1 + committed
    engine.dispose()
    orders.check(id, committed)
