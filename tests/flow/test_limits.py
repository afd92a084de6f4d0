"""Throttles and concurrency limits across several workers."""

import random
import time
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

import pytest

import celery_jobs
from celery_jobs import (
    Concurrency,
    ConfigurationError,
    Debounce,
    Throttle,
    Unique,
    dispatch,
    dispatch_many,
)
from tests.support.flows import (
    APP,
    Alone,
    AloneLimited,
    AlsoHourly,
    Both,
    Brisk,
    Distinct,
    Hourly,
    Quota,
    Throttled,
    Trickle,
    Triple,
    variant,
)
from tests.support.shop import Act


def busiest(site, seconds):
    """The most starts in any window. A start is written a moment after it is charged."""
    times = sorted(start["time"] for start in site.starts())
    return max(
        bisect_left(times, begin + min(seconds * 0.8, seconds - 0.1)) - n
        for n, begin in enumerate(times)
    )


def most_at_once(site, prefix=""):
    lines = [*site.starts(), *site.lines("end")]
    running = peak = 0
    for line in sorted(lines, key=lambda line: line["time"]):
        if line["label"].startswith(prefix):
            running += 1 if line["event"] == "start" else -1
            peak = max(peak, running)
    return peak


def start_workers(site, workers=3):
    site.configure(jobs_lease=max(3, site.settings["jobs_lease"]))
    return [
        worker.ready()
        for worker in [site.worker(app=APP, worker_lost_wait=0.1) for _ in range(workers)]
    ]


def test_a_throttle_holds_for_the_whole_fleet_and_through_a_kill(anywhere):
    workers = start_workers(anywhere, 4)
    labels = [str(n) for n in range(80)]
    dispatch_many(Throttled.s(label) for label in labels)
    anywhere.until(lambda: len(anywhere.starts()) >= 25)
    workers[0].kill()
    anywhere.ended(*labels)
    assert 15 <= busiest(anywhere, 1) <= 20
    assert {start["retries"] for start in anywhere.starts()} == {0}


def test_throttled_jobs_wait_in_storage_and_block_nothing(anywhere):
    dispatch_many(Hourly.s(str(n), data="busy") for n in range(1000))
    dispatch(AlsoHourly.s("same limit", data="busy"))
    dispatch(Hourly.s("other key", data="idle"))
    dispatch(Act.s("unthrottled"))
    anywhere.worker(app=APP)
    anywhere.ended("other key", "unthrottled")
    anywhere.until(
        lambda: Counter(job.state for job in anywhere.jobs.storage.pending()) == {"blocked": 1000}
    )
    assert len(anywhere.starts()) == 3
    inspect = anywhere.app.control.inspect(limit=1, timeout=10)
    assert inspect.stats()["w0@x"]["total"].get("hourly", 0) < 30  # It did not go through them.


def test_waiting_for_a_throttle_spends_no_attempt(anywhere, pool):
    results = dispatch_many(Trickle.s(str(n)) for n in range(5))
    anywhere.worker(app=APP, pool=pool)
    assert [result.get(timeout=30) for result in results] == [None] * 5
    assert (busiest(anywhere, 0.2), len(anywhere.starts())) == (1, 5)


def test_concurrency_is_per_key_across_workers(anywhere):
    start_workers(anywhere)
    labels = [f"{key}{n}" for n in range(15) for key in "ab"]
    dispatch_many(Alone.s(label, "sleep:0.03", data=label[0]) for label in labels)
    dispatch_many(Triple.s(f"t{n}", "sleep:0.25") for n in range(12))
    anywhere.ended(*labels, *(f"t{n}" for n in range(12)))
    assert [most_at_once(anywhere, key) for key in "abt"] == [1, 1, 3]


@pytest.mark.parametrize("crash", ["kill", "kill-worker"])
def test_a_crash_frees_the_place_that_the_job_held(anywhere, crash):
    start_workers(anywhere, 2)
    dispatch(Alone.s("crashes", f"sleep:0.3 {crash}", "ok"))
    dispatch_many(Alone.s(f"next {n}", "sleep:0.02") for n in range(5))
    anywhere.ended("crashes", *(f"next {n}" for n in range(5)))
    assert most_at_once(anywhere, "next") == 1


def test_a_hard_time_limit_frees_its_locks(anywhere):
    anywhere.worker(app=APP)
    slow = dispatch(AloneLimited.s("slow", "sleep:30"))
    dispatch(AloneLimited.s("next"))
    assert len(anywhere.failure(slow).errors) == 2
    anywhere.ended("next")
    assert not dispatch(AloneLimited.s("slow", "sleep:30")).duplicate


def test_a_job_that_one_limit_refuses_is_not_charged_by_the_other(anywhere):
    start_workers(anywhere, 2)
    dispatch(Both.s("holder", "wait:go", data="a"))
    anywhere.started("holder")
    for n in range(30):
        dispatch(Both.s(f"a{n}", data="a"))
    dispatch_many(Both.s(f"b{n}", data=n) for n in range(15))
    anywhere.ended(*(f"b{n}" for n in range(15)))
    anywhere.open("go")
    anywhere.ended(*(f"a{n}" for n in range(30)))
    assert (busiest(anywhere, 0.5) <= 10, most_at_once(anywhere, "a")) == (True, 1)


def test_a_wait_queue_does_not_wait_for_a_busy_worker_that_holds_its_first_job(site):
    dispatch(Act.s("slow", "wait:go"))
    dispatch_many(Alone.s(str(n)) for n in range(3))
    site.worker(app=APP, concurrency=1, worker_prefetch_multiplier=2)
    site.started("slow")
    site.worker(app=APP, concurrency=1)
    site.ended("2")


def test_an_urgent_job_goes_to_the_front_of_its_wait_queue(site):
    dispatch_many(Alone.s(str(n)) for n in range(3))
    dispatch(Alone.s("urgent"), priority=5)
    assert (site.jobs.process(), site.order()) == (4, ["urgent", "0", "1", "2"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"throttle": Throttle(0)}, "limit is 0"),
        (lambda: {"throttle": Throttle(1, per=0)}, "per is 0"),
        (lambda: {"throttle": "10/s"}, r"use Throttle\("),
        (lambda: {"concurrency": Concurrency(-1)}, "limit is -1"),
        (lambda: {"concurrency": Concurrency(1, key="user")}, "use a function"),
        (lambda: {"concurrency": 0}, "limit is 0"),
        (lambda: {"unique": Unique(until="done")}, "'finished' or 'started'"),
        (lambda: {"unique": Unique(period=0)}, "period is 0"),
        (lambda: {"unique": True, "debounce": Debounce(1)}, "keep one"),
        (lambda: {"bulk_size": 5}, "add bulk = True"),
        (lambda: {"bulk": True, "bulk_size": 0}, "bulk_size is 0"),
        (lambda: {"bulk": True, "throttle": Throttle(1, key=str)}, "remove the key"),
        (lambda: {"minimum_count": 0}, "minimum_count is 0"),
        (lambda: {"update_interval": -1}, "update_interval is -1"),
        (lambda: {"max_wait": 5}, "minimum_count"),
        (lambda: {"timeout": 1, "time_limit": 5}, "contradict"),
        (lambda: {"max_exceptions": 0}, "max_exceptions is 0"),
        (lambda: {"middleware": [object()]}, "call_next"),
    ],
)
def test_bad_options_raise_at_definition(options, message):
    with pytest.raises(ConfigurationError, match=message):
        variant("never_defined", **options())


def test_a_storage_with_only_the_core_names_the_feature_it_lacks(site):
    site.configure(
        broker_url="jobs://", shop_folder_storage=str(site.folder / "jobs"), result_backend=None
    )
    for use, feature in [
        (lambda: Distinct.delay("a"), "distinct's unique"),
        (lambda: site.jobs.pause("q"), "Pausing a queue"),
        (lambda: celery_jobs.batch().__enter__(), "A batch"),
    ]:
        with pytest.raises(
            ConfigurationError, match=f"{feature}.* needs SQLite, PostgreSQL or Redis"
        ):
            use()


def test_pause_and_resume_last_and_hold_claimed_jobs_too(anywhere):
    queue = anywhere.queue
    anywhere.jobs.pause(queue)
    dispatch(Act.s("running", "wait:go"))
    dispatch(Act.s("claimed"))
    anywhere.worker(concurrency=1).ready()
    time.sleep(0.7)
    assert (anywhere.starts(), anywhere.jobs.process()) == ([], 0)
    anywhere.jobs.resume(queue)
    anywhere.started("running")
    anywhere.jobs.pause(queue)
    time.sleep(0.3)
    anywhere.open("go")
    anywhere.until(lambda: anywhere.order("end") and anywhere.jobs.pending_count() == 1)
    assert anywhere.order() == ["running"]
    anywhere.jobs.resume(queue)
    anywhere.ended("claimed")
    assert anywhere.starts("claimed")[0]["retries"] == 0


def test_a_cancelled_job_never_starts(anywhere):
    waiting, first, blocked = (
        dispatch(Act.s("waiting")),
        dispatch(Alone.s("first")),
        dispatch(Alone.s("blocked")),
    )
    dispatch(Alone.s("kept"))
    for result in (waiting, first, blocked):
        anywhere.jobs.cancel(result.id)
    running = dispatch(Act.s("running", "wait:go raise"))
    anywhere.worker(app=APP)
    anywhere.ended("kept")
    anywhere.started("running")
    assert (anywhere.jobs.cancel(running.id), anywhere.jobs.cancel("unknown")) == (True, False)
    anywhere.open("go")
    anywhere.gone(running)
    assert (sorted(anywhere.order()), waiting.state) == (["kept", "running"], "REVOKED")


# Places that are taken for a whole claim


@pytest.mark.slow
def test_quick_jobs_keep_to_a_concurrency_limit_among_slow_ones(own_pool):
    rng = random.Random(1)
    scripts = [["sleep:0.3"] if rng.random() < 0.01 else [] for _ in range(1200)]
    dispatch_many(Triple.s(str(n), *script) for n, script in enumerate(scripts))
    own_pool.worker(app=APP, concurrency=6)
    own_pool.until(lambda: len(own_pool.lines("end")) == len(scripts), 60)
    steps = [(line["time"], 1) for line in own_pool.starts()]
    steps += [(line["time"], -1) for line in own_pool.lines("end")]
    assert 2 <= max(accumulate(step for _, step in sorted(steps))) <= 3
    assert len(own_pool.starts()) == len(scripts)


@pytest.mark.slow
def test_quick_jobs_keep_to_a_throttle_among_slow_ones(own_pool):
    rng = random.Random(1)
    scripts = [["sleep:0.3"] if rng.random() < 0.003 else [] for _ in range(1600)]
    dispatch_many(Brisk.s(str(n), *script) for n, script in enumerate(scripts))
    own_pool.worker(app=APP, concurrency=3)
    own_pool.until(lambda: len(own_pool.lines("end")) == len(scripts), 60)
    times = sorted(line["time"] for line in own_pool.starts())
    # A job writes its line a moment after it has been let in.
    assert min(late - early for early, late in zip(times, times[503:], strict=False)) > 0.95


def test_places_that_were_taken_in_advance_and_not_used_are_given_back(own_pool):
    scripts = [["sleep:0.2"] if n % 40 == 39 else [] for n in range(700)]
    dispatch_many(Quota.s(str(n), *script) for n, script in enumerate(scripts))
    own_pool.worker(app=APP, concurrency=3)
    own_pool.until(lambda: len(own_pool.lines("end")) >= 600)
    time.sleep(0.5)
    assert len(own_pool.starts()) == 600
