"""Refused requests, slow links, stalls and signals on Redis."""

import gc
import itertools
import math
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis
from celery.exceptions import SoftTimeLimitExceeded

from celery_jobs.errors import QueueUnavailable, StorageRefused
from celery_jobs.storage import open_storage
from celery_jobs.storage.records import ClaimRequest, Outcome, Value
from celery_jobs.storage.redis import server as connections
from celery_jobs.testing.helpers import claim, eventually, ids, job
from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.tracing import raised_under

MB = 1_000_000


@pytest.fixture
def server(start):
    return start(servers.Redis, "--appendonly", "no")


class SlowLink(Proxy):
    def __init__(self, url, bytes_per_second):
        self.rate = bytes_per_second
        super().__init__(url)

    def _copy(self, source, target, client):
        with source, suppress(OSError):
            while data := source.recv(65536):
                time.sleep(len(data) / self.rate)
                target.sendall(data)


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
@pytest.mark.parametrize("size", [2 * MB, 20 * MB])
def test_a_write_over_a_limit_of_the_server_is_refused(server, limit, size):
    server.command("CONFIG", "SET", limit, "1mb")
    storage = open_storage(server.url)
    storage.push([job("a")])
    [running] = claim(storage)
    with pytest.raises(StorageRefused):
        storage.finish([Outcome(running.claim, "complete", values=[Value("v", bytes(size))])])
    assert (storage.renew([running.claim], 30), storage.get_values(["v"])) == ([], [None])


def test_a_large_write_that_is_cut_off_is_an_outage(server):
    with closing(SlowLink(server.url, 4 * MB)) as link, ThreadPoolExecutor(1) as threads:
        storage = open_storage(link.url)
        storage.check()
        write = threads.submit(storage.set_value, "v", bytes(2 * MB), None)
        time.sleep(0.1)
        link.cut()
        assert isinstance(write.exception(), QueueUnavailable)


@pytest.mark.parametrize(
    "bad",
    [
        {"follow_ups": [job("b"), job("c")._replace(priority=1000)]},
        {"follow_ups": [job("b"), job("c")._replace(state="blocked")]},
        {"follow_ups": [job("b"), job("c")._replace(id=None)]},
        {"follow_ups": [job("b"), job("c", delay=math.inf)]},
        {"follow_ups": [job("b"), job("c")._replace(name="\ud800")]},
        {"follow_ups": [job("b"), job("c")._replace(message=None)]},
        {"values": [Value("v", b"1"), Value("w", b"1", 1e30)]},
        {"action": "release", "delay": math.nan},
    ],
)
def test_a_malformed_outcome_is_refused_before_anything_changes(redis_url, bad):
    storage = open_storage(redis_url)
    storage.push([job("a")])
    [running] = claim(storage)
    with pytest.raises(StorageRefused):
        storage.finish([Outcome(running.claim, "complete")._replace(**bad)])
    assert (storage.get("a"), storage.count(), storage.get_values(["v"])) == (running, 0, [None])


def test_a_value_of_the_wrong_type_is_refused(redis_url):
    storage = open_storage(redis_url)
    storage.set_value("v", b"1", None)
    for call in (lambda: storage.add_member("v", "a", None), lambda: storage.members("v")):
        with pytest.raises(StorageRefused, match="WRONGTYPE"):
            call()


@pytest.mark.parametrize(
    "command",
    ["CONFIG SET maxmemory 1", "CONFIG SET min-replicas-to-write 1", "REPLICAOF {host} {port}"],
)
def test_a_server_that_takes_no_writes_is_unavailable(server, command):
    storage = open_storage(server.url)
    storage.check()
    server.command(*command.format(host=server.host, port=server.port).split())
    with pytest.raises(QueueUnavailable):
        storage.push([job("a")])


def test_a_server_that_is_busy_with_a_script_is_unavailable(server):
    storage = open_storage(server.url)
    storage.check()
    server.command("CONFIG", "SET", "lua-time-limit", 10)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(server.command, "EVAL", "while true do end", 0)
        try:
            with pytest.raises(QueueUnavailable, match="BUSY"):
                eventually(storage.count)
        finally:
            server.command("SCRIPT", "KILL")


def test_a_full_redis_stores_what_follows_a_job_in_one_call(server, caplog):
    storage = open_storage(server.url)
    storage.push([job("a")])
    values = [Value("small", b"1", 60, True), Value("large", bytes(5000), 60, True, "gone")]
    outcome = Outcome(claim(storage)[0].claim, "complete", follow_ups=[job("b")], values=values)
    server.command("CONFIG", "SET", "maxmemory", 1)
    server.command("CONFIG", "RESETSTAT")
    assert ids(storage.finish_and_claim([outcome], ClaimRequest(["q"], 10, 30))) == ["b"]
    assert b"cmdstat_evalsha:calls=1," in server.command("INFO", "commandstats")
    assert storage.get_values(["small", "large"]) == [b"1", b"gone"]
    assert caplog.messages == ["Redis has no room for the result large; raise maxmemory"]


@pytest.mark.parametrize(
    ("size", "rate", "timeout"),
    [(3 * MB, 3 * MB, 0.5), pytest.param(24 * MB, 2 * MB, 5, marks=pytest.mark.slow)],
)
def test_a_large_message_outlasts_the_timeout_on_a_slow_link(
    server, monkeypatch, size, rate, timeout
):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    with closing(SlowLink(server.url, rate)) as link, ThreadPoolExecutor(1) as threads:
        storage = open_storage(link.url, timeout)
        storage.push([job("running")])
        [running] = claim(storage)
        large = job("large", message=bytes(size))
        transfer = threads.submit(lambda: storage.push([large]) or claim(storage))
        while not transfer.done():
            assert storage.renew([running.claim], 60) == []
            time.sleep(0.05)
        assert len(transfer.result()[0].message) == size


@pytest.mark.parametrize("size", [10, MB, 24 * MB])
def test_a_stall_is_noticed_in_about_the_timeout_whatever_the_size(server, size):
    storage = open_storage(server.url, 0.3)
    storage.set_value("v", b"", None)
    server.send(signal.SIGSTOP)
    began = time.monotonic()
    with pytest.raises(QueueUnavailable):
        storage.set_value("v", bytes(size), None)
    assert time.monotonic() - began < 1.5


def assert_usable(storage, number):
    assert not storage._server._users
    storage.set_value("check", b"%d" % number, None)
    assert storage.get_values(["check"]) == [b"%d" % number]


def interrupt_at(line, error, call):
    """Raise `error` at the given line of those that `call` runs. Return what came out of it."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise error
        return trace

    return raised_under(trace, call) or ("swallowed" if next(lines) > line else None)


def assert_every_line_is_safe(storage, call, kind):
    for line in itertools.count():
        assert_usable(storage, line)
        error = kind()
        # An exception from a trace function can leave its thread's `sys.exc_info()` set for good.
        with ThreadPoolExecutor(1) as thread:
            caught = thread.submit(interrupt_at, line, error, lambda: call(storage)).result()
        if caught is None:
            break
        assert caught is error
    assert line > 50


def refused(storage):
    with suppress(StorageRefused):
        storage.members("check")


CALLS = {
    "push": lambda storage: storage.push([job("a")]),
    "claim": lambda storage: claim(storage, 1),
    "large": lambda storage: storage.set_value("v", bytes(100_000), None),
    "reconnect": lambda storage: storage.close() or storage.count(),
    "refused": refused,
}


@pytest.fixture
def no_collection():
    """Python ignores an exception in a finalizer, which the collector may run at any line."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "kind", [SoftTimeLimitExceeded, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("call", CALLS)
def test_an_exception_at_any_line_propagates_and_harms_nothing(
    redis_url, no_collection, call, kind
):
    assert_every_line_is_safe(open_storage(redis_url), CALLS[call], kind)


@pytest.mark.timeout(60, method="thread")
def test_a_timers_exception_propagates_and_harms_nothing(redis_url, no_collection):
    def expire(number, frame):
        raise SoftTimeLimitExceeded

    def work(delay):
        signal.setitimer(signal.ITIMER_REAL, delay)
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            delays.choice(list(CALLS.values()))(storage)

    storage, delays = open_storage(redis_url), random.Random(0)
    previous = signal.signal(signal.SIGALRM, expire)
    try:
        for number in range(300):
            assert_usable(storage, number)
            with pytest.raises(SoftTimeLimitExceeded):
                work(delays.uniform(1e-5, 2e-3))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_many_threads_share_a_few_connections(server):
    storage = open_storage(server.url)
    with ThreadPoolExecutor(60) as threads:
        list(threads.map(lambda n: storage.push([job(str(n))]), range(600)))
    with redis.Redis.from_url(server.url) as client:
        assert client.info()["connected_clients"] <= connections.MAX_CONNECTIONS + 1
    assert storage.count() == 600


@pytest.mark.slow
def test_an_exception_at_any_line_of_a_replicated_write_harms_nothing(start, no_collection):
    storage = open_storage(f"{start(servers.ReplicatedRedis).url}?master_name=main")
    assert_every_line_is_safe(storage, CALLS["push"], SoftTimeLimitExceeded)
