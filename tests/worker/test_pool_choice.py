"""The fast pool is the default wherever it can do all that the app needs."""

import pytest

from celery_jobs import dispatch
from tests.support.shop import Act

FAST, PREFORK = "celery_jobs.worker.pool.pool:Pool", "celery.concurrency.prefork:TaskPool"
HANDOVER = """
from celery.worker.request import Request
class Own(Request):
    def execute_using_pool(self, pool, **options):
        return super().execute_using_pool(pool, **options)
"""


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def plain_has(**options):
    return {"task_annotations": {"plain": options}}


@pytest.mark.parametrize(
    ("named", "settings", "expected", "banner"),
    [
        ("default", {}, FAST, "pool: celery_jobs:Pool"),
        ("default", plain_has(rate_limit="1/s"), PREFORK, "the rate_limit of plain"),
        slow("prefork", {}, PREFORK, "(prefork)"),
        slow("prefork", {"worker_pool": "celery_jobs:Pool"}, PREFORK, "(prefork)"),
        slow("default", {"worker_pool": "prefork"}, PREFORK, "(prefork)"),
        slow("default", {"worker_pool": "solo"}, "celery.concurrency.solo:TaskPool", "(solo)"),
        slow("default", {"worker_pool_start_method": "spawn"}, PREFORK, "the spawn start method"),
        slow("default", plain_has(Request="own:Own"), PREFORK, "execute_using_pool of plain"),
        slow(
            "default",
            {**plain_has(rate_limit="1/s"), "worker_disable_rate_limits": True},
            FAST,
            "pool: celery_jobs:Pool",
        ),
    ],
)
def test_the_pool_and_the_reason(site, named, settings, expected, banner):
    (site.folder / "own.py").write_text(HANDOVER)
    dispatch(Act.s("job"))
    worker = site.worker(pool=named, concurrency=1, **settings)
    site.ended("job")
    [stats] = site.until(site.app.control.inspect(limit=1, timeout=10).stats).values()
    assert stats["pool"]["implementation"] == expected
    assert banner in worker.logs()


@pytest.mark.slow
def test_beside_a_stock_broker_the_default_is_celerys(beside):
    worker = beside.worker(pool="default").ready()
    assert "(prefork)" in worker.logs()
    assert "pool:" not in worker.logs()


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [("", "Pool"), ("pool='prefork'", "TaskPool")])
def test_a_worker_that_a_program_makes(site, options, expected):
    code = f"from tests.support.shop import app; print(app.Worker({options}).pool_cls.__name__)"
    program = site.spawn("-c", code)
    assert (program.popen.wait(30), program.logs().split()[-1]) == (0, expected)
