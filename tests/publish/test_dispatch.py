"""`dispatch` and `dispatch_many`: their options, and what they refuse."""

import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from celery import Celery, chain, chord, group, signals
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kombu import Exchange, Queue
from kombu.exceptions import EncodeError, SerializerNotInstalled

import celery_jobs
from celery_jobs import ConfigurationError, Job, PayloadTooLarge, dispatch, dispatch_many
from celery_jobs.runtime import runtime_of
from tests.support.shop import Act, add, echo, note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 101}, "priority is 101; use a whole number, from -100 to 100"),
        ({"priority": "high"}, "priority is 'high'"),
        ({"priority": 1.5}, "priority is 1.5"),
        ({"priority": True}, "priority is True"),
        ({"delay": -1}, "delay is -1"),
        ({"delay": float("inf")}, "delay is inf"),
        ({"delay": datetime.now()}, "use a number of seconds or a timedelta"),
        ({"delay": 1, "eta": datetime.now(UTC)}, "delay and eta both"),
        ({"eta": datetime(2030, 1, 1)}, "with a time zone"),
        ({"queue": " "}, "queue is ' '"),
        ({"queue": "a\0b"}, "printable"),
        ({"task_id": "x" * 300}, "task_id"),
        ({"expires": "soon"}, "expires is 'soon'"),
        ({"expires": 5, "delay": 10}, "expire before its delay"),
        ({"expires": datetime(2030, 1, 1)}, "expires is .* with a time zone"),
        ({"headers": {"id": "mine"}}, "header 'id' is Celery's own"),
        ({"link": "notify"}, "link takes a signature"),
        ({"compression": "zip"}, "compression is 'zip'; use one of gzip"),
        ({"priorty": 1}, "did you mean priority"),
        ({"max_attempts": 1}, "options on the Job"),
        ({"exchange": "nowhere", "routing_key": "k"}, "No lasting queue is bound"),
    ],
)
@pytest.mark.parametrize("task", [Act, echo])
def test_a_bad_option_names_its_cause_and_stores_nothing(site, options, message, task):
    with pytest.raises(ConfigurationError, match=message):
        dispatch(task.s("job"), **options)
    assert site.jobs.pending_count() == 0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Act.s("job", data=object()), EncodeError, "not JSON serializable"),
        (lambda: Act.s("job").set(headers={"a": object()}), EncodeError, "header"),
        (lambda: Act.s("job").set(serializer="nope"), SerializerNotInstalled, "nope"),
        (lambda: Act.s("job").set(priority=200), ConfigurationError, "priority"),
        (lambda: Act.s("job", data="x" * 2000), PayloadTooLarge, "jobs_max_payload is 1,000"),
        (lambda: Act.s(), TypeError, "label"),
        (lambda: Act, TypeError, r"write Act\.s"),
        (lambda: "act", TypeError, "not a str"),
        (lambda: group(echo.s(1), echo.s(object())), EncodeError, "JSON"),
        (lambda: chord([echo.s(1), echo.s(object())], echo.s()), EncodeError, "JSON"),
    ],
)
def test_a_bad_job_stores_nothing_not_even_its_companions(site, make, error, message):
    site.configure(jobs_max_payload="1000")
    with pytest.raises(error, match=message):
        dispatch(make())
    with pytest.raises(error, match=message):
        dispatch_many([Act.s("good")] * 1001 + [make()])
    assert site.jobs.pending_count() == 0


def test_options_as_people_write_them(site):
    job = site.jobs.get(dispatch(Act.s("job"), priority=" 5\n", delay="60", queue=" mail\n").id)
    assert (job.priority, job.state, job.queue) == (5, "scheduled", "mail")


def test_priority_falls_back_on_the_signature_the_job_and_the_route(site):
    class Urgent(Job):
        priority = 8

        def handle(self): ...

    site.configure(task_default_priority=6, task_routes={"add": {"priority": 2, "queue": "sums"}})
    results = [
        dispatch(Urgent.s()),
        dispatch(Urgent.s(), priority=0),
        dispatch(Urgent.s().set(priority=-3)),
        dispatch(Act.s("job")),
        dispatch(add.s(1, 1)),
    ]
    assert [site.jobs.get(result.id).priority for result in results] == [8, 0, -3, 0, 2]
    assert site.jobs.get(results[-1].id).queue == "sums"


def test_each_member_of_a_canvas_gets_the_priority_and_the_first_the_delay(site):
    canvas = chain(group(note.s(), note.s() | note.s()), note.s(), chord([note.s()], note.s()))
    before = repr(dict(canvas))
    dispatch(canvas, priority=-9, delay=0.3, queue="mail")
    assert repr(dict(canvas)) == before
    assert [job.state for job in site.jobs.pending("mail")] == ["scheduled"] * 2
    site.until(lambda: all(job.state == "ready" for job in site.jobs.pending()))
    assert site.jobs.process(queues=["mail"]) == 6
    assert [line["priority"] for line in site.lines("end")] == [-9] * 6


def test_a_signature_can_be_dispatched_twice(site):
    signature = Act.s("job")
    assert dispatch(signature).id != dispatch(signature).id


def test_dispatch_many_keeps_order_past_one_chunk(site):
    results = dispatch_many((echo.s(n) for n in range(2500)), priority=2)
    assert [(job.id, job.priority) for job in site.jobs.pending()] == [(r.id, 2) for r in results]
    assert dispatch_many([]) == []


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.integers(-100, 100), max_size=12))
def test_jobs_run_by_priority_and_then_in_order(site, priorities):
    site.ledger.write_text("")
    for n, priority in enumerate(priorities):
        dispatch(Act.s(n), priority=priority)
    site.jobs.process(100)
    assert site.order() == sorted(range(len(priorities)), key=lambda n: -priorities[n])


@pytest.mark.parametrize("days", [100, 200, 300])
def test_a_delay_is_exact_across_daylight_saving(site, days):
    site.configure(timezone="Europe/Berlin", enable_utc=False)
    wait = timedelta(days=days)
    for result in (
        dispatch(Act.s("job"), delay=wait),
        Act.apply_async(["job"], countdown=wait.total_seconds()),
        dispatch(Act.s("job"), eta=datetime.now(UTC) + wait),
    ):
        job = site.jobs.get(result.id)
        assert abs(job.available_at - job.created_at - wait) < timedelta(seconds=1)


def test_publish_signals_see_the_plain_body_and_their_headers_last(site):
    seen = []

    def stamp(body, headers, **_):
        seen.append(body[0])
        headers["trace"] = "abc"

    signals.before_task_publish.connect(stamp)
    try:
        dispatch(Act.s("job", "raise", "ok"))
    finally:
        signals.before_task_publish.disconnect(stamp)
    site.until(lambda: site.jobs.process() and site.order("end"))
    assert seen == [("job", "raise", "ok")]
    assert [start["headers"] for start in site.starts()] == [{"trace": "abc"}] * 2


def test_topic_routes_reach_their_queue(site):
    site.app.conf.task_queues = [
        Queue("feeds", Exchange("news", "topic"), "feed.#"),
        Queue("celery"),
    ]
    result = dispatch(Act.s("job"), exchange="news", routing_key="feed.import")
    assert site.jobs.get(result.id).queue == "feeds"


def test_a_thread_with_no_current_app_uses_the_installed_one(site):
    def handler():
        dispatch(Act.s("class form"))
        dispatch(echo.s("shared") | echo.s())
        counts.append(celery_jobs.pending_count())

    counts = []
    thread = threading.Thread(target=handler)
    thread.start()
    thread.join()
    assert counts == [2]


@pytest.mark.parametrize(
    ("namespace", "name"),
    [
        (None, "task_always_eager"),
        (None, "CELERY_ALWAYS_EAGER"),
        ("SHOP", "SHOP_TASK_ALWAYS_EAGER"),
    ],
)
def test_eager_mode_is_noticed_under_each_spelling_and_when_switched(namespace, name):
    app, config = Celery(broker="memory://", set_as_current=False), SimpleNamespace(**{name: False})
    celery_jobs.install(app)
    app.config_from_object(config, namespace=namespace)
    assert not runtime_of(app).is_eager
    setattr(config, name, True)
    assert runtime_of(app).is_eager
