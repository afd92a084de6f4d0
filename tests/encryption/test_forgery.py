"""Someone who can write to the storage, the broker and the result backend, and lacks the key."""

import json
import os
import pickle
from contextlib import suppress

import pytest
import redis
from celery import chord, group, shared_task
from celery.app.task import Context
from celery.exceptions import ChordError
from celery.result import GroupResult

from celery_jobs import DecryptionError, dispatch
from celery_jobs.encryption.formats import PICKLE
from celery_jobs.message import Message
from celery_jobs.storage import NewJob
from tests.support import shop
from tests.support.flows import Bulk
from tests.support.shop import Act, add, echo, note, plain_retrying

FORGED = {"task": "act", "args": ["forged"], "kwargs": {}, "options": {}, "immutable": True}
#: Each is tried in each field.
VALUES = [FORGED, [FORGED], {"link": FORGED}, ["link"], "act", True, 0, None]


def stored(site, result):
    """Take a job out of the storage. Return a function that puts it back, changed."""
    record = site.jobs.storage.get(result.id)
    site.jobs.storage.purge(record.queue)
    site.jobs.process()

    def put(message=None, **columns):
        job = NewJob(*record[1:5], message.pack() if message else record.message)
        site.jobs.storage.push([job._replace(**columns)])

    return Message.unpack(record.message), put


def forgeries(message, values=VALUES):
    """The message with one header or property changed, or added, in each way."""
    fields = {*message.headers, *(name for name in dir(Context) if not name.startswith("__"))}
    for value in values:
        for name in sorted(fields | {"_schema_name", "compression", "link", "jobs_priority"}):
            yield message._replace(headers={**message.headers, name: value})
        for name in [*message.properties, "link", "callbacks", "jobs_alone"]:
            yield message._replace(properties={**message.properties, name: value})
    stamps = {"stamped_headers": ["link"], "stamps": {"link": FORGED}}
    yield message._replace(headers=message.headers | stamps)
    route = {"exchange": None, "routing_key": "celery", "link": FORGED, "is_eager": True}
    yield message._replace(properties={**message.properties, "delivery_info": route})


def assert_only_what_was_sent_ran(site, headers):
    starts = site.starts()
    assert {line["label"] for line in starts} == {"sent"}
    for line in starts:
        assert {k: v for k, v in (line["headers"] or {}).items() if k != "jobs_errors"} == headers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["short", pytest.param("long", marks=pytest.mark.slow), "retrying"])
def test_no_header_or_property_makes_anything_else_run(site, way):
    site.configure(result_backend=None)
    headers = {} if way == "short" else {"_schema_name": "ada"}
    task = shop.scripted("again") if way == "retrying" else Act
    signature = task.s("sent", *["retry"] * (way == "retrying"))
    if way == "retrying":
        signature.type.max_retries = 1
    message, put = stored(site, dispatch(signature, headers=headers or None))
    tried = list(forgeries(message, VALUES[:1] if way == "retrying" else VALUES))
    for forged in tried:
        put(forged)
    while site.jobs.process(10_000):
        pass
    assert_only_what_was_sent_ran(site, headers)
    assert len(site.starts()) > len(tried) * 0.8  # Most changes are simply ignored.


@pytest.mark.parametrize("pool", ["prefork", "jobs"])
@pytest.mark.slow
def test_nor_in_a_worker(site, pool):
    message, put = stored(site, dispatch(Act.s("sent")))
    tried = list(forgeries(message, [[FORGED]]))
    for forged in tried:
        put(forged)
    site.worker(pool=pool)
    site.until(lambda: not site.jobs.pending_count() and len(site.starts()) > len(tried) / 2)
    assert_only_what_was_sent_ran(site, {})


def test_nor_on_a_stock_broker(beside):
    seen = []
    with beside.app.connection_for_write() as connection:
        plain_retrying.apply_async(["sent", "raise", "ok"], headers={"_schema_name": "ada"})
        queue = beside.app.amqp.queues[beside.queue](connection.default_channel)
        beside.until(lambda: seen.append(queue.get(no_ack=True)) or seen[-1])
        message = Message.of(seen[-1], seen[-1].body)
        extra = {"callbacks": [FORGED], "_schema_name": "bob", "headers": {"_schema_name": "bob"}}
        extra |= {"stamped_headers": ["link"], "stamps": {"link": FORGED}}
        message.headers.update(extra)
        connection.Producer().publish(message.body, beside.queue, **message.publish_options())
    beside.worker()
    beside.ended("sent")
    assert_only_what_was_sent_ran(beside, {"_schema_name": "ada"})


def test_a_message_that_was_stored_without_sealed_headers_is_disarmed(site, monkeypatch):
    monkeypatch.setattr("celery_jobs.publish.builder.seal_headers", lambda *_: None)
    message, put = stored(site, dispatch(Act.s("sent")))
    for name in ("callbacks", "chain", "errbacks"):
        put(message._replace(headers={**message.headers, name: [FORGED]}))
    assert site.jobs.process() == 3
    assert site.order() == ["sent"] * 3


def test_a_bulk_call_takes_no_payload_of_another_task_or_id(site):
    site.configure(jobs_encrypt_tasks={"echo": False})
    _, put_secret = stored(site, dispatch(shop.note.s("for another task")))
    _, put_clear = stored(site, dispatch(echo.s("in clear")))
    _, put_again = stored(site, dispatch(Bulk.s("under another id")))
    line = site.jobs.storage.get(dispatch(Bulk.s("sent")).id).line
    for put in (put_secret, put_clear, put_again):
        put(id=str(id(put)), name="bulk", line=line, state="blocked")
    site.jobs.process(100)
    assert [line["payloads"] for line in site.lines("call")] == [["sent"]]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("headers", [{}, {"task": "act", "id": "1"}, {"task": "echo", "id": "1"}])
def test_nothing_unpickles_a_message_in_clear(anywhere, headers):
    site = anywhere.configure(accept_content=["json", "pickle"], jobs_encrypt_tasks={"echo": False})
    trap = site.folder / "trap"
    with site.app.connection_for_write() as connection:
        site.app.amqp.queues[site.queue](connection.default_channel).declare()
        how = {"content_type": PICKLE, "content_encoding": "binary", "headers": headers}
        connection.Producer().publish(pickle.dumps(Trap(trap)), site.queue, **how)
    [job] = site.until(lambda: site.jobs.process() or list(site.jobs.failed()))
    assert (job.args, "not encrypted" in job.fail_reason) == (None, True)
    site.jobs.retry_failed(job.id)
    assert not trap.exists()


@pytest.mark.slow
def test_nor_a_command_and_an_election_runs_no_task(site):
    site.configure(accept_content=["json", "pickle"], task_serializer="pickle")
    command = ["-m", "celery", "-A", "tests.support.shop", "worker", "-P", "solo", "-n", "w@x"]
    site.spawn(*command, "--without-mingle")
    site.until(lambda: site.app.control.ping(timeout=0.5))
    with site.app.connection_for_write() as connection:
        how = {"content_type": PICKLE, "content_encoding": "binary"}
        exchange = site.app.control.mailbox.exchange
        connection.Producer().publish(
            pickle.dumps(Trap(site.folder / "trap")), **how, exchange=exchange
        )
    site.app.control.election("1", "task", FORGED)
    site.until(lambda: site.app.control.ping(timeout=0.5))
    assert dispatch(Act.s("sent", data={1: b"pickled"})).get(timeout=30) == {"1": b"pickled"}
    assert (site.order(), (site.folder / "trap").exists()) == (["sent"], False)


@pytest.mark.parametrize(
    "canvas",
    [
        {"callbacks": [FORGED]},
        {"errbacks": [{**FORGED, "task": "echo", "options": {"link": FORGED}}]},
        {"chain": [{"task": "echo", "subtask_type": "xstarmap", "kwargs": {"it": [["forged"]]}}]},
        {"chord": {"task": "echo", "subtask_type": "group", "kwargs": {"tasks": [FORGED]}}},
    ],
)
def test_a_task_in_clear_leads_to_no_encrypted_one(site, canvas):
    site.configure(jobs_encrypt_tasks={"echo": False})
    message, put = stored(site, dispatch(echo.s()))
    put(message._replace(body=json.dumps([[], {}, canvas]).encode()))
    put(message._replace(headers=message.headers | canvas, body=b"[[], {}, {}]"))
    assert site.jobs.process() == 1
    [job] = site.jobs.failed()
    assert ("has to be" in job.fail_reason, site.order()) == (True, [])


def test_failed_is_given_no_arguments_that_came_in_clear(site):
    seen = []
    hook = {"failed": lambda self, exc, job: seen.append(job.args), "name": "watchful"}
    job = type("Watchful", (Act,), hook)
    site.other_app(jobs_key=None).send_task(job.name, ["forged"])
    site.jobs.process()
    assert seen == [None]


@pytest.fixture(params=["jobs", "redis"])
def results(request, site):
    """The site, and its result backend as an intruder has it."""
    if request.param == "redis":
        site.configure(result_backend=request.getfixturevalue("redis_server_url"))
    return site.configure(result_extended=True)


def record(site, result):
    return json.loads(site.app.backend.get(site.app.backend.get_key_for_task(result.id)))


def overwrite(site, result, meta):
    site.app.backend.set(site.app.backend.get_key_for_task(result.id), json.dumps(meta))


def test_no_field_of_a_result_makes_get_return_anything_else(results):
    site, backend = results, results.app.backend

    def read_among_many(id):
        return backend._mget_to_results(backend.mget([backend.get_key_for_task(id)]), [id])[id]

    ada, bob, broken = [dispatch(one) for one in (echo.s("ada"), echo.s("bob"), add.s(1, None))]
    site.jobs.process(100)
    records = [record(site, one) for one in (ada, bob, broken)]
    values = ["forged", None, "SUCCESS", "FAILURE", {"exc_type": "SystemExit"}]
    values += [value for meta in records for value in meta.values()]
    for victim, real, allowed in ((ada, records[0], ["ada"]), (broken, records[2], [])):
        changes = [{**real, field: value} for field in real for value in values]
        changes += [{k: v for k, v in real.items() if k != field} for field in real]
        for meta in [*changes, *records, {**records[1], "task_id": victim.id}]:
            overwrite(site, victim, meta)
            for read in (backend._get_task_meta_for, read_among_many):
                found = {}
                with suppress(Exception):
                    found = read(victim.id)
                if found.get("status") == "SUCCESS":
                    assert found["result"] in allowed, meta
                    assert found.get("args") in (None, ["ada"]), meta


def test_a_result_in_clear_reads_as_a_failure_until_the_real_one_comes(results):
    result = dispatch(echo.s("real"))
    overwrite(results, result, {"status": "SUCCESS", "result": "forged", "task_id": result.id})
    with pytest.raises(DecryptionError, match="not encrypted"):
        results.other_app().AsyncResult(result.id).get(timeout=5)
    assert results.other_app(jobs_encryption="write").AsyncResult(result.id).get() == "forged"
    results.jobs.process()
    assert results.other_app().AsyncResult(result.id).get(timeout=5) == "real"


@pytest.mark.parametrize("marker", ["dropped:SUCCESS", "dropped:SUCCESS:0123456789abcdef"])
def test_nor_can_a_result_be_made_to_look_dropped(site, marker):
    result = dispatch(echo.s("real"))
    site.app.backend.set(site.app.backend.get_key_for_task(result.id), marker)
    assert result.state == "PENDING"
    site.jobs.process()
    assert result.get(timeout=5) == "real"


def test_a_pickled_result_is_read_only_from_ciphertext(results):
    site = results.configure(result_serializer="pickle", accept_content=["json", "pickle"])
    good, bad = dispatch(echo.s("real")), dispatch(add.s(1, None))
    site.jobs.process(100)
    assert (good.get(timeout=5), bad.state) == ("real", "FAILURE")
    backend, trap = site.app.backend, site.folder / "trap"
    backend.set(backend.get_key_for_task("other"), pickle.dumps(Trap(trap)))
    with pytest.raises(DecryptionError, match="pickled"):
        site.app.AsyncResult("other").get(timeout=5)
    assert not trap.exists()


def half_done_chord(site):
    """Another job's result, and a chord whose last member has yet to run."""
    secret = dispatch(echo.s("secret"))
    body = dispatch(chord([echo.s("a"), echo.s("b"), echo.s("c")], note.s()))
    site.jobs.process(3)
    return secret, body


def assert_body_did_not_run(site, body):
    site.jobs.process(100)
    assert site.order("end") == []
    with pytest.raises(ChordError):
        site.app.AsyncResult(body.id).get(timeout=5)


@pytest.mark.parametrize("change", ["plaintext", "copy", "other member", "fewer", "no seal"])
def test_a_chord_s_body_gets_its_members_results_or_none(site, change):
    secret, body = half_done_chord(site)
    backend, first = site.app.backend, body.parent.results[0]
    key = backend.get_key_for_group(body.parent.id)
    meta = json.loads(backend.get(key))
    if change in ("plaintext", "copy"):
        forged = {"status": "SUCCESS", "result": "forged", "task_id": first.id}
        overwrite(site, first, record(site, secret) if change == "copy" else forged)
    else:
        meta["result"][1][:1] = [] if change == "fewer" else [secret.as_tuple()]
        backend.set(key, json.dumps({"result": meta["result"]} if change == "no seal" else meta))
    assert_body_did_not_run(site, body)


@pytest.mark.parametrize("change", ["none", "plaintext", "fewer", "order", "twice", "record"])
def test_so_it_does_on_redis(site, redis_server_url, change):
    site.configure(result_backend=redis_server_url)
    secret, body = half_done_chord(site)
    server, backend = redis.from_url(redis_server_url), site.app.backend
    copies, size = (backend.get_key_for_group(body.parent.id, suffix) for suffix in (".j", ".s"))
    first, second = server.zrange(copies, 0, -1)
    if change == "none":
        site.jobs.process(100)
        assert [line["value"] for line in site.lines("end")] == [["a", "b", "c"]]
        return
    if change == "record":
        forged = json.dumps({"result": GroupResult(body.parent.id, [secret]).as_tuple()})
        server.set(backend.get_key_for_group(body.parent.id), forged)
    elif change == "order":
        server.zadd(copies, {first: 1.5})
    else:
        server.zrem(copies, first)
        if change == "fewer":
            server.set(size, 2)
        else:
            plain = json.dumps([1, "x", "SUCCESS", "forged"])
            server.zadd(copies, {plain if change == "plaintext" else second + b" ": 0})
    assert_body_did_not_run(site, body)


def test_a_chord_that_was_stored_without_seals_still_ends(results, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("celery_jobs.publish.builder.seal_headers", lambda *_: None)
        patch.setattr(
            "celery_jobs.backend.sealed_results.SealedResults._encrypts", lambda *_: False
        )
        body = dispatch(chord(group(add.s(1, 1) | add.s(2), echo.s(3)), note.s()))
        replaced = dispatch(chord([echo.s(1), hand_over.s()], note.s()))
    results.jobs.process(100)
    assert (body.get(timeout=5), replaced.get(timeout=5)) == ([4, 3], [1, [2, 3]])


@shared_task(bind=True)
def hand_over(self):
    raise self.replace(group(echo.s(2), echo.s(3)))
