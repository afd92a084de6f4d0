"""How a full storage ends an attempt: one write, with its values and the jobs that follow it."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pytest

from celery_jobs.storage import Change, Claim, ClaimRequest, FullStorage, Outcome, Value
from celery_jobs.testing.helpers import claim, eventually, ids, job, notifications, stored

Send = Callable[[FullStorage, list[Outcome]], object]
SENDERS: dict[str, Send] = {
    "finish": lambda storage, outcomes: storage.finish(outcomes),
    "finish_and_claim": lambda storage, outcomes: storage.finish_and_claim(
        outcomes, ClaimRequest(["empty"], 1, 60)
    ),
    "commit": lambda storage, outcomes: storage.commit(Change(outcomes=outcomes)),
}
each_sender = pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)


def with_results(held: Claim, action: Any, name: str) -> Outcome:
    return Outcome(
        held,
        action,
        follow_ups=[job(f"{name} 1", "next"), job(f"{name} 2", "next")],
        values=[Value(name, b"\0result", 60, is_result=True), Value(f"old {name}", None)],
    )


class OutcomeContract:
    @each_sender
    def test_follow_ups_and_values_are_stored_once(self, storage: FullStorage, send: Send) -> None:
        actions = ["complete", "release", "requeue", "fail"]
        storage.push([job(action) for action in actions])
        storage.set_value("old fail", b"1", None)
        outcomes = [with_results(one.claim, one.id, one.id) for one in claim(storage)]
        send(storage, [*outcomes, outcomes[0]])
        assert storage.get_values([*actions, "old fail"]) == [b"\0result"] * 4 + [None]
        storage.set_value("complete", b"newer", None)
        send(storage, outcomes)
        assert storage.get_values(["complete"]) == [b"newer"]
        assert ids(claim(storage, 99, "next")) == [f"{one} {n}" for one in actions for n in (1, 2)]
        assert (ids(claim(storage)), ids(storage.failed())) == (["release", "requeue"], ["fail"])

    @each_sender
    def test_a_lost_claim_stores_nothing_and_spares_its_neighbours(
        self, storage: FullStorage, send: Send
    ) -> None:
        storage.push([job("lost"), job("held")])
        storage.set_value("old lost", b"kept", None)
        [lost], [held] = claim(storage, 1, lease=0.01), claim(storage, 1)
        eventually(lambda: claim(storage, reap=True))
        send(storage, [with_results(one.claim, "complete", one.id) for one in (lost, held)])
        assert storage.get_values(["lost", "old lost", "held"]) == [None, b"kept", b"\0result"]
        assert ids(storage.pending()) == ["held 1", "held 2"]

    def test_a_jobs_state_needs_the_claim_and_lasts_as_long_as_the_job(
        self, storage: FullStorage
    ) -> None:
        storage.push([job("completed"), job("failed"), job("stateless")])
        completed, failed, stateless = claim(storage)
        for record in (completed, failed):
            for name, data in (("step é", b"old"), ("step é", b"\0\xff"), ("cursor", b"")):
                assert storage.set_job_state(record.claim, name, data)
        storage.finish([Outcome(completed.claim, "complete"), Outcome(failed.claim, "fail")])
        assert not storage.set_job_state(failed.claim, "cursor", b"too late")
        assert storage.job_state(completed.key) == storage.job_state(stateless.key) == {}
        storage.retry(list(storage.failed()))
        assert storage.job_state(failed.key) == {"step é": b"\0\xff", "cursor": b""}
        storage.purge("q")
        assert storage.job_state(failed.key) == {}

    def test_a_key_is_never_used_again(self, storage: FullStorage) -> None:
        keys = []
        for _ in range(3):
            storage.push([job("a"), job("b")])
            keys += [record.key for record in storage.pending()]
            storage.finish([Outcome(claim(storage, 1)[0].claim, "complete")])
            storage.purge("q")
        assert keys == sorted(set(keys))

    def test_the_same_call_can_claim_a_follow_up(self, storage: FullStorage) -> None:
        storage.push([job("first")])
        [first] = claim(storage)
        follow_ups = [job("next", message=bytes(range(256)), ties="{}"), job("later", delay=60)]
        outcome = Outcome(first.claim, "complete", follow_ups=follow_ups)
        [found] = storage.finish_and_claim([outcome], ClaimRequest(["q"], 5, 60))
        assert (found.id, found.message, found.locks) == ("next", bytes(range(256)), "{}")
        assert (found.key != first.key, stored(storage, "later").state) == (True, "scheduled")

    def test_the_last_value_of_a_name_wins_and_expires(self, storage: FullStorage) -> None:
        storage.push([job("a"), job("b")])
        a, b = claim(storage)
        first = [Value("x", b"1"), Value("y", None), Value("z", b"1"), Value("brief", b"1", 0.02)]
        second = [Value("x", b"2"), Value("y", b""), Value("z", None)]
        storage.finish(
            [Outcome(a.claim, "complete", values=first), Outcome(b.claim, "fail", values=second)]
        )
        time.sleep(0.05)
        assert storage.get_values(["x", "y", "z", "brief"]) == [b"2", b"", None, None]

    @each_sender
    def test_follow_ups_notify_and_wake_as_a_push_does(
        self, storage: FullStorage, send: Send
    ) -> None:
        storage.push([job("first")])
        follow_ups = [job(id, "next", state="blocked", line="limit") for id in ("head", "second")]
        outcome = Outcome(claim(storage)[0].claim, "complete", follow_ups=follow_ups)
        watcher = storage.watch()
        send(storage, [outcome])
        if watcher:
            with closing(watcher):
                notifications(watcher, "next")
        assert ids(claim(storage, 9, "next")) == ["head"]
