import pytest

from celery_jobs import dispatch
from tests.support.shop import Act

MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


def fail(site, label, how="raise", **options):
    """A job that fails twice now, and succeeds when it is retried."""
    result = site.jobs.dispatch(
        Act.s(label, how, how if how == "raise" else "ok", "ok", data=MARKUP), **options
    )
    site.jobs.process(2, options.get("queue", site.queue))
    assert site.jobs.get(result.id).state == "failed"
    return result.id


@pytest.fixture
def trouble(each_storage):
    site = each_storage.configure(task_annotations={"act": {"max_attempts": 2, "retry_delay": 0}})
    site.ids = [fail(site, "a"), fail(site, "b", "expected"), fail(site, "c", queue="mail")]
    site.waiting = dispatch(Act.s("now"), queue="mail").id
    site.later = dispatch(Act.s("later"), delay=3600).id
    return site
