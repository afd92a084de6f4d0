"""Events in another process."""

from celery_jobs import dispatch, event_publisher
from tests.support.shop import Act


def test_a_listener_hears_of_a_job_that_began_before_it(anywhere, pool):
    result = dispatch(Act.s("job", "wait:go raise", "sleep:0.05", data="hush"))
    dispatch(Act.s("later"), delay=600)
    anywhere.worker(pool=pool)
    anywhere.started("job")
    with anywhere.jobs.listen(timeout=30) as listener:
        anywhere.open("go")
        heard = {}
        for event in listener:
            heard[event.type] = event
            if event.type == "job_completed":
                assert anywhere.jobs.get(result.id) is None
            if {"queue_empty", "job_completed", "job_failed"} <= heard.keys():
                break
    failed, started, done = heard["job_failed"], heard["job_processing"], heard["job_completed"]
    assert (failed.id, failed.name, failed.attempts, failed.will_retry) == (
        result.id,
        "act",
        1,
        True,
    )
    assert failed.error == "ValueError: job went wrong hush"
    assert failed.pending in (1, 2)  # Its retry may have been claimed already.
    assert (started.attempt, done.queue, done.pending) == (2, anywhere.queue, 1)
    assert (done.duration_ms >= 50, heard["queue_empty"].processed_count >= 1) == (True, True)
    assert b"hush" not in anywhere.stored_bytes()


def test_nothing_is_sent_or_counted_while_nobody_listens(site, monkeypatch):
    counts = []
    monkeypatch.setattr(
        event_publisher.EventPublisher, "pending", lambda *args: counts.append(args)
    )
    cursor, _ = site.jobs.storage.read_published(event_publisher.TOPIC, None)
    dispatch(Act.s("job"))
    assert site.jobs.process() == 1
    assert (site.jobs.storage.read_published(event_publisher.TOPIC, cursor)[1], counts) == ([], [])


def test_a_listener_ends_after_its_timeout(site):
    assert list(site.jobs.listen(timeout=0.05)) == []
