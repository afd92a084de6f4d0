"""An attempt's outcome, its result and the jobs that follow it are stored in one write."""

import time
from collections import Counter
from itertools import count

import pytest
from celery import chain, chord, group, shared_task
from celery.exceptions import ChordError

from celery_jobs import Job, QueueUnavailable, StorageRefused, dispatch, routing
from celery_jobs.execution import attempt as attempt_module
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.storage import ClaimRequest, Outcome
from celery_jobs.storage.redis.server import Server
from tests.support import servers
from tests.support.flows import variant
from tests.support.life import Watched
from tests.support.proxy import Proxy
from tests.support.shop import Act, Once, add, note, plain

#: By name: a canvas whose first task is given, and whose later jobs may start only once.
CANVASES = {
    "chain": lambda first: chain(first, Once.si("next")),
    "link": lambda first: first.set(link=Once.si("next")),
    "group in a chain": lambda first: chain(first, group(Once.si("next"), Once.si("other"))),
    "chord": lambda first: chord([first], Once.si("next")),
}


class Replaces(Job):
    name = "replaces"

    def handle(self):
        return self.replace(Once.si("next"))


@shared_task(name="sends_afterwards", base=Job, bind=True)
def sends_afterwards(self):
    self.context.on_success(lambda context: dispatch(Act.s("from a hook")))


def intercept(site, monkeypatch, write):
    """Pass each write of outcomes through `write(outcomes, really_write)`."""
    storage = site.jobs.storage
    original = storage.finish_and_claim

    def finish_and_claim(outcomes, request):
        if not outcomes:
            return original(outcomes, request)
        return write(outcomes, lambda: original(outcomes, request))

    monkeypatch.setattr(storage, "finish_and_claim", finish_and_claim)
    monkeypatch.setattr(
        storage, "finish", lambda done: finish_and_claim(done, ClaimRequest((), 0, 0))
    )


@pytest.mark.parametrize("task", [Act, plain])
@pytest.mark.parametrize("shape", CANVASES)
def test_what_follows_a_job_is_stored_with_its_outcome(site, monkeypatch, task, shape):
    dispatch(CANVASES[shape](task.si("first")))
    seen = []

    def write(outcomes, really_write):
        seen.append((site.jobs.storage.count(), [job.name for job in outcomes[0].follow_ups]))
        return really_write()

    intercept(site, monkeypatch, write)
    assert site.jobs.process(1) == 1
    assert (seen[0][0], set(seen[0][1])) == (0, {"once"})
    assert site.jobs.storage.count() == len(seen[0][1])


def test_a_replacement_is_stored_with_the_outcome(site, monkeypatch):
    dispatch(Replaces.s())
    seen = []
    intercept(site, monkeypatch, lambda done, write: seen.append(done[0].follow_ups) or write())
    assert site.jobs.process() == 2
    assert [[job.name for job in jobs] for jobs in seen] == [["once"], []]


def test_what_a_hook_dispatches_is_stored_at_once(site, monkeypatch):
    dispatch(sends_afterwards.s())
    seen = []
    intercept(site, monkeypatch, lambda _, write: seen.append(site.jobs.storage.count()) or write())
    site.jobs.process(1)
    assert seen == [1]


def test_a_result_appears_with_the_outcome_and_a_hook_can_read_it(site, monkeypatch):
    result, states = dispatch(add.s(2, 3)), []

    def write(outcomes, really_write):
        states.append(site.jobs.storage.get_values([f"celery-task-meta-{result.id}"]))
        return really_write()

    def on_success(*_):
        states.append(site.app.AsyncResult(result.id).result)

    site.configure(task_annotations={"add": {"on_success": on_success}})
    intercept(site, monkeypatch, write)
    site.jobs.process()
    assert (states, result.get(timeout=1)) == ([5, [None]], 5)


@pytest.mark.parametrize("shape", CANVASES)
def test_a_job_that_lost_its_claim_stores_nothing(each_storage, monkeypatch, shape):
    site, storage = each_storage, each_storage.jobs.storage
    dispatch(CANVASES[shape](Act.si("first")))
    finish_and_claim = storage.finish_and_claim

    def write(outcomes, really_write):
        if len(site.starts()) == 1:  # Another worker has taken the job over.
            finish_and_claim([Outcome(outcomes[0].claim, "release")], ClaimRequest((), 0, 0))
        return really_write()

    intercept(site, monkeypatch, write)
    site.jobs.process()
    assert (len(site.starts("first")), len(site.starts("next"))) == (2, 1)


@pytest.mark.parametrize("task", [Act, plain])
def test_a_stall_as_a_step_ends_starts_the_next_step_once(on_a_server, task):
    site = on_a_server
    if "rabbit" in site.name:
        pytest.skip("its storage is a file")
    proxy = Proxy(site.settings["broker_url"])
    site.configure(broker_url=proxy.url, jobs_dispatch_timeout=0.5)
    site.worker(concurrency=1), site.worker(concurrency=1)
    dispatch(chain(task.si("first", "wait:go"), Once.si("next")))
    site.started("first")
    proxy.freeze()
    site.open("go")
    time.sleep(2.5)  # Longer than the lease, and several timeouts.
    proxy.resume()
    site.ended("next")
    site.until(lambda: not site.jobs.storage.queue_counts())
    proxy.close()
    assert Counter(site.order()) == {"first": 1, "next": 1}


Limited = variant("limited_follow_up", Once, concurrency=1)
ON_A_TOPIC = {"exchange": "events", "routing_key": "mail.new"}
ENDINGS = CANVASES | {
    "limited step": lambda first: chain(first, Limited.si("next")),
    "routed step": lambda first: chain(first, Once.si("next").set(**ON_A_TOPIC)),
    "chord in a chain": lambda first: chain(first, chord([Once.si("other")], Once.si("next"))),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", ENDINGS)
def test_an_outage_at_any_call_that_an_attempt_makes_repeats_nothing(
    site, start, monkeypatch, shape
):
    url = f"jobs+{start(servers.Redis).url}"  # Results take the most calls there.
    monkeypatch.setattr(attempt_module, "OUTAGE_PAUSE_SECONDS", 0)
    calls_left, really_run = 0, Server.run

    def run(*args, **kwargs):
        nonlocal calls_left
        if current_attempt.get():
            calls_left -= 1
            if calls_left == 0:
                raise QueueUnavailable("down")
        return really_run(*args, **kwargs)

    monkeypatch.setattr(Server, "run", run)
    for position in count(1):
        site.ledger.write_text("")
        site.configure(broker_url=url)
        routing.save_bindings(site.jobs.storage, [("events", "topic", "mail.*", site.queue)])
        result = dispatch(ENDINGS[shape](Once.si("first")))
        site.configure()  # The worker has nothing cached.
        calls_left = position
        site.jobs.process()
        assert (site.order().count("first"), site.order().count("next")) == (1, 1), position
        assert (result.successful(), list(site.jobs.failed())) == (True, [])
        if calls_left > 0:
            break
    assert position > 1


def test_a_refused_outcome_fails_that_job_alone(site, monkeypatch):
    result = dispatch(chain(Watched.si("refused", "ok"), Act.si("never")))
    dispatch(Act.s("other"))

    def write(outcomes, really_write):
        if any(outcome.follow_ups for outcome in outcomes):
            raise StorageRefused("It is too large")
        return really_write()

    intercept(site, monkeypatch, write)
    assert site.jobs.process() == 2
    [job] = site.jobs.failed()
    assert (job.args[0], job.fail_reason) == ("refused", "StorageRefused: It is too large")
    assert site.order() == ["refused", "other"]
    with pytest.raises(Exception, match="too large"):
        result.get(timeout=1)


def test_an_outage_is_no_refusal(site, monkeypatch):
    dispatch(Act.s("job"))
    errors = [QueueUnavailable("It is down"), OSError("No space left")]

    def write(outcomes, really_write):
        if errors:
            raise errors.pop()
        return really_write()

    intercept(site, monkeypatch, write)
    with site.jobs.runner():
        site.until(lambda: not site.jobs.storage.queue_counts())
    assert (site.order(), list(site.jobs.failed())) == (["job"], [])


def test_a_crash_does_not_cost_the_results_of_the_jobs_before_it(own_pool):
    results = [dispatch(chain(Act.si(str(n)), note.si(n, label=f"after {n}"))) for n in range(60)]
    dispatch(Once.s("crash", "kill"))
    own_pool.worker(concurrency=1)
    assert [result.get(timeout=30) for result in results] == list(range(60))
    assert set(Counter(own_pool.order("end")).values()) == {1}


def test_a_chord_outlasts_result_expires(each_storage):
    site = each_storage.configure(result_expires=0.3)
    result = dispatch(chord([add.s(1, 1), add.s(2, 2).set(countdown=0.6)], note.s()))
    site.until(lambda: site.jobs.process() and site.lines("end"))
    assert site.lines("end")[0]["value"] == [2, 4]
    site.until(lambda: not list(site.jobs.storage.scan_values("celery-task")), 5)
    assert not list(site.jobs.storage.scan_values(f"chord-unlock-{result.parent.id}"))


@pytest.mark.parametrize("script", ["ok", "expected"])
def test_a_chord_gets_results_that_its_members_ignore(each_storage, script):
    site = each_storage.configure(task_ignore_result=True)
    members = [Act.s("a", data=1), Act.s("b", script, data=2)]
    result = dispatch(chord(members, note.s().set(ignore_result=False)))
    site.jobs.process()
    if script == "ok":
        assert site.app.AsyncResult(result.id).get(timeout=1) == [1, 2]
    else:
        assert isinstance(site.app.AsyncResult(result.id).result, ChordError)
    assert [site.app.AsyncResult(one.id).state for one in result.parent] == ["PENDING"] * 2


@pytest.mark.parametrize(
    ("name", "limit", "is_last"),
    [
        ("once", "soft_time_limit", False),
        ("plain", "soft_time_limit", True),
        ("plain", "time_limit", True),
    ],
)
def test_a_member_that_meets_its_time_limit_fails_its_chord_once(both_pools, name, limit, is_last):
    site = both_pools
    slow = site.app.signature(name, ["slow", "sleep:9"], immutable=True, **{limit: 0.3})
    healthy = Act.si("healthy", "ok" if is_last else "sleep:1")
    result = dispatch(chord([healthy, slow], Act.si("body").on_error(Act.si("errback"))))
    site.worker()
    site.until(lambda: result.state == "FAILURE")
    site.ended("errback")
    site.until(lambda: not site.jobs.storage.queue_counts())
    assert sorted(site.order()) == ["errback", "healthy", "slow"]
    assert [job.name for job in site.jobs.failed()] == [name]
