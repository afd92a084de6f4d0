"""`after_commit` over the ways in which a Django transaction begins and ends."""

import json

import psycopg

#: Scripts for `django_scripts`, and whether their data is committed.
ENDINGS = {
    "write dispatch": True,
    "write dispatch_to": True,
    "atomic[ dispatch write ]": True,
    "atomic[ dispatch write raise ]": False,
    "atomic[ write adispatch ]": True,
    "atomic[ write adispatch raise ]": False,
    "atomic[ write dispatch set_rollback ]": False,
    "atomic[ write_orphan dispatch ]": False,
    "atomic[ atomic[ write dispatch ] ]": True,
    "atomic[ atomic[ write dispatch ] raise ]": False,
    "atomic[ atomic[ write dispatch raise ] ]": False,
    "atomic[ write dispatch atomic[ write_twin ] ]": True,
    "atomic[ write dispatch flat[ raise ] ]": False,
    "atomic[ savepoint write dispatch undo ]": False,
    "atomic[ write dispatch savepoint undo ]": True,
    "atomic[ failing_hook write dispatch ]": True,
    "atomic:other[ write:other dispatch ]": True,
    "atomic:other[ write:other dispatch raise ]": False,
    "atomic[ atomic:other[ write:other dispatch_to:other ] raise ]": True,
    "request[ write dispatch ]": True,
    "request[ write dispatch raise ]": False,
    "request[ write:other dispatch set_rollback:other ]": False,
    "session_read atomic[ write dispatch raise ]": False,
}
REFUSED = {
    "atomic[ atomic:other[ dispatch ] ]": "connections['default'] or after_commit=connections['other']",
    "session_begin atomic[ dispatch ]": "connections['default'] or after_commit=session",
    "manual dispatch": "Autocommit is off",
    "manual atomic[ dispatch ]": "Autocommit is off",
}


def outcomes(site, database, scripts):
    arguments = map(json.dumps, (database, list(scripts)))
    process = site.spawn("-m", "tests.integrations.django_scripts", *arguments)
    assert process.popen.wait(60) == 0, process.logs()
    return json.loads(process.logs().splitlines()[-1])


def expected(endings):
    return {
        script: {"committed": committed, "stored": committed, "logged": int(not committed)}
        for script, committed in endings.items()
    }


def test_a_job_is_sent_only_if_its_data_was_committed(site):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    found = outcomes(site, database, [*ENDINGS, *REFUSED, "test_case write dispatch"])
    for script, fix in REFUSED.items():
        assert fix in found.pop(script)
    assert found.pop("test_case write dispatch")["stored"]  # By captureOnCommitCallbacks.
    assert found == expected(ENDINGS)


def test_postgres_takes_the_commit_of_a_failed_transaction_for_a_rollback(
    site, postgres_server_url
):
    parts = psycopg.conninfo.conninfo_to_dict(postgres_server_url)
    database = {name.upper(): value for name, value in parts.items()}
    database |= {"NAME": parts["dbname"], "ENGINE": "django.db.backends.postgresql"}
    endings = {
        "atomic[ write dispatch caught_error ]": False,
        "atomic[ write caught_error dispatch ]": False,
        "atomic[ write dispatch atomic[ write_twin ] ]": True,
        "atomic[ write dispatch savepoint caught_error undo ]": True,
    }
    assert outcomes(site, database, endings) == expected(endings)
