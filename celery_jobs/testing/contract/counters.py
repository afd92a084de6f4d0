"""How a full storage counts, and gives out places under limits."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from celery_jobs.storage import Change, FullStorage, Outcome, Record
from celery_jobs.storage.counters import Adjustment, Bound, Increment, Limit, Take, Taken
from celery_jobs.storage.records import ClaimState
from celery_jobs.testing.helpers import claim, eventually, ids, job, stored


def value(storage: FullStorage, name: str) -> Any:
    [data] = storage.get_values([name])
    return json.loads(data or "null")


def semaphore(places: int, **fields: Any) -> Limit:
    return Limit("semaphore", places, "semaphore")._replace(**fields)


def window(places: int, seconds: float = 3600, **fields: Any) -> Limit:
    return Limit("window", places, "window", seconds, seconds / 100)._replace(**fields)


def claimed(storage: FullStorage, count: int) -> list[Record]:
    storage.push([job(str(n)) for n in range(count)])
    return claim(storage, count)


def take(
    storage: FullStorage, jobs: list[Record], *limits: Limit, is_serial: bool = False
) -> int | None:
    claims = [one.claim for one in jobs]
    wanted = Take(limits, [[claim] for claim in claims], "q", is_serial)
    taken = storage.commit_and_take(Change(claims=claims), [wanted])
    return taken[0].groups if taken else None


def granted(taken: list[Taken] | None) -> list[int]:
    return [one.groups for one in taken or ()]


def blocked(storage: FullStorage) -> list[tuple[str, str | None]]:
    return [(one.id, one.wait_queue) for one in storage.pending("q", ["blocked"])]


def add_waiters(storage: FullStorage, wait_queue: str, count: int, queue: str = "q") -> None:
    storage.push([job(f"waiter {n}", queue) for n in range(count)])
    waiters = claim(storage, count, queue)
    storage.finish([Outcome(one.claim, "block", wait_queue=wait_queue) for one in waiters])


class CounterContract:
    def test_an_increment_leaves_other_fields_as_they_were(self, storage: FullStorage) -> None:
        others = {"text": 'é/"', "time": 1799184781.123456, "none": None, "list": [], "no": False}
        storage.set_value("n", json.dumps({**others, "a": 1, "row": [1, 2]}).encode(), 60)
        amounts: Any = {"a": -3, "b": 10**15 + 1, "row": [1, 0.5, 2], "new row": [7]}
        assert storage.commit(Change(increments=[Increment("n", amounts, {"set": ["x"]})]))
        assert [ttl for _, _, ttl in storage.scan_values("n")] == [None]
        sums = {"a": -2, "b": 10**15 + 1, "row": [2, 2.5, 2], "new row": [7]}
        assert value(storage, "n") == {**others, **sums, "set": ["x"]}
        assert isinstance(value(storage, "n")["a"], int)

    def test_an_expired_count_starts_from_zero(self, storage: FullStorage) -> None:
        storage.commit(Change(increments=[Increment("n", {"a": 5}, ttl=0.05)]))
        eventually(lambda: value(storage, "n") is None)
        storage.commit(Change(increments=[Increment("n", {"a": 1})]))
        assert value(storage, "n") == {"a": 1}

    @pytest.mark.parametrize(
        ("low", "high", "applies"), [(4, 4, True), (5, None, False), (None, 3, False), (0, 9, True)]
    )
    def test_a_bound_guards_the_whole_change(
        self, storage: FullStorage, low: int | None, high: int | None, applies: bool
    ) -> None:
        storage.set_value("n", b'{"a": 5, "b": 2, "yes": true, "no": false}', None)
        bounds = [
            Bound("missing", {"a": 1}, 0, 0),
            Bound("n", {"a": 1, "b": -1, "yes": 1, "no": 1, "missing": 1}, low, high),
        ]
        change = Change(bounds=bounds, increments=[Increment("n", {"a": 1})], jobs=[job("new")])
        assert storage.commit(change) == applies
        assert (value(storage, "n")["a"], storage.count()) == (5 + applies, applies)

    def test_increments_never_conflict_and_mix_with_compare_and_set(
        self, storage: FullStorage
    ) -> None:
        def add(n: int) -> bool:
            if n % 4:
                return storage.commit(Change(increments=[Increment("n", {"a": 1})]))
            while True:
                [seen] = storage.get_values(["n"])
                new = json.dumps({"a": json.loads(seen or '{"a": 0}')["a"] + 1}).encode()
                if storage.commit(Change(expected={"n": seen}, values={"n": (new, None)})):
                    return True

        with ThreadPoolExecutor(6) as pool:
            assert all(list(pool.map(add, range(60))))
        assert value(storage, "n") == {"a": 60}

    @pytest.mark.parametrize("limit", [semaphore(3), window(3)], ids=["semaphore", "window"])
    def test_a_take_grants_what_fits_and_blocks_the_rest(
        self, storage: FullStorage, limit: Limit
    ) -> None:
        jobs = claimed(storage, 5)
        assert take(storage, jobs[:1], limit) == 1
        groups = [[jobs[1].claim], [jobs[2].claim], [jobs[3].claim, jobs[4].claim]]
        change = Change(locks={one.claim: "lock" for one in jobs})
        assert granted(storage.commit_and_take(change, [Take([limit], groups, "q")])) == [2]
        assert blocked(storage) == [("3", limit.name), ("4", limit.name)]
        assert [stored(storage, one.id).locks for one in jobs] == ["lock"] * 3 + [""] * 2

    def test_jobs_that_run_in_turn_share_a_place_until_the_last_has_ended(
        self, storage: FullStorage
    ) -> None:
        first, second, third = (claimed(storage, 3) for _ in range(3))
        assert take(storage, first, semaphore(2), is_serial=True) == 3
        assert take(storage, second, semaphore(2), window(2), is_serial=True) == 2
        storage.finish([Outcome(one.claim, "complete") for one in first[:2]])
        assert take(storage, third[:2], semaphore(2), is_serial=True) == 0
        storage.finish([Outcome(first[2].claim, "complete")])
        assert take(storage, third[2:], semaphore(2)) == 1

    def test_a_job_that_runs_beside_such_jobs_shares_no_place(self, storage: FullStorage) -> None:
        *in_turn, beside = claimed(storage, 3)
        assert take(storage, in_turn, semaphore(1), is_serial=True) == 2
        assert take(storage, [beside], semaphore(1)) == 0

    def test_one_write_takes_under_several_limits(self, storage: FullStorage) -> None:
        groups = [[one.claim] for one in claimed(storage, 5)]
        takes = [Take([window(1)], groups[:2], "q"), Take([semaphore(9)], groups[2:], "q")]
        assert granted(storage.commit_and_take(Change(), takes)) == [1, 3]

    def test_a_windows_places_can_be_freed_or_moved(self, storage: FullStorage) -> None:
        jobs = claimed(storage, 9)
        wanted = Take([window(6)], [[one.claim] for one in jobs[:5]], "q")
        [(_, ends, left)] = storage.commit_and_take(Change(), [wanted]) or []
        assert (value(storage, "window"), left) == ([[ends, 5]], 1)
        moves = [(ends, -4), (ends - 60, 2), (ends - 30, -1), (ends - 7200, 1)]
        storage.commit(Change(adjustments=[Adjustment("window", *move) for move in moves]))
        assert value(storage, "window") == [[ends - 60, 2], [ends, 1]]
        assert take(storage, jobs[5:], window(6, 60)) == 3
        assert [places for _, places in value(storage, "window")] == [3, 2, 1]

    def test_racing_takes_never_conflict_or_exceed_a_limit(self, storage: FullStorage) -> None:
        def take_one(one: Record) -> int | None:
            return take(storage, [one], semaphore(12), window(10))

        with ThreadPoolExecutor(6) as pool:
            taken = list(pool.map(take_one, claimed(storage, 30)))
        assert (taken.count(1), taken.count(0)) == (10, 20)
        assert len(value(storage, "semaphore")["holders"]) == 10

    def test_a_take_charges_no_limit_unless_all_have_room(self, storage: FullStorage) -> None:
        jobs = claimed(storage, 3)
        assert take(storage, jobs[:2], window(9), semaphore(1)) == 1
        assert take(storage, jobs[2:], window(9), semaphore(1, wait_queue="other")) == 0
        [[ends, places]] = value(storage, "window")
        assert (places, 3590 < ends - storage.snapshot(()).now <= 3636) == (1, True)
        assert value(storage, "semaphore") == {
            "holders": [list(jobs[0].claim)],
            "lines": [["semaphore", "q"], ["other", "q"]],
        }
        assert blocked(storage) == [("1", "semaphore"), ("2", "other")]

    def test_a_change_is_refused_if_a_claim_has_changed(self, storage: FullStorage) -> None:
        [one] = claimed(storage, 1)

        def take_if(locks: str, cancelled: bool) -> int | None:
            states = {one.claim: ClaimState(locks, cancelled)}
            change = Change(claims=[one.claim], claim_states=states)
            taken = storage.commit_and_take(change, [Take([window(1)], [[one.claim]], "q")])
            return taken[0].groups if taken else None

        storage.cancel([one.key])
        assert [take_if("", False), take_if("lock", True), take_if("", True)] == [None, None, 1]

    def test_a_place_lasts_as_long_as_its_claim(self, storage: FullStorage) -> None:
        first, second, third = claimed(storage, 3)
        assert [take(storage, [one], semaphore(1)) for one in (first, first, second)] == [1, 1, 0]
        storage.finish([Outcome(first.claim, "release", delay=60)])
        assert take(storage, [third], semaphore(1)) == 1

    def test_a_lowered_limit_grants_nothing(self, storage: FullStorage) -> None:
        jobs = claimed(storage, 5)
        assert take(storage, jobs[:3], semaphore(3), window(3)) == 3
        assert [take(storage, [jobs[3]], semaphore(1)), take(storage, [jobs[4]], window(1))] == [
            0,
            0,
        ]

    def test_freeing_places_wakes_every_queue_that_waits(self, storage: FullStorage) -> None:
        first, second = claimed(storage, 2)
        assert take(storage, [first, second], semaphore(2)) == 2
        storage.push([job("elsewhere", "other")])
        wanted = Take([semaphore(2)], [[one.claim] for one in claim(storage, 1, "other")], "other")
        assert granted(storage.commit_and_take(Change(), [wanted])) == [0]
        add_waiters(storage, "semaphore", 3)
        storage.commit(Change(frees={"semaphore": [first.key], "unknown": [1]}))
        assert value(storage, "semaphore")["holders"] == [list(second.claim)]
        assert sorted(ids(claim(storage, 9, "q", "other"))) == ["elsewhere", "waiter 0"]
        storage.commit(Change(frees={"semaphore": [second.key]}))
        assert value(storage, "semaphore") is None

    def test_a_full_window_wakes_its_first_job_when_a_place_is_free(
        self, storage: FullStorage
    ) -> None:
        jobs, began = claimed(storage, 3), time.monotonic()
        assert take(storage, jobs, window(1, 0.3)) == 1
        woken = eventually(lambda: claim(storage))
        assert (ids(woken), time.monotonic() - began >= 0.29) == (["1"], True)
        assert take(storage, woken, window(1, 0.3)) == 1

    @pytest.mark.parametrize(("places", "woken"), [(1, 0), (3, 2), (9, 4)])
    @pytest.mark.parametrize("kind", [semaphore, window])
    def test_a_take_wakes_jobs_for_the_places_that_are_left(
        self, storage: FullStorage, kind: Any, places: int, woken: int
    ) -> None:
        jobs = claimed(storage, 1)
        add_waiters(storage, kind.__name__, 6)
        assert take(storage, jobs, kind(places, wakes=4)) == 1
        assert len(claim(storage)) == woken

    def test_a_limit_with_room_pauses_when_another_refuses(self, storage: FullStorage) -> None:
        holder, refused = claimed(storage, 2)
        add_waiters(storage, "window", 3)
        take(storage, [holder], semaphore(1))
        assert take(storage, [refused], semaphore(1), window(9, wakes=4, pause=60)) == 0
        assert not claim(storage)
        assert 50 < (storage.next_due(["q"]) or 0) <= 60
