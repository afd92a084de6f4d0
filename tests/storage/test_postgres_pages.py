"""The pages that PostgreSQL reads, which do not depend on the machine's speed."""

from contextlib import closing

import psycopg
import pytest

from celery_jobs.storage import Change, HistoryEntry, Outcome, Retention, Value, Wake, open_storage
from celery_jobs.storage.counters import Limit, Take
from celery_jobs.testing.helpers import claim, ids, job
from tests.support import servers

pytestmark = pytest.mark.slow

SETTINGS = ("shared_preload_libraries=pg_stat_statements", "autovacuum=off", "fsync=off")
TABLES = ("members", "vals", "notices", "history", "jobs")


class Database:
    def __init__(self, server, schema):
        self.storage = open_storage(f"{server.url}?schema={schema}")
        self.storage.check()
        self.admin = psycopg.connect(server.url, autocommit=True)
        self.admin.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        self.admin.execute(f"SET search_path = {schema}, public")

    def pages(self, operation):
        self.admin.execute("SELECT pg_stat_statements_reset()")
        operation()
        total = "SELECT sum(shared_blks_hit + shared_blks_read) FROM pg_stat_statements"
        return int(self.admin.execute(total).fetchone()[0])

    def close(self):
        self.storage.close()
        self.admin.close()


@pytest.fixture
def server(start):
    return start(servers.Postgres, *(word for one in SETTINGS for word in ("-c", one)))


@pytest.fixture
def database(server):
    with closing(Database(server, "jobs")) as database:
        yield database


def fill(database, count=7500):
    body = {"message": b"x" * 200}
    database.storage.push([job(f"ready {n}", **body) for n in range(count)])
    database.storage.push([job(f"later {n}", delay=3600, **body) for n in range(count)])
    database.storage.push(
        [job(f"failed {n}", state="failed", prunable=n % 2 > 0, **body) for n in range(count)]
    )
    database.storage.push(
        [job(f"blocked {n}", state="blocked", line=f"L{n // 7000}", **body) for n in range(count)]
    )
    database.storage.add_history(
        [HistoryEntry(f"past {n}", b"x" * 400, 2**30) for n in range(count)]
    )
    numbers = f"FROM generate_series(1, {4 * count}) AS n"
    database.admin.execute(f"""
        INSERT INTO vals SELECT 'result ' || n, 0, 4e9 + n, 'x' {numbers};
        INSERT INTO members SELECT 'result 1', n {numbers};
        INSERT INTO notices (expires_at, board, notice) SELECT 4e9, 'events', 'x' {numbers}
    """)


def operations(storage):
    held = claim(storage, 100)
    result = [Value("new result", b"x", 60, is_result=True)]
    semaphore = Limit("semaphore", 1, "semaphore")

    def claimed():
        return held.pop().claim

    def finish(action, **fields):
        return lambda: storage.finish([Outcome(claimed(), action, **fields)])

    def change(**parts):
        return lambda: storage.commit(Change(**{name: part() for name, part in parts.items()}))

    def take():
        for _ in range(2):
            storage.commit_and_take(Change(), [Take([semaphore], [[claimed()]], "q")])

    def on_failure(method, numbers):
        return lambda: method([storage.get(f"failed {next(numbers)}")])

    numbers = iter(range(100, 200))
    return {
        "push": lambda: storage.push([job("new")]),
        "claim": lambda: claim(storage, 10),
        "claim and reap": lambda: claim(storage, 1, reap=True),
        "renew": lambda: storage.renew([claimed()], 60, started=True),
        "set_lost": lambda: storage.set_lost({claimed(): 1}),
        **{name: finish(name) for name in ("complete", "release", "requeue", "fail")},
        "block": finish("block", wait_queue="L1"),
        "complete with more": finish("complete", values=result, follow_ups=[job("next")]),
        "complete into history": finish("complete", entry=HistoryEntry("id", b"x" * 400, 2**30)),
        "history": lambda: next(storage.history()),
        "history of an id": lambda: list(storage.history("past 70")),
        "trim_history": lambda: storage.trim_history(2**30, 3600, 1),
        "claimed": storage.claimed,
        "make_due": lambda: storage.make_due([claimed().key]),
        "snapshot": lambda: storage.snapshot(["result 7"], [claimed()]),
        "expect": change(expected=lambda: {"a": None}, claims=lambda: [claimed()]),
        "locks": change(locks=lambda: {claimed(): "locks"}),
        "cancel in a change": change(cancel=lambda: [claimed().key]),
        "wake": change(wakes=lambda: [Wake("L1", "q", 2)]),
        "take": take,
        "peek": lambda: storage.peek_wait_queue("L1", "q", 1),
        "claim_wait_queue": lambda: storage.claim_wait_queue("L1", "q", 1, 60),
        "blocked_heads": lambda: storage.blocked_heads(None, 10),
        "next_due": lambda: storage.next_due(["q"]),
        "when_a_lease_has_ended": storage.when_a_lease_has_ended,
        "get": lambda: storage.get("ready 7000"),
        "find": lambda: storage.find(["ready 7000"]),
        "fetch": lambda: list(storage.fetch([claimed().key])),
        "cancel": lambda: storage.cancel([claimed().key]),
        "job state": lambda: storage.set_job_state(claimed(), "name", b"x"),
        "failed by id": lambda: list(storage.failed(id="failed 7")),
        "flush by id": lambda: storage.flush(id=f"failed {next(numbers)}"),
        "failed": lambda: next(storage.failed()),
        "pending": lambda: next(storage.pending("q")),
        "queues": storage.queues,
        "queue_counts": storage.queue_counts,
        "count": storage.count,
        "count of a queue": lambda: storage.count("other"),
        "failure_groups": storage.failure_groups,
        "delete": on_failure(storage.delete, numbers),
        "retry": on_failure(storage.retry, numbers),
        "rewrite": on_failure(lambda jobs: storage.rewrite([(*jobs, *jobs)]), numbers),
        "prune": lambda: storage.prune_failures(Retention(3600 - next(numbers), 2**40)),
        "purge": lambda: storage.purge("other"),
        "get_values": lambda: storage.get_values(["result 7"]),
        "set_value": lambda: storage.set_value("result 8", b"x", 60),
        "set_ttl": lambda: storage.set_ttl(["result 8"], 60),
        "delete_value": lambda: storage.delete_value(f"result {next(numbers)}"),
        "scan_values": lambda: list(storage.scan_values("result 7777")),
        "add_member": lambda: storage.add_member("result 1", str(next(numbers)), 60),
        "members": lambda: storage.members("result 2"),
        "publish": lambda: storage.publish("control", b"x"),
        "read_published": lambda: storage.read_published("control", "1:0.0"),
    }


def test_no_operation_depends_on_the_statistics(server):
    pages = {}
    for statistics in ("current", "none", "empty"):
        with closing(Database(server, f"with_{statistics}")) as database:
            if statistics == "empty":
                fill(database)
                for table in TABLES:
                    database.admin.execute(f"DELETE FROM {table}")
                    database.admin.execute(f"VACUUM ANALYZE {table}")
            fill(database)
            if statistics == "current":
                database.admin.execute(f"ANALYZE {', '.join(TABLES)}")
            for name, operation in operations(database.storage).items():
                operation()  # The first call reads the catalogue too.
                pages.setdefault(name, []).append(database.pages(operation))
    assert not {name: found for name, found in pages.items() if max(found) > 2 * min(found) + 20}


def work(storage, count):
    """As a worker with slow jobs does: one at a time."""
    for _ in range(count):
        [one] = claim(storage, 1)
        storage.finish([Outcome(one.claim, "complete")])


def pass_through(storage, count, priorities=1):
    for _ in range(count // 5000):
        storage.push([job(str(n), priority=n % priorities) for n in range(5000)])
        storage.finish([Outcome(one.claim, "complete") for one in claim(storage, 5000)])


@pytest.fixture
def snapshot(server, database):
    with psycopg.connect(server.url, application_name="report") as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        yield lambda: report.execute("SELECT count(*) FROM pg_class")


@pytest.mark.parametrize("priorities", [1, 3])
def test_an_old_snapshot_costs_a_job_few_pages(database, snapshot, priorities):
    storage = database.storage

    def burst():
        storage.push([job(str(n), priority=n % priorities) for n in range(500)])
        return database.pages(lambda: work(storage, 500))

    before = burst()
    snapshot()
    pass_through(storage, 60_000, priorities)
    assert burst() < 3 * before


def test_under_an_old_snapshot_no_job_is_passed_over_for_long(database, snapshot):
    storage = database.storage
    storage.push([job("old"), job("older")])
    first, second = claim(storage, 2)
    snapshot()
    pass_through(storage, 5000)
    storage.push([job(str(n)) for n in range(3)])
    assert ids(claim(storage, 1)) == ["0"]
    storage.finish([Outcome(first.claim, "release")])
    storage.push([job("urgent", priority=5)])
    assert ids(claim(storage, 2)) == ["urgent", "1"]
    database.admin.execute("SELECT pg_sleep(1)")
    assert ids(claim(storage, 1)) == ["old"]
    assert ids(claim(storage, 1)) == ["2"]
    database.admin.execute("SELECT pg_sleep(1)")
    storage.push([job("3")])
    assert ids(claim(storage, 1)) == ["3"]
    storage.finish([Outcome(second.claim, "release")])
    assert ids(claim(storage, 1)) == ["older"], "With nothing else to claim, it is found at once"


def test_an_old_snapshot_is_named(database, snapshot):
    snapshot()
    assert database.storage.slowdowns() == []
    for n in range(1000):
        database.storage.set_value("name", b"%d" % n, None)
    [warning] = database.storage.slowdowns()
    assert "(jobs, report)" in warning
    assert "pg_terminate_backend" in warning


def test_a_claim_from_many_queues_reads_few_more_pages(database):
    def pages_of_a_claim(count):
        queues = [f"{count}.{n}" for n in range(count)]
        database.storage.push([job(str(n), queues[n % count]) for n in range(20_000)])
        assert len(claim(database.storage, 200, *queues)) == 200
        return database.pages(lambda: claim(database.storage, 200, *queues))

    assert pages_of_a_claim(200) < 3 * pages_of_a_claim(1)
