"""The release's workers and senders keep running while today's code joins them."""

import pytest

from tests.upgrade.checks import given, overlaps, starts
from tests.upgrade.release import versions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

#: They wait in a queue that no worker serves, so that the migration takes a while.
BACKLOG = 10_000


@pytest.fixture
def site(anywhere):
    """With the default lease, which a busy machine does not outlast."""
    return anywhere.configure(jobs_lease=30)


def keep_going(site, workers, senders):
    """Wait until each worker has run more jobs, and each sender has sent more."""

    def count(event, process):
        return sum(line["worker"] == process.pid for line in site.lines(event))

    def has_done(event, process, jobs):
        assert process.alive, process.logs()
        return count(event, process) >= jobs

    goals = [("end", one, count("end", one) + 30) for one in workers]
    goals += [("sent", one, count("sent", one) + 60) for one in senders]
    site.until(lambda: all(has_done(*goal) for goal in goals), 90)


def stop_and_check(site, senders):
    site.open("stop")
    for sender in senders:
        assert sender.popen.wait(60) == 0, sender.logs()
    sent = site.order("sent")

    def is_drained():
        assert [(job.id, job.fail_reason) for job in site.jobs.failed()] == []
        unfinished = site.jobs.storage.pending(site.queue, ["ready", "blocked", "running"])
        return set(sent) <= set(site.order("end")) and not any(unfinished)

    site.until(is_drained, 60)
    assert starts(site) == dict.fromkeys(sent, 1)
    assert overlaps(site, "serial") == []
    for label in sent:
        if label.startswith("chord") and label.count(".") == 1:
            assert given(site, label) == [f"{label}.{n}" for n in range(3)]
    for line in site.lines("batch"):
        if line["label"].startswith("batch"):
            batch = site.jobs.get_batch(line["id"])
            assert (batch.total, batch.succeeded, batch.finished) == (3, 3, True)


def test_the_release_keeps_working_through_an_upgrade_of_workers_first(site, release):
    old, new = versions(site, release)
    old.run("store_many", 100 if site.name == "rabbitmq-broker" else BACKLOG)
    first, old_sender = old.worker(), old.start("send_until", "stop")
    keep_going(site, [first], [old_sender])

    upgraded = new.worker().ready()
    keep_going(site, [first, upgraded], [old_sender])

    # A rollback, or a machine that was down, starts the release on the migrated storage.
    late, late_sender = old.worker().ready(), old.start("send_until", "stop")
    keep_going(site, [first, upgraded, late], [old_sender, late_sender])

    assert (first.stop(), late.stop()) == (0, 0), site.logs()
    senders = [old_sender, late_sender, new.start("send_until", "stop")]
    keep_going(site, [upgraded], senders)
    stop_and_check(site, senders)


def test_the_release_runs_what_upgraded_senders_send(site, release):
    old, new = versions(site, release)
    worker, senders = old.worker(), [old.start("send_until", "stop")]
    keep_going(site, [worker], senders)

    senders.append(new.start("send_until", "stop"))
    keep_going(site, [worker], senders)
    keep_going(site, [worker, new.worker().ready()], senders)
    stop_and_check(site, senders)
