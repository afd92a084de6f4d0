"""Odd input to the parsers, and to a whole run."""

import json
import math
import random
import tracemalloc
import zlib
from contextlib import suppress
from signal import Signals

import kombu.compression
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json

from celery_jobs import (
    DecryptionError,
    PayloadTooLarge,
    UnreadableMessage,
    attempt_errors,
    codec,
    compression,
    dispatch,
)
from celery_jobs.admin.details import details
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.message import Message
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import NewJob
from celery_jobs.target import Target
from tests.support.shop import Once, add

RING = Keyring(["k" * 32])
TEXT = st.text(st.characters(), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
HEADERS = st.sampled_from(
    [
        "id",
        "task",
        "eta",
        "expires",
        "group",
        "group_index",
        "retries",
        "timelimit",
        "root_id",
        "parent_id",
        "stamps",
        "stamped_headers",
        "shadow",
        "argsrepr",
        "ignore_result",
        "compression",
        "origin",
    ]
)


@settings(max_examples=300)
@given(JSON | st.datetimes() | st.decimals(allow_nan=False) | st.uuids() | st.just(2**80))
def test_json_reads_as_kombus_does(value):
    text = kombu_json.dumps([value])
    assert repr(codec.from_json(text.encode())) == repr(kombu_json.loads(text))


@settings(max_examples=400)
@given(
    st.recursive(
        JSON | st.datetimes() | st.decimals() | st.uuids() | st.binary() | st.just(2**80),
        lambda inner: st.tuples(inner) | st.dictionaries(st.integers() | TEXT, inner, max_size=2),
        max_leaves=4,
    )
)
@example(Signals.SIGINT)
@example("\ud800")
def test_json_is_written_as_kombus_is(value):
    written = codec.dumps([value], "json")[2]
    assert repr(kombu_json.loads(written)) == repr(kombu_json.loads(kombu_json.dumps([value])))


@given(st.data())
def test_a_damaged_short_message_raises_only_its_own_error(data):
    whole = Message("text/plain", "utf-8", {"task": "a"}, {"priority": 0}, b"body").pack_short("id")
    at, patch = data.draw(st.integers(0, len(whole))), data.draw(st.binary(max_size=3))
    with suppress(UnreadableMessage):
        assert isinstance(Message.unpack(whole[:at] + patch + whole[at + 1 :]).headers, dict)


@given(
    st.binary(max_size=200),
    st.sampled_from([b"", envelope.PREFIX, envelope.PREFIX + RING.first.id]),
)
def test_noise_is_never_an_envelope(noise, head):
    with pytest.raises(DecryptionError):
        envelope.unseal(RING, head + noise, None)


@given(st.binary(max_size=60) | JSON.map(lambda value: json.dumps(value).encode()))
def test_parsers_raise_only_their_own_error(noise):
    with suppress(UnreadableMessage):
        assert isinstance(Message.unpack(noise).headers, dict)
    text = noise.decode("latin-1")
    assert len(list(attempt_errors.read(text, "id", RING))) == len(text.splitlines())


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(HEADERS, JSON, max_size=2),
    st.dictionaries(st.sampled_from(["chain", "chord", "callbacks", "errbacks"]), JSON, max_size=1),
)
@example({"stamped_headers": [{}]}, {})
@example({"stamped_headers": ["a"], "stamps": None}, {})
def test_a_message_with_odd_fields_ends_and_can_be_shown(site, headers, canvas):
    if site.settings["jobs_key"]:
        site.configure(jobs_key=None)
    head = [1, "application/json", "utf-8", {"id": "odd", "task": "add", **headers}, {}]
    message = f"{json.dumps(head)}\n{json.dumps([[1, 2], {}, canvas])}".encode()
    site.jobs.storage.push([NewJob("odd", "add", site.queue, 0, message)])
    assert details(Target("odd"), runtime_of(site.app), True)["state"] == "ready"
    site.jobs.process(20)
    assert getattr(site.jobs.get("odd"), "state", "completed") in ("completed", "failed")
    site.jobs.flush_failed()


def test_a_payload_at_the_limit_runs_and_one_past_it_is_refused(site):
    site.configure(jobs_max_payload=10_000)
    overhead = len('[["",""],{},{}]')
    with pytest.raises(PayloadTooLarge):
        dispatch(add.s("x" * (10_001 - overhead), ""))
    dispatch(add.s("x" * (10_000 - overhead), ""))
    assert (site.jobs.process(), list(site.jobs.failed())) == (1, [])


def test_deep_nesting_is_refused_on_both_sides(site):
    site.configure(jobs_key=None)
    deep = []
    for _ in range(200_000):
        deep = [deep]
    with pytest.raises(EncodeError):
        dispatch(add.s(deep, 1))
    head = json.dumps([1, "application/json", "utf-8", {"id": "deep", "task": "add"}, {}]).encode()
    for message in (head + b"\n" + b"[" * 10**6, b"[" * 10**6):
        site.jobs.storage.push([NewJob("deep", "add", site.queue, 0, message)])
    assert (site.jobs.process(), len(list(site.jobs.failed()))) == (0, 2)


@pytest.mark.parametrize("key", [None, "k" * 32])
def test_a_compression_bomb_is_not_unpacked(site, monkeypatch, key):
    monkeypatch.setattr(compression, "MAX_PAYLOAD_BYTES", 10**6)
    site.configure(jobs_key=key)
    body, kind = zlib.compress(b" " * 10**8), "application/json"
    headers = {"id": "bomb", "task": "add", "compression": "application/x-gzip"}
    if key:
        body = envelope.seal(
            RING, envelope.Label("task:add", "bomb", compression=headers.pop("compression")), body
        )
        kind = "application/x-celery-jobs-encrypted"
    site.jobs.storage.push(
        [NewJob("bomb", "add", site.queue, 0, Message(kind, "binary", headers, {}, body).pack())]
    )
    tracemalloc.start()
    site.jobs.process()
    assert site.jobs.get("bomb").args is None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 10**7
    assert "unpacks to over" in site.jobs.get("bomb").fail_reason


def test_a_huge_error_is_cut(site):
    result = dispatch(Once.s("big", "raise", data="x" * 10**6))
    site.jobs.process()
    [error] = site.jobs.get(result).errors
    assert math.isclose(len(error.message), 4000, abs_tol=50)
    assert math.isclose(len(error.traceback), 16_000, abs_tol=50)


@pytest.mark.parametrize("method", ["zlib", "bzip2", "lzma", "brotli", "zstd"])
def test_each_compression_method_has_the_limit(monkeypatch, method):
    if method not in kombu.compression._aliases:
        pytest.skip(f"this kombu has no {method}")
    text = random.Random(1).randbytes(10**4) * 100
    packed, name = kombu.compression.compress(text, method)
    assert compression.decompress(packed, name) == text
    with pytest.raises(UnreadableMessage, match="cannot be decompressed"):
        compression.decompress(packed[:-9], name)
    monkeypatch.setattr(compression, "MAX_PAYLOAD_BYTES", len(text))
    assert compression.decompress(packed, method) == text
    with pytest.raises(UnreadableMessage, match="unpacks to over"):
        compression.decompress(kombu.compression.compress(text + b"!", method)[0], name)
