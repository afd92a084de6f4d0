"""The release changes limits and batches by compare-and-set, beside today's atomic operations."""

import os
from collections import Counter

import pytest

from tests.flow.test_limits import most_at_once
from tests.support.site import Site
from tests.upgrade.conftest import release  # noqa: F401
from tests.upgrade.release import versions


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif("JOBS_TEST_NO_WAKEUPS" in os.environ, reason="the release needs its wake-ups")
@pytest.mark.parametrize("sender", [0, 1], ids=["old sender", "new sender"])
def test_limits_hold_and_batches_finish_once(each_storage, release, sender):  # noqa: F811
    site = each_storage.configure(jobs_lease=30)
    both = versions(site, release)
    for version in both:
        Site.worker(version, app="tests.flow.mixed_fleet", concurrency=3).ready()
    process = both[sender].spawn("-c", "from tests.flow import mixed_fleet; mixed_fleet.send()")
    assert process.popen.wait(120) == 0, process.logs()

    def unfinished():
        return Counter(job.state for job in site.jobs.storage.pending(None, ["ready", "running"]))

    def ended():
        return Counter(label.split()[0] for label in site.order("end"))

    expected = {"triple": 150, "limited": 60, "member": 599, "then": 9, "catch": 1, "always": 10}
    site.until(lambda: ended().total() >= sum(expected.values()) and not unfinished(), 120)
    assert (ended(), most_at_once(site, "triple") <= 3) == (expected, True)
    for kind in ("triple", "member"):
        ran_it = {start["version"] for start in site.starts() if start["label"].startswith(kind)}
        assert ran_it == {"old", "new"}
