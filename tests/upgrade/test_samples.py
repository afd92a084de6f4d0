"""Programs that were written for the release run on today's code."""

import shutil

import pytest

from tests import test_docs
from tests.upgrade.app import queue
from tests.upgrade.checks import given, starts
from tests.upgrade.release import versions

pytestmark = pytest.mark.slow


def test_the_samples_of_the_released_docs_run(release, tmp_path):
    pages = list(filter(test_docs.samples, [release / "README.md", *release.glob("docs/*.md")]))
    assert len(pages) == 10
    for page in pages:
        # The samples import the examples from the folder that they run in.
        shutil.copytree(release / "examples", tmp_path / page.stem / "examples")
        test_docs.test_samples_run(page, tmp_path / page.stem)


def test_the_released_folder_storage_runs_the_jobs_that_it_holds(site, release, tmp_path):
    folder = str(tmp_path / "jobs")
    site.configure(broker_url="jobs://", shop_folder_storage=folder, result_backend=None)
    old, new = versions(site, release)
    old.run("store_for_a_core_storage")
    worker = old.worker()
    site.started("running")
    old.run("wait_for_a_failure")
    worker.kill()

    # A worker's own folder comes first on its path.
    shutil.copytree(release / "examples", site.folder / "examples")
    assert str(site.folder) in new.run("print_folder_storage")
    site.open("upgrade")
    site.open("repair")
    new.worker("-Q", f"{site.queue},{queue('later')}")
    assert site.failure("failed").fail_reason == "LookupError: failed needs repair"
    site.jobs.retry_failed("failed")

    expected = ["failed", "step.2", "running", "waiting", "soon"]
    site.ended(*expected)
    site.until(lambda: len(list(tmp_path.glob("jobs/*.json"))) == 1)
    assert starts(site, "new") == dict.fromkeys(expected, 1)
    assert (given(site, "step.2"), site.jobs.pending_count()) == ("step.1", 1)
