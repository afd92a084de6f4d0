"""A program that plays scripts on Django's transactions, and prints what came of each.

Django can be configured only once in a process, so the tests start this one.
"""

import gc
import json
import logging
import sys
from contextlib import ExitStack, suppress

import django
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import DatabaseError, connections, transaction
from django.http import HttpResponse
from django.test import Client, TestCase
from django.urls import path
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from celery_jobs import ConfigurationError, adispatch, dispatch, install
from tests.support.shop import Act, app

SQL = {
    "write": "INSERT INTO orders VALUES (2, NULL)",
    "write_twin": "INSERT INTO orders VALUES (1, NULL)",
    "write_orphan": "INSERT INTO orders VALUES (3, 99)",
}


class Failure(Exception):
    pass


def fail():
    raise Failure


def execute(sql, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def play(steps, cleanup):
    """`atomic[` opens a block that `]` closes. `name:alias` acts on another database."""
    for step in steps:
        name, _, alias = step.rstrip("[").partition(":")
        alias = alias or "default"
        match name:
            case "atomic" | "flat":
                block = list(until_closed(steps))
                savepoint = name == "atomic"
                with suppress(Failure, DatabaseError), transaction.atomic(alias, savepoint):
                    play(iter(block), cleanup)
            case "request":
                cleanup.script = list(until_closed(steps))
                request(cleanup)
            case "test_case":
                with TestCase.captureOnCommitCallbacks(execute=True) as callbacks:
                    cleanup.callback(TestCase._rollback_atomics, TestCase._enter_atomics())
                    play(steps, cleanup)
                assert len(callbacks) == 1
            case "dispatch":
                dispatch(Act.s("job"), task_id=cleanup.id, after_commit=True)
            case "dispatch_to":
                dispatch(Act.s("job"), task_id=cleanup.id, after_commit=connections[alias])
            case "adispatch":
                async_to_sync(adispatch)(Act.s("job"), task_id=cleanup.id, after_commit=True)
            case "raise":
                fail()
            case "failing_hook":
                transaction.on_commit(fail)
            case "set_rollback":
                transaction.set_rollback(True, alias)
            case "savepoint":
                savepoint = transaction.savepoint()
            case "undo":
                transaction.savepoint_rollback(savepoint)
            case "caught_error":
                with suppress(DatabaseError):
                    execute(SQL["write_twin"])
            case "manual":
                transaction.set_autocommit(False)
                cleanup.callback(transaction.set_autocommit, True)
                cleanup.callback(transaction.rollback)
            case "session_begin":
                cleanup.enter_context(Session(create_engine("sqlite://"))).begin()
            case "session_read":
                cleanup.enter_context(Session(create_engine("sqlite://"))).execute(text("SELECT 1"))
            case _:
                execute(SQL[name], alias)


def until_closed(steps):
    depth = 1
    for step in steps:
        if (depth := depth + step.endswith("[") - (step == "]")) == 0:
            return
        yield step


def request(cleanup):
    def view(request):
        play(iter(cleanup.script), cleanup)
        return HttpResponse()

    urlpatterns[0].callback = view
    for connection in connections.all():
        connection.settings_dict["ATOMIC_REQUESTS"] = True
        cleanup.callback(connection.settings_dict.update, ATOMIC_REQUESTS=False)
    with suppress(Failure):
        Client().get("/")


urlpatterns = [path("", fail)]


def main(database, scripts):
    other = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    databases = {"default": database, "other": other}
    settings.configure(DATABASES=databases, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["testserver"])
    django.setup()
    TestCase.databases = set(databases)
    warnings, outcomes = [], {}
    logging.getLogger("celery_jobs.publish.held").addFilter(warnings.append)
    for alias in databases:
        execute(
            "CREATE TEMP TABLE orders (id integer PRIMARY KEY,"
            " parent integer REFERENCES orders (id) DEFERRABLE INITIALLY DEFERRED)",
            alias,
        )
        execute(SQL["write_twin"], alias)
    for number, script in enumerate(scripts):
        try:
            with ExitStack() as cleanup:
                cleanup.id = f"job-{number}"
                play(iter(script.split()), cleanup)
        except ConfigurationError as error:
            outcomes[script] = str(error)
            continue
        if "failing_hook" in script:
            gc.collect()
        rows = [execute("SELECT id FROM orders WHERE id > 1", alias) for alias in databases]
        outcomes[script] = {
            "committed": any(rows),
            "stored": install(app).get(cleanup.id) is not None,
            "logged": sum(f"act[{cleanup.id}] was not" in one.getMessage() for one in warnings),
        }
        for alias in databases:
            execute("DELETE FROM orders WHERE id > 1", alias)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
