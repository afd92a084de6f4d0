"""How a full storage finds, lists and cancels jobs, and keeps values and messages."""

import select
import time

import pytest

from celery_jobs.storage import FullStorage, Outcome
from celery_jobs.testing.contract.core import ODD_TEXT
from celery_jobs.testing.helpers import claim, eventually, fail, ids, job, stored


class ListingContract:
    def test_pending_lists_by_priority_then_age(self, storage: FullStorage) -> None:
        fail(storage, job("failed"))
        storage.push([job("running", priority=9)])
        claim(storage)
        jobs = [job(str(n), "ab"[n % 2], n % 3 - 1, 60 * (n % 5 == 0)) for n in range(2500)]
        storage.push(jobs)
        assert storage.queues() == ["a", "b", "q"]
        expected = sorted(jobs, key=lambda new: -new.priority)
        assert ids(storage.pending()) == [new.id for new in expected]
        assert ids(storage.pending("a")) == [new.id for new in expected if new.queue == "a"]

    def test_get_finds_the_last_job_of_an_id(self, storage: FullStorage) -> None:
        fail(storage, job("a"))
        assert (stored(storage, "a").state, storage.get("b")) == ("failed", None)
        storage.push([job("a")])
        [record] = claim(storage)
        assert storage.get("a") == record
        storage.finish([Outcome(record.claim, "complete")])
        assert stored(storage, "a").state == "failed"

    def test_a_cancelled_job_reaches_a_worker_at_once_and_marked(
        self, storage: FullStorage
    ) -> None:
        storage.push([job("running"), job("ready"), job("later", delay=3600), job("kept")])
        [running] = claim(storage, 1)
        storage.cancel([one.key for one in storage.find(["running", "ready", "later", "unknown"])])
        storage.cancel([stored(storage, "ready").key])
        storage.finish([Outcome(running.claim, "requeue", 1, delay=3600)])
        assert (storage.count(), storage.count("q"), ids(storage.pending())) == (1, 1, ["kept"])
        marks = {record.id: bool(record.cancelled) for record in claim(storage)}
        assert marks == {"running": True, "ready": True, "later": True, "kept": False}
        assert storage.count() == 0

    def test_purge_deletes_one_queues_waiting_jobs(self, storage: FullStorage) -> None:
        fail(storage, job("failed"))
        storage.push([job("running"), job("ready"), job("later", delay=60), job("other", "b")])
        [running] = claim(storage, 1)
        assert (storage.purge("q"), storage.count(), storage.get("later")) == (2, 1, None)
        assert (storage.renew([running.claim], 60), ids(storage.failed())) == ([], ["failed"])

    def test_a_watcher_hears_of_pushes_retries_and_releases(self, storage: FullStorage) -> None:
        fail(storage, job("a"))
        watcher = storage.watch()
        if watcher is None:
            pytest.skip("this storage has no wake-ups here")

        def hears(queue: str) -> bool:
            return bool(select.select([watcher], [], [], 0.1)[0]) and queue in watcher.drain()

        storage.push([job("b", "other")])
        eventually(lambda: hears("other"))
        storage.retry(list(storage.failed()))
        eventually(lambda: hears("q"))
        storage.finish([Outcome(claim(storage)[0].claim, "release")])
        eventually(lambda: hears("q"))
        assert watcher.drain() == set()
        watcher.close()

    def test_next_due_is_the_wait_for_the_first_scheduled_job(self, storage: FullStorage) -> None:
        assert storage.next_due(["q"]) is None
        storage.push([job("a", delay=500), job("b", "b", delay=100), job("c", "c", delay=20)])
        assert storage.next_due(["q", "b"]) == pytest.approx(100, abs=10)

    def test_values_are_kept_until_they_expire(self, storage: FullStorage) -> None:
        for name, ttl in ((ODD_TEXT, None), ("brief", 0.05), ("deleted", 60)):
            storage.set_value(name, b"old", ttl)
            storage.set_value(name, b"\0\xff", ttl)
        storage.delete_value("deleted")
        time.sleep(0.1)
        assert storage.get_values(["brief", ODD_TEXT, "deleted"]) == [None, b"\0\xff", None]

    def test_sets_count_each_member_once(self, storage: FullStorage) -> None:
        assert [storage.add_member("s", m, 60) for m in ("a", ODD_TEXT, "a")] == [1, 2, 2]
        assert storage.members("s") == {"a", ODD_TEXT}
        storage.delete_value("s")
        assert storage.add_member("s", "b", 0.05) == 1
        time.sleep(0.1)
        assert (storage.members("s"), storage.add_member("s", "c", None)) == (set(), 1)

    def test_each_reader_sees_the_messages_after_its_cursor(self, storage: FullStorage) -> None:
        first, _ = storage.read_published("topic", None)
        storage.publish("topic", b"1")
        second, nothing = storage.read_published("topic", None)
        storage.publish("other", b"x")
        storage.publish("topic", b"2")
        assert (storage.read_published("topic", first)[1], nothing) == ([b"1", b"2"], [])
        end, messages = storage.read_published("topic", second)
        assert (messages, storage.read_published("topic", end)[1]) == ([b"2"], [])
