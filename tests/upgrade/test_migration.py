import pytest

from tests.upgrade.app import queue
from tests.upgrade.checks import starts
from tests.upgrade.release import versions

JOBS = 20_000


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_migration_that_is_killed_again_and_again_resumes(each_storage, release):
    site = each_storage.configure(jobs_lease=30)
    old, new = versions(site, release)
    old.run("store_many", JOBS)

    new.run("migrate_and_be_killed")

    # A kill before the time that it takes only to connect has interrupted nothing.
    new.run("migrate")
    [opening] = site.lines("migrated")
    kills = [line["seconds"] for line in site.lines("killed")]
    assert sum(seconds > opening["seconds"] for seconds in kills) >= 3, (kills, opening)

    labels = [f"many.{n}" for n in range(JOBS)]
    assert site.jobs.pending_count() == JOBS
    assert sorted(job.args[0] for job in site.jobs.pending()) == sorted(labels)

    # The jobs with locks are the ones that a migration changes.
    labels = [job.args[0] for job in site.jobs.pending(queue("later"))]
    new.worker("-Q", f"{site.queue},{queue('later')}", pool="jobs")
    labels += [f"{name}.{when}" for name in site.order("batch") for when in ("then", "always")]
    site.until(lambda: not site.jobs.pending_count(queue("later")), 300)
    site.ended(*labels)
    assert starts(site) == dict.fromkeys(labels, 1)
    assert not any(site.jobs.failed())
