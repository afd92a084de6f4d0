"""The in-process runner, and bounded runs."""

import time
from collections import Counter

import pytest

from celery_jobs import ConfigurationError, dispatch, dispatch_many
from tests.support.shop import Act, decorated, plain


def test_a_dispatch_wakes_the_runner_and_a_delay_is_kept(anywhere):
    anywhere.configure(jobs_lease=6000)
    with anywhere.jobs.runner(poll_interval=600) as runner:
        for label, task, delay in (("job", Act, 0), ("plain", plain, 0), ("later", Act, 0.3)):
            time.sleep(0.1)
            dispatch(task.s(label), delay=delay)
            anywhere.ended(label)
        assert runner.running
    assert not runner.running


def test_a_dispatch_from_another_process_wakes_it_too(each_storage):
    each_storage.configure(jobs_lease=6000)
    with each_storage.jobs.runner(poll_interval=600):
        each_storage.spawn("-c", "from tests.support.shop import Act; Act.delay('job')")
        each_storage.ended("job")


def test_pause_resume_stop_and_start_again(site):
    runner = site.jobs.runner().start()
    first = dispatch(Act.s("first", "sleep:0.3"))
    site.started("first")
    runner.pause()
    assert (site.order("end"), site.jobs.get(first.id)) == (["first"], None)
    dispatch(Act.s("second", "wait:go"))
    time.sleep(0.2)
    assert site.jobs.pending_count() == 1
    runner.resume()
    site.started("second")
    assert runner.stop(timeout=0.05) is False
    site.open("go")
    assert runner.stop() is True
    dispatch(decorated.s("third", "exit", "ok"))
    with runner:
        site.ended("second", "third")


def test_min_delay_spaces_jobs(site):
    dispatch_many(Act.s(str(n)) for n in range(3))
    with site.jobs.runner(min_delay=0.2):
        site.ended("2")
    first, _, last = (start["time"] for start in site.starts())
    assert last - first >= 0.4


def test_process_starts_no_job_after_max_seconds(site):
    dispatch_many(Act.s(str(n), "sleep:0.3") for n in range(5))
    assert (site.jobs.process(100, max_seconds=0.25), site.jobs.pending_count()) == (1, 4)


def test_handing_over_neither_loses_nor_doubles(anywhere):
    anywhere.configure(jobs_lease=30)
    labels = [str(n) for n in range(600)]
    dispatch_many(Act.s(label, "sleep:0.004") for label in labels)
    worker = anywhere.worker()
    with anywhere.jobs.runner(min_delay=0.02) as runner:
        worker.ready()
        for _ in range(5):
            anywhere.jobs.process(5)
            runner.pause()
            runner.resume()
        assert worker.stop() == 0
    anywhere.jobs.process(1000)
    assert Counter(anywhere.order()) == Counter(labels)


@pytest.mark.parametrize("options", [{"min_delay": -1}, {"batch_size": 0}, {"poll_interval": "x"}])
def test_bad_runner_options(site, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        site.jobs.runner(**options)


def test_process_leaves_unknown_jobs_alone_in_queues_that_it_was_not_told_to_serve(each_storage):
    site, other = each_storage, each_storage.other_app(jobs_encrypt_tasks={"*": True})
    for queue in ("theirs", "mixed", site.queue):
        for _ in range(3):
            other.send_task("billing.charge", queue=queue)
    for number in range(2):
        dispatch(Act.s(f"mine {number}"), queue="mixed")
    assert site.jobs.process(100) == 2
    assert [job.queue for job in site.jobs.failed()] == [site.queue] * 3
    assert [(job.state, job.attempts) for job in site.jobs.pending()] == [("ready", 0)] * 6
    site.jobs.process(100, queues="theirs")
    assert len(list(site.jobs.failed())) == 6


def test_it_leaves_them_on_a_stock_broker_too(beside):
    beside.configure(jobs_encrypt_tasks={"*": True})
    beside.app.send_task("billing.charge", queue=f"{beside.queue}-theirs")
    dispatch(plain.s("mine"), queue=f"{beside.queue}-theirs")
    beside.until(lambda: beside.jobs.process() or beside.order())
    assert list(beside.jobs.failed()) == []
    beside.until(lambda: beside.jobs.pending_count(f"{beside.queue}-theirs") == 1)


def test_and_those_that_celery_s_own_tasks_carry(site):
    site.app.signature("celery.starmap").apply_async(
        kwargs={"task": site.app.signature("billing.charge"), "it": [[]]}, queue="mixed"
    )
    Act.starmap([["mine"]]).apply_async(queue="mixed")
    assert (site.jobs.process(), site.order(), list(site.jobs.failed())) == (1, ["mine"], [])
