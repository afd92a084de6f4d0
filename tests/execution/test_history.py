"""What is kept of a job that has ended, and what is not."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, shared_task
from hypothesis import given
from hypothesis import strategies as st

import celery_jobs
from celery_jobs import ConfigurationError, Job, dispatch, dispatch_many, events
from celery_jobs.execution import logs
from tests.admin.conftest import cli, http_client
from tests.support import servers
from tests.support.shop import Act, Limited, Once, add, plain_retrying
from tests.support.site import KEY_A, KEY_B
from tests.support.twins import APP, AsyncAct

SECRET = "s3cret-4711"


def entry(site, result):
    [job] = site.until(lambda: list(site.jobs.history(id=result)))
    return job


def test_a_job_leaves_its_attempts_its_logs_and_its_result(anywhere, pool):
    script = "log:first raise", "log sleep:0.2 progress:3/4 send:child"
    result = dispatch(Act.s("job", *script, data=SECRET), priority=5)
    stored = anywhere.jobs.get(result)
    anywhere.worker(pool=pool)
    job = entry(anywhere, result)
    assert (job.key, job.name, job.queue, job.priority) == (stored.key, "act", anywhere.queue, 5)
    assert (job.state, job.attempts, job.worker, job.progress) == ("completed", 2, "w0@x", (3, 4))
    assert (job.args, job.kwargs, job.result) == (("job", *script), {"data": SECRET}, SECRET)
    assert [log.partition("Z ")[2] for log in job.logs] == [
        "WARNING job logs first\n",
        f"WARNING job logs {SECRET}\n",
    ]
    [error] = job.errors
    assert (error.type, error.worker) == ("ValueError", "w0@x")
    assert job.created_at <= error.started_at <= error.time <= job.available_at <= job.started_at
    assert 0.2 <= (job.finished_at - job.started_at).total_seconds() < 20
    assert anywhere.jobs.get(result) is None
    assert cli(anywhere, "show", result.id, "--json")["children"] == ["child"]
    assert cli(anywhere, "show", entry(anywhere, "child").id, "--json")["parent_id"] == result.id
    assert SECRET.encode() not in anywhere.stored_bytes()


@pytest.mark.parametrize("how", ["raise", "retry"])
def test_a_plain_task_has_one_entry_for_all_its_tries(anywhere, how):
    result = anywhere.app.tasks["plain_retrying"].delay("task", f"log:1 {how}", "log:2", data=7)
    expired = anywhere.app.tasks["plain"].apply_async(["late"], expires=-1)
    anywhere.worker()
    job = entry(anywhere, result)
    assert (job.state, job.attempts, job.result, job.queue) == ("completed", 2, 7, anywhere.queue)
    assert [log[-7:] for log in job.logs] == ["logs 1\n", "logs 2\n"]
    assert cli(anywhere, "show", result.id, "--json")["parent_id"] is None
    if "rabbit" not in anywhere.name:  # RabbitMQ drops it unseen.
        assert (entry(anywhere, expired).state, entry(anywhere, expired).worker) == (
            "expired",
            None,
        )
    names = anywhere.until(lambda: by_name(anywhere))
    assert (names["plain_retrying"]["retried"], names["plain_retrying"]["completed"]) == (1, 1)


def by_name(site):
    rows = {row["name"]: row for row in http_client(site).get("/api/names").json["names"]}
    return rows.get("plain_retrying", {}).get("attempts") == 2 and rows


@pytest.mark.parametrize("broker", ["site", "beside"])
def test_job_failed_is_sent_for_plain_tasks(site, broker):
    if broker == "beside":
        site.configure(broker_url="memory://", jobs_database_url=f"sqlite:///{site.folder}/jobs.db")
    heard = []

    def hear(sender, name, will_retry, error, **_):
        heard.append((name, will_retry, error))

    events.job_failed.connect(hear)
    try:
        plain_retrying.delay("task", "raise")
        site.until(lambda: site.jobs.process() is None or list(site.jobs.failed()))
    finally:
        events.job_failed.disconnect(hear)
    error = "ValueError: task went wrong"
    assert heard == [("plain_retrying", will_retry, error) for will_retry in (True, True, False)]


def test_cancelled_and_expired_jobs_are_kept_and_failed_ones_are_not(each_storage):
    jobs = each_storage.jobs
    jobs.cancel(dispatch(Act.s("cancelled"), delay=60))
    dispatch(Act.s("expired"), expires=0.001)
    time.sleep(0.01)
    dispatch(Once.s("failed", "log:why raise"))
    with jobs.batch() as batch:
        batch.add(Act.s("member"))
    jobs.process()
    assert [(job.args[0], job.state, job.attempts, job.batch_id) for job in jobs.history()] == [
        ("member", "completed", 1, batch.id),
        ("expired", "expired", 0, None),
        ("cancelled", "cancelled", 0, None),
    ]
    [failed] = jobs.failed()
    assert failed.logs[0].endswith("failed logs why\n")
    assert failed.started_at <= failed.finished_at
    assert failed.worker.startswith("gen")


def test_filters(each_storage):
    jobs = each_storage.jobs
    old = dispatch(Act.s("old", data="Müller 4711"), task_id="order")
    jobs.process()
    time.sleep(0.3)
    between = datetime.now(UTC)
    dispatch(Once.s("new"), task_id="order", queue="mail")
    stored = jobs.get("order")
    jobs.process()

    def labels(**filters):
        return [job.args[0] for job in celery_jobs.history(**filters)]

    assert labels() == labels(id=old) == labels(since="1 h") == ["new", "old"]
    assert labels(since=between) == labels(queue=" mail") == labels(id=stored) == ["new"]
    assert labels(name=Act) == labels(search="MÜLLER 47") == ["old"]
    assert labels(since=timedelta(0)) == labels(id="other") == []
    with pytest.raises(ConfigurationError, match="since is 'lately'"):
        jobs.history(since="lately")


@pytest.mark.parametrize(
    ("settings", "is_kept", "is_readable"),
    [
        ({"jobs_key": None}, False, False),
        ({"jobs_key": None, "jobs_history_payloads": " True"}, True, True),
        ({"jobs_history_payloads": False}, False, False),
        ({"jobs_encrypt_tasks": {"act": False}}, False, False),
    ],
)
def test_without_a_key_nothing_of_the_payload_is_kept_unless_asked(
    each_storage, settings, is_kept, is_readable
):
    site = each_storage.configure(result_backend=None, **settings)
    result = dispatch(Act.s("job", "log raise", "log", data=SECRET))
    site.until(lambda: site.jobs.process() is None or not site.jobs.get(result))
    job = entry(site, result)
    assert (job.attempts, job.errors[0].type) == (2, "ValueError")
    assert {job.result == SECRET, job.args is not None, *(SECRET in log for log in job.logs)} == {
        is_kept
    }
    assert (SECRET.encode() in site.stored_bytes()) == is_readable
    has_warning = "no arguments to search" in cli(site, "history", "--search", SECRET)
    assert has_warning == (not is_kept and "jobs_encrypt_tasks" not in settings)


def test_it_can_be_turned_off_and_then_goes(each_storage):
    dispatch(Act.s("before"))
    each_storage.jobs.process()
    jobs = each_storage.configure(jobs_history="0").jobs
    dispatch(Act.s("after"))
    assert (jobs.process(), list(jobs.history())) == (1, [])


def test_it_is_bounded_by_age_and_by_bytes(each_storage):
    jobs = each_storage.configure(jobs_retention_bytes="20 KiB", jobs_history="1s").jobs
    dispatch_many(Act.s(str(n), data="x" * 500) for n in range(100))
    jobs.process(100)
    stored = list(jobs.storage.history())
    assert 10_000 < sum(len(one.data) for one in stored) < 20 * 1024
    assert next(jobs.history()).args == ("99",)
    time.sleep(1)
    jobs.process()
    assert jobs.storage.count_history() == 0


@pytest.mark.slow
def test_it_takes_a_twentieth_of_a_small_redis(site, start):
    server = start(servers.Redis, "--maxmemory", "8mb", "--maxmemory-policy", "noeviction")
    site.configure(broker_url=f"jobs+{server.url}", result_backend=None).worker(pool="jobs")
    for _ in range(5):
        site.gone(dispatch_many(Act.s("job", data="x" * 2000) for _ in range(300))[-1])
    client = site.jobs.storage._server
    used = sum(
        client.run("MEMORY", "USAGE", f"{client.prefix}{key}", "SAMPLES", 0)
        for key in ("history", "history_ids")
    )
    assert 0.03 < used / 2**23 < 0.06


@dataclass
class Receipt:
    number: int


class Unwritable:
    def __repr__(self):
        return "<a socket, say>"


@shared_task(base=Job, name="history.returns")
def returns(what, items=()):
    items and items.clear()
    (logger := logging.Logger("apart from pytest's")).addHandler(logging.NullHandler())
    logger.error("half a pair: \ud83d %s")
    return {"record": Receipt(7), "object": Unwritable(), "large": "x" * 10**6}.get(what)


def test_values_that_are_large_odd_or_changed_by_the_job(site):
    site.configure(result_backend=None)
    for what in ("record", "object", "large"):
        dispatch(returns.s(what, [1, 2]))
    dispatch(returns.s("y" * 10**6))
    dispatch(returns.s("record"), ignore_result=True)
    assert site.jobs.process() == 5
    ignored, large_call, large, odd, record = site.jobs.history()
    assert (record.args, record.result, ignored.result) == (("record", [1, 2]), {"number": 7}, None)
    assert (odd.result, len(large.result) < 1000) == ("<a socket, say>", True)
    assert record.logs[0].endswith("half a pair: \\ud83d %s\n")
    assert large_call.args is None
    assert "1 job(s) could be searched only in part" in cli(site, "history", "--search", "zzz")
    assert "yyy...yyy" in cli(site, "show", large_call.id, "--reveal", "--json")["arguments"]


@given(st.lists(st.tuples(st.sampled_from("abc\n"), st.integers(0, 40_000)), max_size=12))
def test_a_log_keeps_its_two_ends_and_says_how_much_is_cut(lines):
    log, whole = logs.Log(), "".join(f"{letter * size}\n" for letter, size in lines)
    for letter, size in lines:
        log.add(letter * size)
    half, cut = logs.MAX_CHARACTERS // 2, len(whole) - logs.MAX_CHARACTERS
    expected = f"{whole[:half]}\n[{cut} characters cut]\n{whole[-half:]}" if cut > 0 else whole
    assert log.text() == expected


def test_a_log_has_what_the_projects_filters_have_masked(site):
    class Masking(logging.NullHandler):
        def handle(self, record):
            record.msg, record.args = record.getMessage().replace(SECRET, "***"), ()

    logger = logging.getLogger("shop")
    logger.addHandler(handler := Masking())
    logger.propagate = False
    try:
        result = dispatch(Act.s("job", "log", data=SECRET))
        site.jobs.process()
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    assert entry(site, result).logs[0].endswith("job logs ***\n")


class Chatty(AsyncAct):
    name = "history.chatty"

    async def handle(self, label):
        for _ in range(2):
            print(label)
            await super().handle(label, "sleep:0.1")


def test_async_jobs_that_overlap_keep_their_own_lines_and_prints(site):
    results = dispatch_many(Chatty.s(f"job{n}") for n in range(20))
    site.worker(app=APP, pool="jobs", concurrency=1, include=[__name__])
    for n, result in enumerate(results):
        assert [line.split()[-1] for line in entry(site, result).logs[0].splitlines()] == [
            f"job{n}"
        ] * 2


def test_a_job_that_is_killed_keeps_what_it_had_logged(both_pools):
    result = dispatch(Limited.s("job", "log:stuck progress:6/25 sleep:30"), time_limit=2.5)
    both_pools.worker()
    [error] = both_pools.until(lambda: both_pools.jobs.get(result).errors)
    assert (error.type, error.worker, error.logs[-11:]) == (
        "TimeLimitExceeded",
        "w0@x",
        "logs stuck\n",
    )
    assert ((error.time - error.started_at).total_seconds() > 2, error.progress) == (True, (6, 25))


def test_a_chains_steps_are_parent_and_child(site):
    last = chain(add.s(1, 2), add.s(3)).delay()
    site.jobs.process()
    assert cli(site, "show", last.parent.id, "--json")["children"] == [last.id]
    assert cli(site, "show", last.id, "--json")["parent_id"] == last.parent.id


def test_rekey_covers_it(each_storage):
    site, result = each_storage, dispatch(Act.s("job", "log raise", "log", data=SECRET))
    site.until(lambda: site.jobs.process() is None or not site.jobs.get(result))
    job = entry(site.configure(jobs_key=KEY_B), result)
    assert (job.args, job.result, job.logs) == (None, None, ("", ""))
    assert "need a key" in cli(site, "rekey", code=1)
    cli(site.configure(jobs_key=f"{KEY_B},{KEY_A}"), "rekey")
    job = entry(site.configure(jobs_key=KEY_B), result)
    assert [SECRET in text for text in (job.result, *job.logs, job.errors[0].message)] == [True] * 4
