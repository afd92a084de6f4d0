"""Servers that hang up, freeze and go away."""

import time
from collections import Counter

import pytest
import time_machine

from celery_jobs import QueueUnavailable, dispatch, dispatch_many
from celery_jobs.storage import ClaimRequest
from celery_jobs.worker.reaper import Reaper
from tests.support.proxy import Proxy
from tests.support.shop import Act, plain


@pytest.fixture
def proxied(on_a_server):
    """A deployment whose server is behind a proxy that can fail."""
    proxy = Proxy(on_a_server.settings["broker_url"])
    yield on_a_server.configure(broker_url=proxy.url, jobs_dispatch_timeout=2), proxy
    proxy.close()


def test_consumption_resumes_after_connections_drop(proxied):
    site, proxy = proxied
    labels = [str(n) for n in range(150)]
    dispatch_many(Act.s(label, "sleep:0.02") for label in labels)
    worker = site.worker(jobs_lease=4)
    for progress in (5, 25, 45):
        site.until(lambda: len(site.starts()) >= progress)  # noqa: B023
        proxy.cut()
    site.ended(*labels)
    dispatch(Act.s("after")), plain.delay("plain")
    site.ended("after", "plain")
    assert (worker.alive, list(site.jobs.failed())) == (True, [])
    assert max(Counter(site.order()).values()) <= (2 if "rabbit" in site.name else 1)


@pytest.mark.parametrize("fault", ["freeze", "stop"])
def test_dispatch_gives_up_in_time_and_recovers(proxied, fault):
    site, proxy = proxied
    if "rabbit" in site.name:
        pytest.skip("A Job goes to the storage, and does not wait for RabbitMQ")
    dispatch(Act.s("before"))
    getattr(proxy, fault)()
    for _ in range(2):
        began = time.monotonic()
        with pytest.raises(QueueUnavailable) as caught:
            dispatch(Act.s("during"), task_id="mine")
        assert (caught.value.id, time.monotonic() - began < 2 + 1.5) == ("mine", True)
    proxy.resume()
    dispatch(Act.s("after"))
    site.until(lambda: site.jobs.process() and "after" in site.order())


def test_nobody_reaps_a_live_workers_job_after_an_outage(proxied):
    site, proxy = proxied
    result = dispatch(Act.s("job", "wait:go"))
    for worker in [site.worker(), site.worker(pool="solo")]:
        worker.ready()
    site.started("job")
    proxy.stop()
    time.sleep(4)
    proxy.resume()
    time.sleep(2.5)
    site.open("go")
    site.gone(result)
    assert len(site.starts()) == 1


def test_a_jump_of_the_machines_clock_takes_no_job_from_a_live_worker(site):
    dispatch(Act.s("job"))
    storage = site.jobs.storage
    [job] = storage.claim(ClaimRequest([site.queue], 1, 30))
    reaper = Reaper(storage, 30)
    with time_machine.travel(time.time() + 3600):
        reaper.reap()
        assert storage.get(job.id).claim == job.claim
        Reaper(storage, 30).reap()  # One that has seen no jump.
        assert storage.get(job.id).state == "ready"
