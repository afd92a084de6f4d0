"""Dispatching with a database transaction."""

import asyncio
import json
from contextlib import suppress
from contextvars import copy_context

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import celery_jobs
from celery_jobs import ConfigurationError, dispatch, dispatch_many
from celery_jobs.publish import transactions
from tests.support.flows import Distinct, variant
from tests.support.shop import Act, plain
from tests.support.site import Site

Committed = variant("committed", after_commit=True)


@pytest.fixture
def session(tmp_path):
    transactions.load()
    with Session(sqlalchemy.create_engine(f"sqlite:///{tmp_path}/app.db")) as session:
        yield session


def ran(site):
    site.jobs.process(100)
    return sorted(site.order())


def test_sqlalchemy_sends_on_commit_and_not_what_a_savepoint_undid(anywhere, session):
    with session.begin():
        kept = dispatch(Act.s("per call"), after_commit=True)
        Committed.delay("per Job")
        dispatch_many([plain.s("plain")], after_commit=session)
        with session.begin_nested():
            dispatch(Act.s("inner"), after_commit=True)
        with suppress(ZeroDivisionError), session.begin_nested():
            with session.begin_nested():
                dispatch(Act.s("undone"), after_commit=True)
            raise ZeroDivisionError
        assert (len(kept.id), anywhere.jobs.pending_count()) == (36, 0)
        dispatch(Committed.s("at once"), after_commit=False)
        assert anywhere.jobs.pending_count() == 1
    assert ran(anywhere) == ["at once", "inner", "per Job", "per call", "plain"]
    assert anywhere.starts("per call")[0]["id"] == kept.id


@pytest.mark.parametrize("end", ["rollback", "close"])
def test_a_rollback_sends_nothing_and_takes_no_unique_key(site, session, end):
    dispatch(Distinct.s("job"), after_commit=session)
    session.execute(sqlalchemy.text("CREATE TABLE t (n)"))
    getattr(session, end)()
    session.commit()
    assert site.jobs.pending_count() == 0
    assert not dispatch(Distinct.s("job"), after_commit=True).duplicate
    assert ran(site) == ["job"]


def test_a_bad_job_raises_inside_the_transaction(site, session):
    with session.begin(), pytest.raises(Exception, match="JSON"):
        Committed.delay("job", data=object())


def test_two_open_sessions_are_ambiguous(site, session):
    with (
        session.begin(),
        Session(session.bind).begin(),
        pytest.raises(ConfigurationError, match="=session"),
    ):
        dispatch(Act.s("job"), after_commit=True)


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_session_that_was_begun_in_another_context_is_found_once_it_is_used(site, session, end):
    copy_context().run(session.begin)  # As FastAPI runs a dependency.
    session.execute(sqlalchemy.text("SELECT 1"))
    dispatch(Act.s("job"), after_commit=True)
    assert site.jobs.pending_count() == 0
    getattr(session, end)()
    assert site.jobs.pending_count() == (end == "commit")


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_each_of_many_waits_for_a_commit_or_not(site, session, end):
    session.begin()
    chain = Committed.si("first") | Act.si("second")
    dispatch_many(
        [Act.s("now"), Committed.s("later"), chain, Committed.s("now").set(after_commit=False)]
    )
    assert ran(site) == ["now", "now"]
    getattr(session, end)()
    assert ran(site) == sorted(["now", "now", *["first", "later", "second"] * (end == "commit")])


def test_an_async_session(site, tmp_path):
    async def handler():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db")
        async with AsyncSession(engine) as session, session.begin():
            await celery_jobs.adispatch(Committed.s("job"))
            waiting = site.jobs.pending_count()
        await engine.dispose()
        return waiting

    assert (asyncio.run(handler()), ran(site)) == (0, ["job"])


def test_eager_mode_waits_for_the_commit_too(site, session):
    site.configure(task_always_eager=True)
    with session.begin():
        Committed.delay("per Job"), dispatch(plain.s("per call"), after_commit=True)
        assert site.starts() == []
    assert site.order() == ["per Job", "per call"]


DJANGO = """
import json, os, sys
from contextlib import suppress
import django
from django.conf import settings
settings.configure(DATABASES={"default": json.loads(sys.argv[1])})
django.setup()
os.environ["DJANGO_SETTINGS_MODULE"] = "unused"
from django.db import connection, transaction
from asgiref.sync import async_to_sync
from celery_jobs import adispatch, dispatch, pending_count
from tests.support.shop import Act, decorated
option = {"connection": connection} if "postgres" in sys.argv[1] else {"after_commit": True}
with transaction.atomic():
    dispatch(Act.s("kept"), **option)
    decorated.delay_on_commit("upgraded task")
    with suppress(ZeroDivisionError), transaction.atomic():
        dispatch(Act.s("savepoint"), **option)
        1 / 0
    assert pending_count() == 0
with suppress(ZeroDivisionError), transaction.atomic():
    dispatch(Act.s("rolled back"), **option)
    Act.delay_on_commit("rolled back")
    async_to_sync(adispatch)(Act.s("rolled back"), **option)
    1 / 0
dispatch(Act.s("no transaction"), **option)
"""


def check_django(site, database):
    assert site.spawn("-c", DJANGO, database).popen.wait(60) == 0, site.logs()
    assert ran(site) == ["kept", "no transaction", "upgraded task"]


def test_django_after_commit(site):
    check_django(site, '{"ENGINE": "django.db.backends.sqlite3", "NAME": "app.db"}')


@pytest.fixture
def on_postgres(tmp_path, postgres_url):
    site = Site(tmp_path, {"broker_url": f"jobs+{postgres_url}"})
    yield site
    site.close()


def test_django_connection(on_postgres, postgres_server_url):
    parts = psycopg.conninfo.conninfo_to_dict(postgres_server_url)
    database = {name.upper(): value for name, value in parts.items()}
    database |= {"NAME": parts["dbname"], "ENGINE": "django.db.backends.postgresql"}
    check_django(on_postgres, json.dumps(database))


@pytest.mark.parametrize("library", ["psycopg", "Session", "Connection"])
def test_job_and_data_commit_or_roll_back_together(on_postgres, postgres_server_url, library):
    engine = sqlalchemy.create_engine(postgres_server_url.replace("://", "+psycopg://"))
    openers = {
        "psycopg": lambda: psycopg.connect(postgres_server_url, row_factory=psycopg.rows.dict_row),
        "Session": lambda: Session(engine),
        "Connection": engine.connect,
    }
    with openers[library]() as connection:
        dispatch_many([Act.s("undone"), Distinct.s("unique")], connection=connection)
        connection.rollback()
        results = [dispatch(Distinct.s("unique"), connection=connection) for _ in range(2)]
        dispatch(Act.s("first") | Act.si("second"), connection=connection)
        assert ([r.duplicate for r in results], on_postgres.jobs.pending_count()) == (
            [False, True],
            0,
        )
        connection.commit()
    engine.dispose()
    assert ran(on_postgres) == ["first", "second", "unique"]


def test_a_connection_to_another_database_is_refused(on_postgres, postgres_server_url, site):
    with psycopg.connect(postgres_server_url, dbname="template1") as connection:
        with pytest.raises(ConfigurationError, match="another database"):
            on_postgres.jobs.dispatch(Act.s("job"), connection=connection)
        with pytest.raises(ConfigurationError, match="use after_commit"):
            site.jobs.dispatch(Act.s("job"), connection=connection)
