import pytest

from celery_jobs import dispatch
from tests.formats import samples
from tests.support import shop


@pytest.mark.parametrize("folder", sorted(samples.HERE.glob("v*")), ids=lambda path: path.name)
def test_what_a_release_stored_opens_whole(each_storage, folder, unique):
    site = each_storage
    samples.load(site, folder, unique)
    assert site.app.AsyncResult("done").get(timeout=1) == {"n": 1}
    [failed] = site.jobs.failed()
    assert (failed.args, failed.priority) == (("failed", "raise", "ok"), 3)
    assert failed.fail_reason == "ValueError: failed went wrong é"
    assert dispatch(samples.Sole.s("key")).id == "sole"
    shop.write(site.app, "start", "failed")  # So that its script goes on to the second step.
    site.jobs.retry_failed("failed")
    assert site.jobs.process(100) == 7
    assert site.order("end") == ["first", "second", "failed", "member", "then", "packed"]
    assert [job.id for job in site.jobs.pending()] == ["later"]
