"""What a worker's maintenance loop and an operator's actions need of a full storage."""

import time
from contextlib import closing

import pytest

from celery_jobs.storage import CONTROL_TOPIC, Change, FullStorage, Outcome, Record, Watcher
from celery_jobs.testing.helpers import claim, fail, ids, job, notifications, stored


def watch(storage: FullStorage) -> closing[Watcher]:
    if (watcher := storage.watch()) is None:
        pytest.skip("this storage has no wake-ups here")
    return closing(watcher)


class MaintenanceContract:
    def test_find_gives_every_job_of_the_ids_without_its_body(self, storage: FullStorage) -> None:
        fail(storage, job("a"))
        storage.push([job("b", ties="{}"), job("other"), job("a", delay=60)])
        claim(storage, 1)
        found = storage.find(["b", "a", "a", "unknown"])
        assert [one.state for one in found] == ["failed", "running", "scheduled"]
        whole = sorted(storage.fetch([one.key for one in found]), key=lambda one: one.key)
        assert found == [one._replace(message=b"", errors="") for one in whole]
        assert storage.find([]) == []

    def test_set_lost_clears_the_start_of_claims_that_hold(self, storage: FullStorage) -> None:
        storage.push([job("held"), job("stale")])
        held, stale = (one.claim for one in claim(storage))
        storage.renew([held, stale], 60, started=True)
        storage.set_lost({held: 3, stale._replace(token="other"): 5})
        storage.finish([Outcome(held, "release"), Outcome(stale, "release")])
        assert [(one.lost, one.started) for one in claim(storage)] == [(3, False), (0, True)]

    def test_reap_before_goes_by_the_earlier_of_the_instant_and_now(
        self, storage: FullStorage
    ) -> None:
        storage.push([job("ended"), job("live")])
        before = storage.snapshot([]).now
        claim(storage, 1, lease=0.02), claim(storage, 1)
        time.sleep(0.05)
        storage.reap_before(before)
        assert storage.count() == 0
        storage.reap_before(before + 3600)
        assert [(one.id, one.lost) for one in claim(storage)] == [("ended", 1)]

    def test_reap_before_notifies_the_queues_that_it_refills(self, storage: FullStorage) -> None:
        storage.push([job("a")])
        claim(storage, lease=0.01)
        time.sleep(0.03)
        with watch(storage) as watcher:
            storage.reap_before(storage.snapshot([]).now)
            notifications(watcher, "q")

    @pytest.mark.parametrize("in_a_change", [False, True])
    def test_cancelling_a_running_job_notifies_the_control_topic(
        self, storage: FullStorage, in_a_change: bool
    ) -> None:
        storage.push([job("running"), job("later", "b", delay=60)])
        claim(storage)
        with watch(storage) as watcher:
            for id, topic in (("later", "b"), ("running", CONTROL_TOPIC)):
                keys = [stored(storage, id).key]
                storage.commit(Change(cancel=keys)) if in_a_change else storage.cancel(keys)
                notifications(watcher, topic)

    def test_blocked_heads_pages_through_the_wait_queues(self, storage: FullStorage) -> None:
        places = [(f"limit:{n} é|", queue) for n in range(3) for queue in ("a", "b")]
        for name, queue in places:
            storage.push([job(f"{name}{queue}{n}", queue, n % 2, line=name) for n in range(3)])
        storage.finish(
            [
                Outcome(one.claim, "block", wait_queue=one.wait_queue)
                for one in claim(storage, 99, "a", "b")
            ]
        )
        storage.push([job("ready head", "a", 9, line=places[0][0]), job("no wait queue")])
        heads: list[Record] = []
        cursor = None
        for _ in range(10):
            cursor, page = storage.blocked_heads(cursor, 2)
            heads += page
            if cursor is None:
                break
        assert cursor is None
        assert sorted(ids(heads)) == [f"{name}{queue}1" for name, queue in places[1:]]
        assert {(one.state, one.message, one.errors) for one in heads} == {("blocked", b"", "")}

    def test_set_ttl_changes_only_values_that_exist(self, storage: FullStorage) -> None:
        for name, ttl in (("kept", 0.3), ("shortened", None), ("expired", 0.01)):
            storage.set_value(name, b"1", ttl)
        time.sleep(0.03)
        storage.set_ttl(["kept", "expired", "missing"], None)
        storage.set_ttl(["shortened"], 60)
        assert sorted(storage.scan_values("")) == [
            ("kept", b"1", None),
            ("shortened", b"1", pytest.approx(60, abs=10)),
        ]
