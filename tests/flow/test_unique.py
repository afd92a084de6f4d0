"""Unique and debounced jobs."""

import time
from collections import Counter

import pytest
from celery.exceptions import TaskRevokedError
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from celery_jobs import ConfigurationError, Debounce, Unique, dispatch, dispatch_many
from celery_jobs.storage import ClaimRequest, Outcome
from tests.support.flows import (
    APP,
    Debounced,
    Distinct,
    DistinctByData,
    OncePerPeriod,
    UntilStarted,
    by_data,
    variant,
)
from tests.support.shop import echo
from tests.support.site import KEY_A, KEY_B

RACE = """
import sys, time
from tests.support.flows import Distinct, shop
shop.app.finalize()
print("set", flush=True)
while not __import__("os").path.exists("go"):
    time.sleep(0.001)
for n in range(40):
    Distinct.delay(str(n), data={"a": 1, "b": 2}) if sys.argv[1] == "0" else Distinct.delay(
        label=str(n), data={"b": 2, "a": 1}
    )
"""


def test_a_duplicate_stores_nothing_and_gives_the_first_result(anywhere):
    first, second = dispatch(Distinct.s("a", data=1)), Distinct.delay("a", data=1)
    many = dispatch_many([Distinct.s("a", data=1), Distinct.s("b"), Distinct.s("b", data=None)])
    assert [r.duplicate for r in (first, second, *many)] == [False, True, True, False, True]
    assert (second.id, many[0].id, many[2].id) == (first.id, first.id, many[1].id)
    assert (anywhere.jobs.process(), second.get(timeout=1)) == (2, 1)
    assert not dispatch(Distinct.s("a", data=1)).duplicate


def test_racing_processes_make_one_job_of_each_call(anywhere):
    racers = [anywhere.spawn("-c", RACE, str(n % 2)) for n in range(3)]
    anywhere.until(lambda: all("set" in racer.logs() for racer in racers))
    (anywhere.folder / "go").touch()
    assert [racer.popen.wait(30) for racer in racers] == [0] * 3, anywhere.logs()
    assert anywhere.jobs.pending_count() == 40


@pytest.mark.parametrize(
    "script", [("raise", "ok"), ("kill", "ok"), ("kill-worker", "ok"), ("expected",)]
)
def test_a_failure_or_a_crash_keeps_the_retry_and_then_frees_the_key(anywhere, script):
    result = dispatch(DistinctByData.s("job", *script, data=1))
    worker = anywhere.worker(app=APP, worker_lost_wait=0.1)
    if script[0] == "kill-worker":
        worker.popen.wait(30)
        assert dispatch(DistinctByData.s("repeat", data=1)).duplicate
        anywhere.worker(app=APP)
    anywhere.gone(result) if len(script) > 1 else anywhere.failure(result)
    assert not dispatch(DistinctByData.s("next", data=1)).duplicate
    anywhere.ended("next")
    assert Counter(anywhere.order()) == {"job": len(script), "next": 1}


def test_until_started_lets_a_repeat_queue_behind_a_job_that_then_fails(anywhere):
    first = dispatch(UntilStarted.s("a", "wait:go raise", "ok", data=1))
    assert dispatch(UntilStarted.s("early", data=1)).duplicate
    anywhere.worker(app=APP)
    anywhere.started("a")
    repeat = dispatch(UntilStarted.s("b", data=1), delay=1.5)
    anywhere.open("go")
    anywhere.gone(first)
    assert (repeat.duplicate, dispatch(UntilStarted.s("c", data=1)).id) == (False, repeat.id)
    anywhere.ended("a", "b")


def test_a_period_outlasts_the_job(each_storage):
    dispatch(OncePerPeriod.s("a"))
    assert (each_storage.jobs.process(), dispatch(OncePerPeriod.s("a")).duplicate) == (1, True)
    each_storage.until(lambda: not dispatch(OncePerPeriod.s("a")).duplicate, 5)


@pytest.mark.parametrize("end", ["cancel", "purge", "no key"])
def test_a_job_that_never_runs_frees_its_key(each_storage, end):
    site, result = each_storage, dispatch(Distinct.s("a"), delay=0 if end == "no key" else 600)
    if end != "no key":
        site.jobs.cancel(result.id) if end == "cancel" else site.app.control.purge()
    assert site.configure(jobs_key=None).jobs.process() == 0
    site.configure(jobs_key=KEY_A)
    assert not dispatch(Distinct.s("a")).duplicate


def test_keys_reveal_nothing_and_survive_rotation(each_storage):
    site, first = each_storage, dispatch(DistinctByData.s("a", data="hush"))
    locks = site.jobs.storage.get(first.id).locks
    for key in (f"{KEY_B},{KEY_A}", KEY_B):
        site.configure(jobs_key=key)
        assert dispatch(DistinctByData.s("b", data="hush")).id == first.id
    assert b"hush" not in site.stored_bytes()
    site.configure(jobs_key=None)  # Without the secret, the same key has another name.
    assert site.jobs.storage.get(dispatch(DistinctByData.s("c", data="hush")).id).locks != locks


FOREIGN = """
import json, os, sys
from celery import Celery
app = Celery()
app.conf.update({**json.loads(os.environ["SHOP_SETTINGS"]), "result_backend": None, "include": []})
for label in sys.argv[2:]:
    app.send_task(sys.argv[1], [label], {"data": 1})
"""


@pytest.mark.parametrize(("task", "runs"), [(DistinctByData, "a"), (Debounced, "c")])
def test_rules_hold_for_a_sender_that_does_not_know_them(anywhere, task, runs):
    anywhere.configure(jobs_key=None)
    if task is DistinctByData:
        dispatch(task.s("a", "wait:go", data=1))
    anywhere.worker(app=APP).ready()
    sender = anywhere.spawn("-c", FOREIGN, task.name, "b", "c", broker_url=anywhere.own_url)
    assert sender.popen.wait(30) == 0
    anywhere.started(runs)
    anywhere.until(lambda: anywhere.jobs.pending_count() == 0)
    anywhere.until(
        lambda: sum(count.jobs for count in anywhere.jobs.storage.queue_counts()) == (runs == "a")
    )
    assert anywhere.order() == [runs]


def test_a_step_of_a_chain_is_never_a_duplicate(site):
    dispatch(Distinct.s("a"), delay=600)
    result = dispatch(Distinct.si("a") | echo.s() | Distinct.si("a"))
    assert (site.jobs.process(), result.get(timeout=1)) == (3, None)


def test_debounce_runs_the_last_call_once_things_are_quiet(anywhere):
    anywhere.worker(app=APP).ready()
    results = []
    for n in range(4):
        time.sleep(0.1)
        sent = time.time()
        results.append(dispatch(Debounced.s(str(n), data=1)))
    dispatch(Debounced.s("other key", data=2))
    assert anywhere.jobs.pending_count() == 2
    anywhere.ended("3", "other key")
    assert (sorted(anywhere.order()), anywhere.starts("3")[0]["time"] >= sent + 0.8) == (
        ["3", "other key"],
        True,
    )
    assert [result.state for result in results[:3]] == ["REVOKED"] * 3


def test_a_key_function_that_raises_stores_nothing(site):
    broken = variant("broken_key", unique=Unique(key=lambda *args, **kwargs: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        dispatch_many([Distinct.s("a"), broken.s("b")])
    with pytest.raises(ConfigurationError, match="cannot be compared"):
        dispatch(variant("odd_key", unique=Unique(key=lambda *_, **__: object())).s("a"))
    assert site.jobs.pending_count() == 0


def test_the_later_of_two_foreign_jobs_wins_whichever_is_seen_first(site):
    site.configure(jobs_key=None)
    assert site.spawn("-c", FOREIGN, Debounced.name, "b", "c").popen.wait(30) == 0
    site.configure(task_annotations={Debounced.name: {"debounce": Debounce(3600, key=by_data)}})
    storage = site.jobs.storage
    [earlier] = storage.claim(ClaimRequest([site.queue], 1, 30))
    site.jobs.process()
    storage.finish([Outcome(earlier.claim, "release")])
    assert site.jobs.process() == 0
    assert [job.args for job in site.jobs.pending()] == [("c",)]


def test_a_running_job_that_a_later_dispatch_has_overtaken_is_not_retried(site):
    site.worker(app=APP)
    old = dispatch(Debounced.s("old", "wait:go raise", "ok", data=1))
    site.started("old")
    dispatch(Debounced.s("new", data=1))
    site.ended("new")
    site.open("go")
    site.until(lambda: old.state in ("REVOKED", "SUCCESS"))
    assert site.order() == ["old", "new"]


def test_a_cancelled_job_that_is_still_running_refuses_no_duplicate(site):
    site.worker(app=APP)
    first = dispatch(DistinctByData.s("first", "wait:go raise", data=1))
    site.started("first")
    assert site.jobs.cancel(first.id)
    assert not dispatch(DistinctByData.s("second", data=1)).duplicate
    site.open("go")
    site.ended("second")


@pytest.mark.parametrize(
    "way", ["send_task", "after_commit", "task_id", "a sender without the Job"]
)
def test_the_result_of_a_duplicate_that_has_an_id_of_its_own_ends(site, way):
    first = dispatch(Distinct.s("job"), delay=60)
    if way == "after_commit":
        with Session(create_engine("sqlite://")) as session, session.begin():
            result = dispatch(Distinct.s("job"), after_commit=session)
    elif way == "task_id":
        assert dispatch(Distinct.s("job"), task_id="mine").id == first.id
        result = site.app.AsyncResult("mine")
    else:
        app = site.other_app(jobs_encrypt_tasks={"*": True})
        if way != "send_task":
            del app.tasks[Distinct.name]
        result = app.send_task(Distinct.name, ["job"])
    assert site.jobs.process() == 0
    with pytest.raises(TaskRevokedError, match="duplicate of"):
        result.get(timeout=5)
    assert first.state == "PENDING"
