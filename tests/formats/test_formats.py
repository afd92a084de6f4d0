import pytest

from celery_jobs import ConfigurationError, dispatch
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


def test_a_newer_schema_is_refused_everywhere(each_storage, unique):
    site = each_storage
    site.jobs.storage.check()
    if site.name == "jobs+redis":
        site.jobs.storage._server.run("SET", f"{unique}{{celery-jobs}}:schema_version", 2)
    else:
        assert site.spawn("-c", UPGRADE).popen.wait(60) == 0, site.logs()
    with pytest.raises(ConfigurationError, match=r"schema version 2.*upgrade celery-jobs"):
        site.configure().jobs.storage.check()


#: A later release, whose migration fails if it is applied twice.
UPGRADE = """
from celery_jobs.storage.sql import queries
load, queries.SCHEMA_VERSION = queries.load, 2

def load_more(package, filename, **names):
    jobs, version = ("{schema}.jobs", "{schema}.schema_version") if "postgres" in package else ("celery_jobs", "celery_jobs_schema")
    script = f"ALTER TABLE {jobs} ADD COLUMN added TEXT; UPDATE {version} SET version = version + 1"
    return load(package, filename, **names) | ({"version_2": script.format(**names)} if filename == "schema.sql" else {})

queries.load = load_more
from celery_jobs.storage.sqlite import database
database.SCHEMA.update(load_more("celery_jobs.storage.sqlite", "schema.sql"))
import celery_jobs
from tests.support.shop import app
print("jobs:", celery_jobs.install(app).pending_count())
"""


def test_processes_race_to_migrate(each_storage):
    site = each_storage
    if site.name == "jobs+redis":
        pytest.skip("Redis has no tables to migrate")
    dispatch(shop.Act.s("kept"))
    for process in [site.spawn("-c", UPGRADE) for _ in range(4)]:
        assert (process.popen.wait(60), "jobs: 1" in process.logs()) == (0, True), process.logs()
