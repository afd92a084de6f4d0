import os
import pickle

import pytest

from celery_jobs import dispatch
from celery_jobs.testing import helpers
from tests.admin.conftest import MARKUP, cli
from tests.support.servers import Redis, free_port
from tests.support.shop import Act, Once
from tests.support.site import KEY_A, KEY_B, Site


def ids(site, *arguments):
    return [job["id"] for job in cli(site, *arguments, "--json")]


def test_status_counts_and_says_why_jobs_wait(trouble):
    cli(trouble, "pause", " CELERY\n")
    default, mail = cli(trouble, "status", "--json")
    assert (default["scheduled"], default["failed"], default["oldest_seconds"]) == (1, 2, None)
    assert default["waiting_because"] == ["paused", "delayed, or waiting to be retried"]
    assert (mail["ready"], mail["failed"]) == (1, 1)
    assert mail["oldest_seconds"] > 0
    assert "no worker serves this queue" in cli(trouble, "status")


def test_status_includes_the_brokers_messages(beside):
    beside.app.tasks["plain"].delay("a")
    dispatch(Act.s("b"))
    [row] = [row for row in cli(beside, "status", "--json") if row["queue"] == beside.queue]
    assert row["ready"] == 2


def test_filters(trouble):
    a, b, c = trouble.ids
    assert ids(trouble, "failed") == [c, b, a]
    assert ids(trouble, "failed", "--error", " valueerror ") == [c, a]
    assert ids(trouble, "failed", "--queue", "celery", "--name", "A*") == [b, a]
    assert ids(trouble, "failed", "--search", "keyerr") == [b]
    assert ids(trouble, "failed", "--newer-than", "1 H", "--limit", "2") == [c, b]
    assert (
        ids(trouble, "failed", "--older-than", "1h") == ids(trouble, "failed", "--name", "%") == []
    )
    assert ids(trouble, "pending") == [trouble.waiting, trouble.later]
    assert ids(trouble, "pending", "--state", "Scheduled") == [trouble.later]
    assert ids(trouble, "pending", "--queue", "mail", "--name", "act") == [trouble.waiting]


def test_secrets_show_on_request_only_and_stay_text(trouble):
    for arguments in (["failed"], ["show", trouble.ids[0]]):
        assert "ValueError" in (hidden := cli(trouble, *arguments))
        assert "onerror" not in hidden + str(cli(trouble, *arguments, "--json"))
        assert "onerror=alert(1)>\\x1b[2J" in (shown := cli(trouble, *arguments, "--reveal"))
        assert "\x1b" not in shown
    errors = cli(trouble, "show", trouble.ids[0], "--reveal", "--json")["errors"]
    assert [MARKUP in error["traceback"] for error in errors] == [True, True]


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("key", [KEY_A, None])
def test_looking_never_unpickles(site, key):
    site.configure(accept_content=["pickle", "json"], jobs_key=key)
    result = dispatch(Act.s("a", data=Bomb(str(site.folder / "boom"))), serializer="pickle")
    assert "pickle" in cli(site, "show", result.id, "--reveal", "--json")["arguments"]
    cli(site, "pending", "--reveal")
    assert not (site.folder / "boom").exists()
    pickle.loads(pickle.dumps(Bomb(str(site.folder / "boom"))))
    assert (site.folder / "boom").exists()


def test_retry_delete_cancel_and_process(trouble):
    a, b, c = trouble.ids
    assert "2 retried" in cli(trouble, "retry", "--error", "ValueError")
    assert "Delete 1 job(s)" in cli(trouble, "delete", b, input="n\n", code=1)
    assert "Aborted" in cli(trouble, "flush", code=1)
    assert ids(trouble, "failed") == [b]
    assert "1 deleted" in cli(trouble, "flush", input="y\n")
    assert "2 cancelled" in cli(trouble, "cancel", "--queue", "mail", "--yes")
    cli(trouble, "cancel", trouble.later)
    assert "1 ran" in cli(trouble, "process")
    assert trouble.order("end") == ["a"]
    assert not any(map(trouble.jobs.get, [a, b, c, trouble.waiting, trouble.later]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "nope"], "No stored job has the id 'nope'"),
        (["retry", "nope"], "No failed job has the id 'nope'"),
        (["delete", "nope"], "No failed job has the id 'nope'"),
        (["cancel", "no\x1bpe"], "printable"),
        (["cancel", "nope"], "No unfinished job"),
        (["show"], "by its id or its key"),
        (["show", "--key", "999"], "No stored job has the key 999"),
        (["delete", "--key", "", "--yes"], "key is ''"),
        (["cancel", "--key", "9" * 19], "use the whole number"),
        (["retry", "--key", "1", "--all"], "Say which jobs"),
        (["retry", "a", "b", "--key", "1"], "Say which jobs"),
        (["retry"], "Say which jobs"),
        (["delete", "--all", "--queue", "mail", "--yes"], "Say which jobs"),
        (["delete", "--queue", "", "--yes"], "queue is ''"),
        (["failed", "--older-than", "soon"], "use an age such as"),
        (["pending", "--state", "failed"], "use one of"),
        (["pause", "mial"], "the queues are celery, mail"),
        (["process", "--limit", "-1"], "limit is -1"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(trouble, arguments, cause):
    [line] = cli(trouble, *arguments, code=1).splitlines()
    assert cause in line
    assert (len(ids(trouble, "failed")), trouble.jobs.pending_count()) == (3, 2)


def test_after_rekey_the_old_key_can_go(trouble):
    done = dispatch(Act.s("done", data="kept"), queue="done")
    trouble.jobs.process(1, "done")
    with trouble.jobs.batch(then=Act.si("then")) as batch:
        batch.add(Act.s("member"))
    trouble.configure(jobs_key=KEY_B)
    assert "stored jobs need the key" in cli(trouble, "doctor", code=1)
    assert "need a key" in cli(trouble, "rekey", code=1)
    trouble.configure(jobs_key=f"{KEY_B},{KEY_A}")
    assert "0 busy, 0 unreadable" in cli(trouble, "rekey")
    assert cli(trouble, "rekey").startswith("0 rewritten")
    trouble.configure(jobs_key=KEY_B)
    assert trouble.app.AsyncResult(done.id).get(timeout=1) == "kept"
    assert MARKUP in trouble.jobs.get(trouble.ids[0]).errors[0].message
    cli(trouble, "retry", "--all")
    trouble.jobs.process(20)
    assert sorted(trouble.order("end")) == ["a", "b", "c", "done", "member", "now", "then"]


def test_doctor_fails_until_a_worker_serves_the_queue(site):
    dispatch(Act.s("a"), queue="mail")
    assert "start one with -Q mail" in cli(site, "doctor", code=1)
    site.worker("-Q", "mail,celery")
    site.until(lambda: all(row["workers"] for row in cli(site, "status", "--json")))
    assert "error" not in site.celery("jobs", "doctor", "--strict")


def test_doctor_names_what_is_wrong_with_a_server(start, tmp_path):
    down = Site(tmp_path, {"broker_url": f"jobs+redis://:hunter2@127.0.0.1:{free_port()}"})
    assert "hunter2" not in cli(down, "doctor", code=1)
    evicting = start(Redis, "--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    assert "noeviction" in cli(down.configure(broker_url=f"jobs+{evicting.url}"), "doctor", code=1)
    forgetful = start(Redis, "--appendonly", "no")
    assert "appendonly yes" in cli(down.configure(broker_url=f"jobs+{forgetful.url}"), "doctor")


def test_only_keygen_works_without_an_app(site):
    assert len(site.celery("jobs", "keygen", app=None).strip()) == 64
    assert "celery -A myproject jobs status" in site.celery("jobs", "status", app=None, check=False)


def test_rekey_waits_for_a_task_that_a_worker_holds(beside):
    beside.app.tasks["plain"].apply_async(["a"], countdown=600)
    beside.configure(jobs_key=f"{KEY_B},{KEY_A}").worker().ready()
    beside.until(lambda: not beside.jobs.pending_count())
    assert "1 task(s) wait in workers" in cli(beside, "rekey", code=1)


def test_an_exact_name_does_not_also_select_its_other_spellings(site):
    site.jobs.storage.push([helpers.job(name, site.queue, name=name) for name in ("act", "ACT")])
    assert ids(site, "pending", "--name", "act") == ["act"]
    assert ids(site, "pending", "--name", "Act") == ["act", "ACT"]


def test_a_repeated_delete_does_not_go_on_to_another_spelling(site):
    for queue in ("mail", "Mail"):
        dispatch(Once.s(queue, "raise"), queue=queue)
    site.jobs.process()
    for _ in range(2):
        cli(site, "delete", "--queue", "mail", "--yes")
    assert [job.queue for job in site.jobs.failed()] == ["Mail"]
