"""Redis and PostgreSQL as people run them, and as they fail."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest
import redis

from celery_jobs import ConfigurationError, QueueUnavailable, dispatch, dispatch_many
from celery_jobs.storage import Outcome, open_storage
from celery_jobs.testing import StorageContract
from celery_jobs.testing.helpers import claim, ids, job
from tests.support import servers
from tests.support.flows import APP, Alone, Distinct
from tests.support.shop import Act, echo

pytestmark = pytest.mark.slow


def runs_a_job(site, **settings):
    site.configure(**settings).worker(pool="solo")
    return dispatch(Act.s("job", "raise", "ok", data=1)).get(timeout=30) == 1


@pytest.mark.parametrize("prefix", ["jobs+", ""])
def test_redis_over_a_unix_socket(site, start, prefix):
    server = start(servers.Redis, "--unixsocket", "redis.sock")
    assert runs_a_job(
        site, broker_url=f"{prefix}redis+socket://{server.folder}/redis.sock?virtual_host=2"
    )
    assert redis.Redis(port=server.port, host=server.host, db=2).keys("{celery-jobs}:*")


@pytest.mark.parametrize("prefix", ["jobs+", ""])
def test_redis_over_tls_with_a_password(site, start, prefix):
    key, certificate, port = site.folder / "key.pem", site.folder / "cert.pem", servers.free_port()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key]
    start(servers.Redis, *tls, "--tls-auth-clients", "no", "--requirepass", "p@ss;word")
    url = f"rediss://:p%40ss%3Bword@127.0.0.1:{port}/0"
    with pytest.raises(QueueUnavailable, match="certificate"):
        open_storage(url).count()
    assert runs_a_job(
        site, broker_url=f"{prefix}{url}?ssl_cert_reqs=required&ssl_ca_certs={certificate}"
    )


@pytest.mark.parametrize("prefix", ["jobs+", ""])
def test_redis_sentinel_and_a_failover(site, start, prefix):
    first = start(servers.Redis, "--repl-diskless-sync-delay", "0")
    second = start(servers.Redis, "--replicaof", first.host, str(first.port))
    site.until(lambda: redis.Redis.from_url(second.url).info()["master_link_status"] == "up")
    sentinel = start(servers.Sentinel, first)
    url = f"{prefix}sentinel://127.0.0.1:{servers.free_port()};sentinel://127.0.0.1:{sentinel.port}"
    assert runs_a_job(site, broker_url=url, broker_transport_options={"master_name": "main"})
    dispatch(Act.s("survivor"), delay=3)
    site.until(lambda: open_storage(second.url).count() == 1)
    first.process.kill()
    site.until(lambda: site.starts("survivor"), 60)


def test_no_dispatch_is_lost_to_a_master_that_has_been_replaced(start):
    pair = start(servers.ReplicatedRedis)
    storage, sent = open_storage(f"{pair.url}?master_name=main"), []
    with ThreadPoolExecutor(1) as pool:
        failover = pool.submit(pair.fail_over)
        while not failover.done():
            with suppress(QueueUnavailable):
                storage.push([job(id := str(time.monotonic()))])
                sent.append(id)
            time.sleep(0.01)
        failover.result()
    assert sent
    assert set(sent) <= set(ids(open_storage(pair.master.url).pending()))


def test_a_redis_database_that_does_not_exist_is_no_outage(start):
    with pytest.raises(ConfigurationError, match="no database of the number"):
        open_storage(f"{start(servers.Redis).url[:-1]}99").count()


def test_a_redis_cluster_can_hold_the_keys(site, start):
    node = start(servers.Redis, "--cluster-enabled", "yes")
    client = redis.Redis.from_url(node.url)
    client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    site.until(lambda: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"))
    site.configure(
        broker_url=f"jobs+{node.url}", broker_transport_options={"global_keyprefix": "shop:"}
    )
    (
        dispatch_many([Alone.s("limited", "expected"), Distinct.s("unique")]),
        dispatch(Act.s("later"), delay=60),
    )
    assert site.jobs.process() == 2
    keys = client.keys()
    assert len({client.execute_command("CLUSTER KEYSLOT", key) for key in keys}) == 1
    assert (len(keys) > 8, all(key.startswith(b"shop:") for key in keys)) == (True, True)


class TestValkey(StorageContract):
    @pytest.fixture
    def storage(self, start):
        return open_storage(
            start(servers.Redis, binary="valkey-server").url.replace("redis", "valkey")
        )


def test_a_full_redis_refuses_dispatches_and_can_still_be_drained(site, start):
    server = start(servers.Redis)
    site.configure(broker_url=f"jobs+{server.url}", result_backend=None)
    dispatch_many(Act.s(str(n), data="x" * 100_000) for n in range(30))
    client = redis.Redis.from_url(server.url)
    client.config_set("maxmemory", client.info()["used_memory"] - 1_500_000)
    with pytest.raises(QueueUnavailable, match="maxmemory"):
        dispatch(Act.s("one too many"))
    site.worker(pool="solo")
    site.ended(*map(str, range(30)))


@pytest.mark.parametrize("refusal", ["replica", "no replicas"])
def test_a_worker_outlasts_a_redis_broker_that_refuses_writes(site, start, refusal):
    server = start(servers.Redis)
    begin, end = {
        "replica": (f"REPLICAOF {server.host} {servers.free_port()}", "REPLICAOF NO ONE"),
        "no replicas": [f"CONFIG SET min-replicas-to-write {n}" for n in (1, 0)],
    }[refusal]
    worker = site.configure(broker_url=server.url).worker(pool="solo").ready()
    server.command(*begin.split())
    server.command("CLIENT", "KILL", "TYPE", "normal")
    reported = re.compile("(consumer: .*|ConnectionError: )Redis is unavailable").search
    site.until(lambda: reported(worker.logs()) or not worker.alive)
    server.command(*end.split())
    assert worker.alive, worker.logs()
    assert dispatch(Act.s("job", data=1)).get(timeout=30) == 1
    assert echo.delay(2).get(timeout=30) == 2


class TestBehindPgBouncer(StorageContract):
    @pytest.fixture
    def storage(self, start, postgres, unique):
        pooler = start(servers.PgBouncer, postgres.host, postgres.port)
        storage = open_storage(
            f"postgresql://jobs@127.0.0.1:{pooler.port}/postgres?schema={unique}"
        )
        yield storage
        storage.close()


def test_a_worker_behind_a_transaction_pooler(site, start, postgres, unique):
    pooler = start(servers.PgBouncer, postgres.host, postgres.port)
    site.configure(
        broker_url=f"jobs+postgresql://jobs@127.0.0.1:{pooler.port}/postgres?schema={unique}"
    )
    for worker in [site.worker(app=APP), site.worker(app=APP, pool="jobs")]:
        worker.ready()
    results = dispatch_many(
        task.s(f"{task.name} {n}", data=n % 3) for n in range(30) for task in (Act, Alone)
    )
    site.gone(*results)
    assert (len(site.starts()), len(site.app.control.ping(limit=2, timeout=10))) == (60, 2)


def test_first_starts_on_postgresql_race(postgres_url):
    storages = [open_storage(postgres_url, 30) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda storage: storage.push([job("a")]), storages))
    assert ids(claim(storages[0])) == ["a"] * 8
    for storage in storages:
        storage.close()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_databases_own_defaults_change_nothing(start, postgres, unique, pooled):
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {unique}")
        for setting in ("extra_float_digits = 0", "default_transaction_isolation = serializable"):
            admin.execute(f"ALTER DATABASE {unique} SET {setting}")
    port = start(servers.PgBouncer, postgres.host, postgres.port).port if pooled else postgres.port
    with closing(open_storage(f"postgresql://jobs@127.0.0.1:{port}/{unique}")) as storage:
        for n in range(20):
            storage.push([job(f"failed {n}", state="failed")])
        assert storage.retry(list(storage.failed())) == 20
        storage.push([job(str(n)) for n in range(280)])
        with ThreadPoolExecutor(3) as threads:
            claims = list(threads.map(lambda _: ids(claim(storage, limit=1)), range(300)))
        assert len({id for some in claims for id in some}) == 300


def test_a_postgresql_that_can_never_work_is_no_outage(postgres, unique):
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {unique} NOLOGIN")
        admin.execute(f"CREATE DATABASE {unique} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    for url, fix in {
        f"{postgres.url}?schema=user": "name another",
        f"{postgres.url}?sslmode=requir": "invalid sslmode",
        postgres.url.replace("jobs@", f"{unique}@"): "not permitted to log in",
        f"{postgres.url.rpartition('/')[0]}/{unique}": "use one in UTF8",
    }.items():
        with pytest.raises(ConfigurationError, match=fix):
            open_storage(url).count()


def test_the_storage_on_a_redis_broker_uses_celerys_password_setting(site, start):
    server = start(servers.Redis, "--requirepass", "hunter2")
    assert runs_a_job(site, broker_url=server.url, broker_password="hunter2")


def test_redis_settings_that_matter(start):
    server = start(servers.Redis, "--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru")
    [warning] = open_storage(f"{server.url}?decode_responses=true").warnings()
    assert "drops results" in warning
    server.command("ACL", "SETUSER", "default", "-time")
    with pytest.raises(ConfigurationError, match="refuses the storage URL's user"):
        open_storage(server.url).push([job("one")])


def test_a_role_that_may_not_create_the_schema_is_told_the_fix(postgres, unique):
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {unique} LOGIN")
        storage = open_storage(f"{postgres.url.replace('jobs@', f'{unique}@')}?schema={unique}")
        with pytest.raises(ConfigurationError, match="CREATE SCHEMA") as caught:
            storage.count()
        admin.execute(str(caught.value).rpartition("run: ")[2])
    assert storage.count() == 0


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@host/0",
        "redis://:hunter2@host/zero",
        "redis://:hunter2@host/0?colour=red",
        "redis://:hunter2@a/0;redis://b/0",
        "sentinel://:hunter2@host",
        "postgresql://me:hunter2@x@host/db",
        "postgresql://me:hunter2/x@host/db",
        "postgresql://me:hunter2%zz@host/db",
        "postgresql://me:hunter2@host/db?schema=a;b",
    ],
)
def test_a_bad_url_is_refused_without_quoting_its_password(url):
    with pytest.raises(ConfigurationError) as caught:
        open_storage(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("setting", ["broker_url", "jobs_database_url"])
def test_the_password_is_in_no_report(site, start, setting):
    server = start(servers.Redis, "--requirepass", "hunter2")
    url = f"redis://:hunter2@127.0.0.1:{server.port}/0"
    site.configure(broker_url="jobs://").configure(**{setting: f"jobs+{url}"})
    worker = site.worker(pool="solo").ready()
    inspect = site.app.control.inspect(limit=1, timeout=10)
    shown = json.dumps([inspect.conf(), inspect.stats(), inspect.report()]) + site.celery("report")
    server.stop()
    with pytest.raises(QueueUnavailable) as caught:
        dispatch(Act.s("job"))
    site.until(lambda: "unavailable" in worker.logs())
    assert ("jobs" in shown, "hunter2" in shown + worker.logs() + repr(caught.value)) == (
        True,
        False,
    )


# Managed Redis


class Login(redis.credentials.CredentialProvider):
    def get_credentials(self):
        return "default", "secret"


@pytest.mark.parametrize("prefix", ["", "jobs+"])
@pytest.mark.parametrize(
    ("options", "login", "query"),
    [
        ("--rename-command INFO hidden", "", ""),
        ("--user app on >secret ~* &* +@all -@dangerous", "app:secret@", ""),
        ("--requirepass secret", "", f"?credential_provider={__name__}.Login"),
    ],
    ids=["no INFO", "no dangerous commands", "credential provider"],
)
def test_managed_set_ups_work(site, start, prefix, options, login, query):
    url = start(servers.Redis, *options.split()).url.replace("//", f"//{login}")
    worker = site.configure(broker_url=prefix + url + query).worker(pool="default", app=APP).ready()
    assert dispatch(Alone.s("job", data=1)).get(timeout=30) == 1
    assert echo.delay(2).get(timeout=30) == 2
    assert "unavailable" not in worker.logs()
    assert any("allow INFO" in one for one in site.jobs.storage.warnings()) == (not query)


def test_a_credential_provider_that_cannot_be_imported_is_refused():
    with pytest.raises(ConfigurationError, match="credential_provider cannot be imported"):
        open_storage("redis://127.0.0.1:1/0?credential_provider=nowhere.Login")


def test_redis_forgets_the_names_of_queues_that_have_no_job(start):
    storage = open_storage(start(servers.Redis).url)
    names = [f"queue {n}" for n in range(300)]
    storage.push([job(name, name) for name in names])
    running, failed, *done = claim(storage, 299, *names)
    storage.finish([Outcome(failed.claim, "fail"), *(Outcome(j.claim, "complete") for j in done)])
    storage.maintain()
    assert set(storage.queues()) == {running.queue, failed.queue, names[-1]}
