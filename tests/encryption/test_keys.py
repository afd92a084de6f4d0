"""Keys, rotation, the rollout modes, and which tasks are encrypted."""

from collections import Counter
from datetime import date

import pytest
from celery import chain, chord, group, signature
from hypothesis import given
from hypothesis import strategies as st
from kombu import Connection, serialization

import celery_jobs
from celery_jobs import ConfigurationError, DecryptionError, dispatch
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.message import Message
from tests.support.shop import Act, Once, add, echo, note
from tests.support.site import KEY_A, KEY_B

RING = Keyring([KEY_A])


@given(st.binary(), st.text(), st.text())
def test_whatever_is_sealed_opens(content, owner, id):
    sealed = envelope.seal(RING, envelope.Label(owner, id), content)
    assert envelope.unseal(Keyring([KEY_B, KEY_A]), sealed, (owner, id))[1] == content


@given(st.data())
def test_any_change_to_an_envelope_is_noticed(data):
    sealed = bytearray(envelope.seal(RING, envelope.Label("task:a", "1"), b"content"))
    position = data.draw(st.integers(0, len(sealed) - 1))
    if data.draw(st.booleans()):
        del sealed[position:]
    else:
        sealed[position] ^= data.draw(st.integers(1, 255))
    with pytest.raises(DecryptionError):
        envelope.unseal(RING, bytes(sealed), ("task:a", "1"))


def test_nonces_never_repeat_and_no_aes_key_serves_long():
    sealed = [envelope.seal(RING, envelope.Label("a", "1"), b"") for _ in range(5000)]
    assert len({one[27:39] for one in sealed}) == 5000
    assert max(Counter(one[11:27] for one in sealed).values()) == 1024


def test_the_key_comes_from_the_environment_as_people_write_it(site, monkeypatch):
    dispatch(Act.s("old"))
    monkeypatch.setenv("QUEUE_KEY", f" {KEY_B} , {KEY_A}\n")
    site.configure(jobs_key=None)
    dispatch(Act.s("new label"))
    assert b"new label" not in site.stored_bytes()
    assert site.jobs.process() == 2


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("", "QUEUE_KEY has 0 characters; use at least 32"),
        ("hunter2", "QUEUE_KEY has 7 characters"),
        (f"{KEY_A},hunter2", "Key 2 of QUEUE_KEY has 7 characters"),
        (" " * 40, "QUEUE_KEY has 0 characters"),
    ],
)
def test_a_bad_key_is_an_error_and_never_plaintext(site, monkeypatch, key, message):
    reader = site.jobs
    assert reader.pending_count() == 0
    monkeypatch.setenv("QUEUE_KEY", key)
    site.configure(jobs_key=None)
    for task in (Act, echo):
        with pytest.raises(ConfigurationError, match=message) as caught:
            task.delay("job")
        assert "hunter2" not in str(caught.value)
    assert reader.pending_count() == 0


def test_a_worker_with_a_bad_key_does_not_start(site):
    worker = site.worker(jobs_key="short")
    assert worker.popen.wait(30) != 0
    assert "jobs_key has 5 characters" in worker.logs()


def test_rotation_keeps_waiting_and_failed_jobs(anywhere):
    failed = dispatch(Once.s("failed", "raise", "ok"))
    anywhere.jobs.process()
    dispatch(Act.s("waiting"))
    anywhere.configure(jobs_key=f"{KEY_B},{KEY_A}")
    assert anywhere.failure(failed).fail_reason == "ValueError: failed went wrong"
    anywhere.jobs.retry_failed(failed.id)
    anywhere.worker()
    anywhere.ended("failed", "waiting")
    new = dispatch(Act.s("new"), delay=60)
    assert celery_jobs.install(anywhere.other_app(jobs_key=KEY_B)).get(new.id).args == ("new",)


@pytest.mark.parametrize(("key", "reason"), [(None, "is not set"), (KEY_B, "does not hold")])
def test_a_worker_without_the_key_keeps_the_job(anywhere, key, reason):
    result = dispatch(Act.s("job", data=7))
    wrong = anywhere.worker(pool="solo", jobs_key=key)
    assert f"QUEUE_KEY {reason}" in anywhere.failure(result).fail_reason
    wrong.stop()
    assert anywhere.starts() == []
    anywhere.jobs.retry_failed(result.id)
    anywhere.worker(pool="solo")
    assert result.get(timeout=30) == 7


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda w: w._replace(body=w.body[:-1] + bytes([w.body[-1] ^ 1])), "tampered"),
        (lambda w: w._replace(headers={**w.headers, "task": "once"}), "moved"),
        (lambda w: w._replace(headers={**w.headers, "id": "another"}), "moved"),
    ],
)
def test_a_changed_ciphertext_is_not_run(site, change, reason):
    dispatch(Act.s("job"))
    [record] = site.jobs.storage.pending()
    site.jobs.storage.purge(site.queue)
    site.jobs.storage.push([change(Message.unpack(record.message)).job(site.queue, 0, None)])
    assert site.jobs.process() == 0
    [job] = site.jobs.failed()
    assert reason in job.fail_reason


@pytest.mark.parametrize(
    ("mode", "encrypts", "runs_plaintext"),
    [("read", False, True), (" Write\n", True, True), ("require", True, False)],
)
def test_rollout_modes(site, mode, encrypts, runs_plaintext):
    site.other_app(jobs_key=None).send_task("act", ["from a sender with no key"])
    site.other_app().send_task("act", ["encrypted"])
    site.configure(jobs_encryption=mode)
    dispatch(Act.s("sent here"))
    assert (b"sent here" not in site.stored_bytes()) == encrypts
    site.jobs.process()
    assert ("from a sender with no key" in site.order()) == runs_plaintext
    assert {"encrypted", "sent here"} <= set(site.order())
    assert ["not encrypted" in job.fail_reason for job in site.jobs.failed()] == (
        [] if runs_plaintext else [True]
    )


def test_a_worker_in_read_mode_keeps_secret_what_came_encrypted(site):
    result = dispatch(chain(echo.s("hush"), echo.s()))
    assert site.configure(jobs_encryption="read").jobs.process() == 2
    assert result.get(timeout=1) == "hush"
    assert b"hush" not in site.stored_bytes()


@pytest.mark.parametrize("serializer", ["pickle", "msgpack", "reversed"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_tasks_own_serializer_is_wrapped_and_must_be_accepted(site, serializer, compression):
    serialization.register(
        "reversed",
        lambda body: serialization.dumps(body, "json")[2][::-1],
        lambda data: serialization.loads(data[::-1], "application/json", "utf-8"),
        "application/x-reversed",
    )
    value = date(2020, 1, 2) if serializer == "pickle" else "hush"
    result = dispatch(
        Act.s("job", "raise", "ok", data=value), serializer=serializer, compression=compression
    )
    assert site.jobs.process() == 0
    assert "ContentDisallowed" in site.failure(result).fail_reason
    site.configure(accept_content=["json", serializer]).jobs.retry_failed(result)
    site.until(lambda: site.jobs.process() and site.order("end"))
    assert result.get(timeout=1) == value
    assert b"hush" not in site.stored_bytes()


def test_a_plain_kombu_consumer_can_decode_through_the_serializer(site):
    dispatch(echo.s("hello"))
    with Connection(site.settings["broker_url"]) as connection:
        message = connection.default_channel.basic_get(site.queue, no_ack=True)
    assert message.content_type == "application/x-celery-jobs-encrypted"
    assert message.decode()[0] == ["hello"]


def test_an_unknown_name_must_be_listed(site):
    for unknown in (signature("other.task"), chain(echo.s(1), signature("other.task"))):
        with pytest.raises(ConfigurationError, match=r"no task 'other.task'.*jobs_encrypt_tasks"):
            dispatch(unknown)
    assert site.jobs.pending_count() == 0
    site.configure(jobs_encrypt_tasks={"other.*": "false", "other.secret.*": True})
    site.app.send_task("other.task", ["readable"])
    site.app.send_task("other.secret.task", ["hidden"])
    assert b"readable" in site.stored_bytes()
    assert b"hidden" not in site.stored_bytes()


@pytest.mark.parametrize(
    "canvas",
    [
        lambda: chain(echo.s(1), add.s("hush")),
        lambda: chain(add.s(1, 1), echo.si(), add.si("hush", "")),
        lambda: chain(add.s("hush", ""), echo.s()),
        lambda: echo.s(1).set(link=[add.s("hush")]),
        lambda: echo.s(1).set(link_error=[add.s("hush")]),
        lambda: add.s("hush", "").set(link=[echo.s()]),
        lambda: chord([echo.s(1)], add.s(["hush"])),
        lambda: chord([add.s("hush", "")], echo.s()),
        lambda: chain(add.s(1, 1), group(echo.si(), add.s(1)), add.s(["hush"])),
    ],
)
def test_a_task_in_clear_may_not_carry_or_receive_a_secret(site, canvas):
    site.configure(jobs_encrypt_tasks={"echo": False})
    with pytest.raises(ConfigurationError, match="echo is sent in clear"):
        dispatch(canvas())
    assert site.jobs.pending_count() == 0


def test_a_task_in_clear_may_follow_a_secret_that_it_does_not_receive(site):
    site.configure(jobs_encrypt_tasks={"note": False})
    dispatch(chain(add.s("hush", ""), note.si("open")))
    assert site.jobs.process() == 2
    assert b"hush" not in site.stored_bytes()


def test_a_reader_without_the_key_sees_states_and_no_secrets(site):
    good, bad = dispatch(echo.s("hush")), dispatch(Once.s("job", "raise"))
    site.jobs.process()
    site.configure(jobs_key=None)
    [job] = site.jobs.failed()
    assert (job.args, job.fail_reason) == (None, "ValueError: <encrypted>")
    assert site.app.AsyncResult(bad.id).state == "FAILURE"
    with pytest.raises(DecryptionError, match="QUEUE_KEY is not set"):
        site.app.AsyncResult(good.id).get(timeout=1)


@pytest.mark.parametrize(
    "setting",
    [{"jobs_encryption": "require"}, {"jobs_encryption": "Write"}, {"queue_key": "k" * 32}],
)
def test_asking_for_encryption_without_a_key_is_an_error(site, setting):
    site.configure(jobs_key=None, **setting)
    with pytest.raises(ConfigurationError, match="QUEUE_KEY"):
        dispatch(Act.s("secret"))
