"""How a full storage applies a `Change`, and keeps wait queues."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from celery_jobs.storage import (
    Change,
    FullStorage,
    NewJob,
    Outcome,
    Wake,
)
from celery_jobs.storage.records import ClaimState
from celery_jobs.testing.helpers import claim, eventually, fail, ids, job, stored


def blocked(id: str, priority: int = 0, queue: str = "q") -> NewJob:
    return job(id, queue, priority, state="blocked", line="limit")


class TransactionContract:
    def test_a_change_applies_whole_or_not_at_all(self, storage: FullStorage) -> None:
        storage.push([job("a"), job("b"), job("doomed", delay=60)])
        a, b = claim(storage)
        storage.set_value("old", b"1", None)

        def change(**guard: Any) -> Change:
            return Change(
                values={"new": (b"\0", 60), "old": (None, None)},
                locks={b.claim: "locked"},
                outcomes=[Outcome(a.claim, "complete")],
                jobs=[job("c", ties="from the start")],
                cancel=[stored(storage, "doomed").key],
                **guard,
            )

        assert not storage.commit(change(expected={"old": b"2"}))
        assert not storage.commit(change(expected={"old": None}))
        assert not storage.commit(change(claims=[a.claim._replace(token="stale")]))
        view = storage.snapshot(["old", "new"], [a.claim])
        assert (view.values, view.held) == (
            {"old": b"1", "new": None},
            {a.claim: ClaimState("", False)},
        )
        assert storage.commit(change(expected={"old": b"1", "new": None}, claims=[a.claim]))
        view = storage.snapshot(["old", "new"], [a.claim, b.claim])
        assert (view.values, view.held) == (
            {"old": None, "new": b"\0"},
            {b.claim: ClaimState("locked", False)},
        )
        assert view.now == pytest.approx(time.time(), abs=60)
        found = [(record.id, record.locks, bool(record.cancelled)) for record in claim(storage)]
        assert found == [("doomed", "", True), ("c", "from the start", False)]

    def test_racing_changes_never_overwrite_each_other(self, storage: FullStorage) -> None:

        def count_up(_: int) -> None:
            while True:
                seen = storage.snapshot(["n"]).values["n"]
                new = b"%d" % (int(seen or 0) + 1)
                if storage.commit(Change({"n": seen}, values={"n": (new, None)})):
                    return

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count_up, range(60)))
        assert storage.get_values(["n"]) == [b"60"]

    def test_a_wait_queue_shows_only_the_jobs_that_were_woken(self, storage: FullStorage) -> None:
        storage.push(
            [blocked("1"), blocked("2"), blocked("urgent", 5), blocked("3"), blocked("x", 9, "b")]
        )
        [first] = claim(storage)
        assert (first.id, first.wait_queue, storage.count("q")) == ("urgent", "limit", 3)
        storage.finish([Outcome(first.claim, "block", wait_queue="limit")])
        assert (claim(storage), ids(storage.pending("q"))) == ([], ["urgent", "1", "2", "3"])
        for _ in range(2):
            storage.commit(Change(wakes=[Wake("limit", "q", 2)]))
        assert ids(claim(storage)) == ["urgent", "1"]

    def test_a_timed_wake_keeps_the_sooner_time_and_the_jobs_place(
        self, storage: FullStorage
    ) -> None:
        storage.push([blocked("1"), blocked("2")])
        [first] = claim(storage)
        storage.finish([Outcome(first.claim, "block", wait_queue="limit")])
        for delay in (60, 0.3, 60):
            storage.commit(Change(wakes=[Wake("limit", "q", 1, delay)]))
        assert (claim(storage), 0 < (storage.next_due(["q"]) or 0) < 0.31) == ([], True)
        assert storage.peek_wait_queue("limit", "q", 9) == pytest.approx(
            [first.available_at] * 2, abs=1e-3
        )
        assert ids(eventually(lambda: claim(storage))) == ["1"]

    def test_a_wait_queue_can_be_claimed_whole_but_for_jobs_not_yet_due(
        self, storage: FullStorage
    ) -> None:
        storage.push(
            [job("later", line="limit", delay=60), job("ready", line="limit"), job("other")]
        )
        storage.push([blocked("1"), blocked("2"), blocked("urgent", 1)])
        assert len(storage.peek_wait_queue("limit", "q", 9)) == 4
        claimed = storage.claim_wait_queue("limit", "q", 3, 60)
        assert (ids(claimed), ids(claim(storage))) == (["urgent", "ready", "1"], ["other", "2"])
        assert storage.renew([record.claim for record in claimed], 60) == []

    def test_blocked_jobs_can_be_cancelled_and_those_with_locks_survive_a_purge(
        self, storage: FullStorage
    ) -> None:
        storage.push([blocked("1"), blocked("2"), blocked("3"), job("locked", delay=60, ties="t")])
        storage.cancel([stored(storage, "3").key])
        assert ids(claim(storage)) == ["1", "3"]
        assert (storage.purge("q"), storage.count(), storage.peek_wait_queue("limit", "q", 9)) == (
            2,
            0,
            [],
        )
        assert [(record.id, bool(record.cancelled)) for record in claim(storage)] == [
            ("locked", True)
        ]

    def test_a_paused_queue_gives_no_jobs(self, storage: FullStorage) -> None:
        storage.set_paused("q", True)
        storage.set_paused("q", True)
        storage.push([job("a"), job("due", delay=0.001), job("b", "b")])
        assert (ids(claim(storage, 9, "q", "b")), storage.paused()) == (["b"], {"q"})
        assert storage.next_due(["q"]) is None
        storage.set_paused("q", False)
        time.sleep(0.01)
        assert (ids(claim(storage)), storage.paused()) == (["a", "due"], set())

    def test_queue_counts_and_failure_groups(self, storage: FullStorage) -> None:
        fail(storage, job("1"), job("2"), job("3", name="other"))
        storage.push([job("running", priority=9), job("oldest", priority=-1)])
        time.sleep(0.01)
        storage.push([job("newer"), job("later", "b", delay=60)])
        claim(storage, 1)
        queue_counts = {(count.queue, count.state): count for count in storage.queue_counts()}
        counts = {key: count.jobs for key, count in queue_counts.items()}
        assert counts == {("q", "ready"): 2, ("q", "running"): 1, ("b", "scheduled"): 1}
        assert queue_counts["q", "ready"].since == stored(storage, "oldest").available_at
        assert ids(storage.pending(states=["running", "scheduled"])) == ["running", "later"]
        assert sorted(storage.failure_groups()) == [
            ("q", "other", "Oops", 1, *[stored(storage, "3").failed_at] * 2),
            ("q", "task", "Oops", 2, *(stored(storage, id).failed_at for id in "21")),
        ]

    def test_queue_counts_know_what_is_overdue_or_cancelled(self, storage: FullStorage) -> None:
        storage.push([job("later", delay=60), job("cancelled"), job("due", delay=0.001)])
        time.sleep(0.01)
        storage.push([job("ready")])
        storage.cancel([stored(storage, "cancelled").key])
        ready, scheduled = sorted(storage.queue_counts())
        assert ready[1:] == ("ready", 1, stored(storage, "ready").available_at, 0)
        assert (scheduled.state, scheduled.jobs, scheduled.overdue) == ("scheduled", 2, 1)
        assert abs(scheduled.since - stored(storage, "due").available_at) < 1e-5

    def test_cancel_says_which_jobs_it_marked_and_who_holds_them(
        self, storage: FullStorage
    ) -> None:
        fail(storage, job("failed"))
        storage.push([job("held"), job("waiting")])
        [held] = claim(storage, 1)
        assert storage.claimed() == [held._replace(message=b"")]
        keys = [stored(storage, id).key for id in ("failed", "held", "waiting")]
        assert sorted(storage.cancel([*keys, 10**6])) == [held.claim, (keys[2], "")]

    def test_make_due_changes_only_scheduled_jobs(self, storage: FullStorage) -> None:
        fail(storage, job("failed"))
        storage.push([job("later", delay=60), job("other", delay=60), job("ready")])
        assert (
            storage.make_due([stored(storage, id).key for id in ("failed", "later", "ready")]) == 1
        )
        assert ids(claim(storage)) == ["later", "ready"]
        assert storage.make_due([stored(storage, "later").key]) == 0

    def test_delete_spares_a_job_that_was_retried_or_only_shares_the_id(
        self, storage: FullStorage
    ) -> None:
        fail(storage, job("twin", name="other"), job("twin"), job("retried"))
        chosen = list(storage.failed(name="task"))
        storage.retry(chosen[:1])
        assert (storage.delete(chosen), storage.count()) == (1, 1)
        assert [record.name for record in storage.failed()] == ["other"]

    def test_a_rewrite_skips_jobs_that_run_or_have_changed(self, storage: FullStorage) -> None:
        fail(storage, job("failed"))
        storage.push([job("running"), job("ready")])
        old = [stored(storage, id) for id in ("failed", "running", "ready")]
        claim(storage, 1)
        pairs = [(record, record._replace(message=b"new", errors="e\n")) for record in old]
        assert (storage.rewrite(pairs), storage.rewrite(pairs)) == (2, 0)
        assert [stored(storage, record.id).message for record in old] == [
            b"new",
            b"running",
            b"new",
        ]

    def test_values_can_be_scanned_by_prefix(self, storage: FullStorage) -> None:
        for name in ("a*", "a*:1", "a*:2", "ab:1", "b"):
            storage.set_value(name, name.encode(), 60 if name.endswith("1") else None)
        storage.add_member("a*:set", "m", None)
        assert sorted(storage.scan_values("a*:")) == [
            ("a*:1", b"a*:1", pytest.approx(60, abs=10)),
            ("a*:2", b"a*:2", None),
        ]
