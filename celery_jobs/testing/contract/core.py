"""What every storage must do."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_jobs.storage import Claim, ClaimRequest, Outcome, Retention, Storage
from celery_jobs.storage.base import interleave
from celery_jobs.testing.helpers import claim, eventually, fail, ids, job

ODD_TEXT = "é'\"; DROP TABLE x; -- %s {0} $1 \\ */ ]] 😀 :a|b"


class CoreContract:
    def test_a_job_comes_back_as_it_was_pushed(self, storage: Storage) -> None:
        message = bytes(range(256)) * 400
        new = job(ODD_TEXT, ODD_TEXT, -7, name=ODD_TEXT, message=message, attempts=2, errors="e\n")
        storage.push([new])
        [record] = claim(storage, 5, ODD_TEXT)
        assert (record.id, record.name, record.queue, record.priority) == (*[ODD_TEXT] * 3, -7)
        assert (record.state, record.attempts, record.lost) == ("running", 2, 0)
        assert (record.started, record.cancelled) == (False, False)
        assert (record.errors, record.message, record.failed_at) == ("e\n", message, None)
        assert abs(record.created_at - time.time()) < 60
        assert record.available_at == pytest.approx(record.created_at, abs=0.01)

    def test_order_is_priority_then_age(self, storage: Storage) -> None:
        seeded = random.Random(1)
        jobs = [job(str(n), priority=seeded.choice([-255, -1, 0, 1, 255])) for n in range(60)]
        storage.push(jobs[:30])
        for new in jobs[30:]:
            storage.push([new])
        claimed = [record for _ in range(9) for record in claim(storage, 7)]
        assert ids(claimed) == [new.id for new in sorted(jobs, key=lambda new: -new.priority)]

    def test_queues_alternate_within_a_priority(self, storage: Storage) -> None:
        storage.push([job("a1", "a"), job("a2", "a"), job("a3", "a"), job("b1", "b")])
        storage.push([job("b2", "b"), job("urgent", "c", 5), job("other", "d", 9)])
        assert ids(claim(storage, 5, "a", "b", "c")) == ["urgent", "a1", "b1", "a2", "b2"]

    @pytest.mark.parametrize("seed", range(4))
    def test_uneven_queues_take_turns_whatever_the_size_of_a_claim(
        self, storage: Storage, seed: int
    ) -> None:
        rng, queues = random.Random(seed), [f"q{n}" for n in range(7)]
        waiting = [
            job(str(n), rng.choices(queues, range(7))[0], rng.choice([0, 0, 5, -5]) * (seed % 2))
            for n in range(60)
        ]
        storage.push(waiting)
        waiting.sort(key=lambda one: -one.priority)
        while waiting:
            limit = rng.choice([1, 3, 8, 25])
            lists = ([(j.priority, j) for j in waiting if j.queue == name] for name in queues)
            expected = interleave(lists, limit)
            claimed = claim(storage, limit, *queues)
            assert [one.priority for one in claimed] == [one.priority for one in expected]
            # Whose turn it is after a change of priority is up to the storage.
            assert seed % 2 or ids(claimed) == [one.id for one in expected]
            waiting = [one for one in waiting if one.id not in ids(claimed)]

    def test_min_priority_leaves_the_rest(self, storage: Storage) -> None:
        storage.push([job("low", priority=-1), job("usual")])
        assert ids(claim(storage, min_priority=0)) == ["usual"]
        assert ids(claim(storage)) == ["low"]

    def test_a_delayed_job_waits_and_then_takes_its_place(self, storage: Storage) -> None:
        pushed = time.monotonic()
        storage.push([job("later", delay=3600), job("soon", priority=1, delay=0.3)])
        assert storage.count() == 2
        assert ids(eventually(lambda: claim(storage))) == ["soon"]
        assert time.monotonic() - pushed >= 0.299
        storage.push([job("now"), job("due", priority=1, delay=0.01)])
        time.sleep(0.03)
        assert ids(claim(storage)) == ["due", "now"]

    def test_a_scheduled_job_with_no_delay_left_is_due(self, storage: Storage) -> None:
        storage.push([job("a", state="scheduled")])
        assert ids(eventually(lambda: claim(storage))) == ["a"]

    def test_ids_may_repeat(self, storage: Storage) -> None:
        storage.push([job("same"), job("same")])
        first, second = claim(storage)
        storage.finish([Outcome(first.claim, "complete"), Outcome(second.claim, "release")])
        assert [record.key for record in claim(storage)] == [second.key]

    def test_count_is_of_waiting_jobs(self, storage: Storage) -> None:
        fail(storage, job("failed"))
        storage.push([job("running"), job("ready"), job("later", delay=60), job("other", "b")])
        claim(storage, 1)
        assert (storage.count(), storage.count("q"), storage.count("none")) == (3, 2, 0)

    def test_a_completed_job_is_gone(self, storage: Storage) -> None:
        storage.push([job("a"), job("b")])
        [record] = claim(storage, 1, lease=0.01)
        outcomes = [Outcome(record.claim, "complete")]
        assert ids(storage.finish_and_claim(outcomes, ClaimRequest(["q"], 5, 60))) == ["b"]
        time.sleep(0.03)
        assert (claim(storage, reap=True), list(storage.failed())) == ([], [])

    def test_release_changes_nothing_but_the_state(self, storage: Storage) -> None:
        storage.push([job("a", attempts=1, errors="e\n"), job("b")])
        [record] = claim(storage, 1)
        storage.renew([record.claim], 60, started=True)
        storage.finish([Outcome(record.claim, "release")])
        [again] = claim(storage, 1)
        assert (again.id, again.attempts, again.errors, again.started) == ("a", 1, "e\n", True)
        assert again.token != record.token
        storage.finish([Outcome(again.claim, "release", delay=60)])
        assert (ids(claim(storage)), storage.count()) == (["b"], 1)

    def test_requeue_records_the_attempt_and_waits(self, storage: Storage) -> None:
        storage.push([job("a")])
        [record] = claim(storage)
        storage.renew([record.claim], 60, started=True)
        finished = time.monotonic()
        storage.finish([Outcome(record.claim, "requeue", 1, "e\n", delay=0.2)])
        [again] = eventually(lambda: claim(storage))
        assert time.monotonic() - finished >= 0.199
        assert (again.attempts, again.errors, again.started) == (1, "e\n", False)
        assert (again.message, again.created_at) == (b"a", record.created_at)

    def test_requeue_can_replace_the_message(self, storage: Storage) -> None:
        storage.push([job("a")])
        [record] = claim(storage)
        new = job("a", "elsewhere", 4, message=b"new")
        storage.finish([Outcome(record.claim, "requeue", 1, replacement=new)])
        assert (storage.count("q"), storage.count("elsewhere")) == (0, 1)
        [again] = claim(storage, 1, "elsewhere")
        assert (again.queue, again.priority, again.message) == ("elsewhere", 4, b"new")

    def test_only_reaping_takes_back_an_ended_lease(self, storage: Storage) -> None:
        storage.push([job("lost"), job("held")])
        [record] = claim(storage, 1, lease=0.05)
        storage.renew([record.claim], 0.05, started=True)
        claim(storage, 1)
        time.sleep(0.1)
        assert claim(storage) == []
        [again] = claim(storage, reap=True)
        assert (again.id, again.lost, again.started, again.attempts) == ("lost", 1, True, 0)

    def test_renewal_keeps_a_claim_even_after_its_lease_has_ended(self, storage: Storage) -> None:
        storage.push([job("a")])
        [record] = claim(storage, lease=0.01)
        time.sleep(0.05)
        assert storage.renew([record.claim], 60) == []
        assert claim(storage, reap=True) == []

    @pytest.mark.parametrize("action", ["complete", "release", "requeue", "fail"])
    def test_a_lost_claim_can_change_nothing(self, storage: Storage, action: str) -> None:
        storage.push([job("a")])
        [old] = claim(storage, lease=0.01)
        [new] = eventually(lambda: claim(storage, reap=True))
        storage.finish([Outcome(old.claim, action, 9)])  # type: ignore[arg-type]
        missing = Claim(old.key + 999, "none")
        lost = storage.renew([old.claim, new.claim, missing], 60)
        assert (sorted(lost), storage.count()) == ([old.claim, missing], 0)
        assert list(storage.failed()) == []

    def test_an_outcome_that_is_sent_twice_applies_once(self, storage: Storage) -> None:
        storage.push([job("a")])
        outcome = Outcome(claim(storage)[0].claim, "requeue", 1)
        storage.finish([outcome])
        [again] = claim(storage)
        storage.finish([outcome])
        assert (storage.count(), storage.renew([again.claim], 60)) == (0, [])

    def test_failed_jobs_list_newest_first_and_filter(self, storage: Storage) -> None:
        fail(storage, job("1"), job("2", "b"), job("3", name="other"))
        storage.push([job("4", state="failed", error="KeyError"), job("waiting")])
        assert ids(storage.failed()) == ["4", "3", "2", "1"]
        assert ids(storage.failed(queue="q", name="task")) == ["4", "1"]
        assert ids(storage.failed(error="KeyError")) == ["4"]
        assert ids(storage.failed(id="waiting")) == ids(storage.failed(id="2", queue="q")) == []
        [record] = storage.failed(id="2")
        assert (record.state, record.attempts, record.errors) == ("failed", 1, "error\n")
        assert record.failed_at == pytest.approx(time.time(), abs=60)

    def test_a_long_listing_survives_deletions(self, storage: Storage) -> None:
        storage.push([job(str(n), state="failed") for n in range(1100)])
        seen = []
        for record in storage.failed():
            seen.append(record.id)
            if len(seen) % 100 == 0:
                storage.flush(id=record.id)
        assert seen == [str(n) for n in reversed(range(1100))]

    def test_retry_starts_afresh_and_happens_once(self, storage: Storage) -> None:
        fail(storage, job("a", priority=3))
        [record] = storage.failed()
        with ThreadPoolExecutor(4) as pool:
            assert (
                sum(pool.map(lambda _: storage.retry([record._replace(message=b"new")]), range(4)))
                == 1
            )
        [again] = claim(storage)
        assert (again.id, again.priority, again.attempts, again.failed_at) == ("a", 3, 0, None)
        assert (again.errors, again.message, list(storage.failed())) == ("error\n", b"new", [])
        time.sleep(0.002)
        storage.finish([Outcome(again.claim, "fail")])
        assert not storage.retry([record])

    def test_flush_deletes_only_failed_jobs(self, storage: Storage) -> None:
        fail(storage, job("a"), job("b"), job("c"))
        storage.push([job("a")])
        assert (storage.flush(id="a"), storage.flush(id="a")) == (1, 0)
        assert (storage.flush(), storage.count(), list(storage.failed())) == (2, 1, [])

    def test_pruning_spares_the_latest_and_the_unprunable(self, storage: Storage) -> None:
        fail(storage, job("kept"))
        fail(storage, job("1"), job("2"), prunable=True)
        storage.push([job("3", state="failed", prunable=True)])
        assert storage.flush(keep=2) == 1
        assert ids(storage.failed()) == ["3", "2", "kept"]
        assert storage.prune_failures(Retention(jobs=1, bytes=10**6)) == 1
        assert ids(storage.failed()) == ["3", "kept"]

    def test_racing_workers_never_share_a_job(self, storage: Storage) -> None:
        storage.push([job(str(n)) for n in range(200)])

        def work(_: int) -> list[str]:
            done: list[str] = []
            while records := claim(storage, 7, reap=True):
                done += ids(records)
                storage.finish([Outcome(record.claim, "complete") for record in records])
            return done

        with ThreadPoolExecutor(4) as pool:
            done = [id for share in pool.map(work, range(4)) for id in share]
        assert sorted(done, key=int) == [str(n) for n in range(200)]

    def test_it_works_again_after_close(self, storage: Storage) -> None:
        storage.push([job("a")])
        storage.close()
        storage.check()
        assert ids(claim(storage)) == ["a"]
