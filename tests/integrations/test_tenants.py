"""tenant-schemas-celery, which names the tenant in a header and switches to it in task_prerun."""

import psycopg
import pytest

from tests.support.site import Site

PROJECT = "tests.integrations.tenancy.project"
STEPS = "unique on_success debounced bulk async child on_temporary_failure on_failure failed"


@pytest.fixture
def tenancy(tmp_path, postgres_server_url, postgres_url, unique):
    parts = psycopg.conninfo.conninfo_to_dict(postgres_server_url)
    database = {name.upper(): value for name, value in parts.items()}
    database |= {"NAME": unique, "ENGINE": "django_tenants.postgresql_backend"}
    with psycopg.connect(postgres_server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {unique}")
        site = Site(tmp_path, {"broker_url": f"jobs+{postgres_url}", "shop_database": database})
        yield site
        site.close()
        server.execute(f"DROP DATABASE {unique} WITH (FORCE)")


@pytest.mark.parametrize("pool", ["prefork", pytest.param("jobs", marks=pytest.mark.slow)])
def test_each_job_and_hook_runs_once_for_each_tenant_in_its_schema(tenancy, pool):
    assert tenancy.spawn("-m", PROJECT).popen.wait(60) == 0, tenancy.logs()
    tenancy.worker(app=f"{PROJECT}:app", pool=pool, concurrency=1)
    tenancy.until(
        lambda: len(list(tenancy.jobs.failed())) == 2 and not tenancy.jobs.pending_count()
    )
    expected = [(step, name, name) for step in STEPS.split() for name in ("north", "south")]
    tenancy.until(lambda: len(tenancy.lines("ran")) >= len(expected))
    ran = [(line["label"], line["sender"], line["schema"]) for line in tenancy.lines("ran")]
    assert sorted(ran) == sorted(expected)
