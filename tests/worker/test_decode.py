"""Messages that cannot be run join the failed jobs intact, and the worker carries on."""

import json

import pytest
from celery import signature

from celery_jobs import dispatch
from celery_jobs.message import Message
from celery_jobs.storage import NewJob
from tests.support.shop import Act, echo


def stored(site, id, body=b"[[], {}, {}]", content_type="application/json", **headers):
    stored_message = Message(content_type, "utf-8", {"task": "echo", "id": id, **headers}, {}, body)
    return NewJob(id, "echo", site.queue, 0, stored_message.pack())


@pytest.mark.parametrize("runner", ["prefork", "solo", "process"])
def test_odd_messages_are_kept_as_they_are(site, runner):
    site.configure(jobs_key=None)
    jobs = [
        NewJob("no head", "echo", site.queue, 0, b"\xff\x00 junk"),
        NewJob("newer", "echo", site.queue, 0, b'[2, "from the future"]\n'),
        stored(site, "not json", b"{"),
        stored(site, "empty", b""),
        stored(site, "two parts", b"[[], {}]"),
        stored(site, "a number", b"5"),
        stored(site, "kwargs", b"[[], [], {}]"),
        stored(site, "deep", b"[" * 100_000),
        stored(site, "pickle", b"cos\nsystem\n", "application/x-python-serialize"),
        stored(site, "raw", b"abc", "application/data"),
        stored(site, "unknown", task="nobody.knows"),
        stored(site, "task is a list", task=["echo"]),
        stored(site, "compression", compression="application/x-gzip"),
        stored(site, "expires", expires="soon"),
        stored(site, "timelimit", timelimit="long"),
        stored(site, "stamps", stamped_headers=5),
        stored(site, "envelope", b"CJ", "application/x-celery-jobs-encrypted"),
    ]
    site.jobs.storage.push(jobs)
    dispatch(Act.s("good"))
    if runner == "process":
        assert site.jobs.process() == 1
    else:
        site.worker(pool=runner)
    site.ended("good")
    site.until(lambda: len(list(site.jobs.failed())) == len(jobs))
    assert {r.id: r.message for r in site.jobs.storage.failed()} == {j.id: j.message for j in jobs}
    reasons = {job.id: job.fail_reason for job in site.jobs.failed()}
    assert "upgrade celery-jobs" in reasons["newer"]
    assert "ContentDisallowed" in reasons["pickle"]
    assert site.jobs.get("not json").args is None


def test_an_unknown_job_is_kept_until_its_code_is_deployed(anywhere):
    anywhere.configure(jobs_encrypt_tasks={"new.*": True})
    old = anywhere.worker(pool="solo")
    result = dispatch(signature("new.feature", args=("Ada",), app=anywhere.app))
    job = anywhere.failure(result)
    assert (job.name, job.args, job.attempts) == ("new.feature", ("Ada",), 0)
    assert "has no task 'new.feature'" in job.fail_reason
    assert result.state == "FAILURE"
    old.stop()
    (anywhere.folder / "release.py").write_text(
        "from tests.support.shop import app\n"
        "@app.task(name='new.feature')\n"
        "def feature(name): return f'Hello, {name}'\n"
    )
    anywhere.jobs.retry_failed(result.id)
    anywhere.worker(pool="solo", app="release")
    assert anywhere.app.AsyncResult(result.id).get(timeout=30) == "Hello, Ada"


@pytest.mark.parametrize("runner", ["solo", "process"])
def test_a_protocol_1_message_runs(anywhere, runner):
    anywhere.configure(jobs_key=None)
    body = json.dumps({"task": echo.name, "id": "old", "args": [7], "kwargs": {}})
    with anywhere.app.producer_or_acquire() as producer:
        queue = anywhere.app.amqp.default_queue
        producer.publish(
            body, routing_key=queue.name, content_type="application/json", declare=[queue]
        )
    anywhere.jobs.process() if runner == "process" else anywhere.worker(pool=runner)
    assert anywhere.app.AsyncResult("old").get(timeout=30) == 7
