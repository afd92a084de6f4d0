"""A job is stored the same, and the publish signals see the same, however it was sent."""

import copy
import pickle
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from celery import Celery, Task, shared_task, signals
from celery.events.dispatcher import EventDispatcher
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine

from celery_jobs import Job, dispatch, dispatch_many
from celery_jobs.encryption import serializer
from celery_jobs.execution.attempt import Attempt
from celery_jobs.message import Message
from celery_jobs.publish.producer import TaskProducer
from celery_jobs.runtime import runtime_of
from tests.support.shop import Act, add, echo
from tests.support.site import KEY_A

LATER = datetime(2100, 1, 1, tzinfo=UTC)
text = st.text("aé\n\ud800", max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | text | st.just(LATER),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.fixed_dictionaries({"k": inner})
    ),
    max_leaves=4,
)
options = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(-100, 100),
        "queue": st.just("mail"),
        "eta": st.just(LATER),
        "headers": st.dictionaries(st.sampled_from(["trace", "_schema_name", "shadow"]), values),
    },
)


@shared_task(bind=True)
def parent(self, send):
    send()
    return len(self.request.children)


class Debounced(Job):
    debounce = 30

    def handle(self): ...


@contextmanager
def connected(signal, receiver):
    signal.connect(receiver)
    try:
        yield
    finally:
        signal.disconnect(receiver)


def through_celery():
    """Patch `send_task`, as Sentry does."""
    return mock.patch.object(Celery, "send_task", autospec=True, side_effect=Celery.send_task)


def pushed_by(site, send):
    with mock.patch.object(site.jobs.storage, "push") as push:
        send()
    return [job for call in push.call_args_list for job in call.args[0]]


def opened(site, job):
    """All that is stored, but for the encryption's random parts and the exact delay."""
    message = Message.unpack(job.message)
    content = message.body
    if keyring := runtime_of(site.app).settings.keyring:
        label, content = serializer.unwrap(message.body, keyring, None)
        content = (
            label.compression,
            Message.unpack(b'[1,"","",%b,{}]' % label.context.encode()),
            content,
        )
    is_short = job.message.partition(b"\n")[0].endswith(b'"]')
    return (
        job._replace(message=None, delay=job.delay // 1e6),
        message._replace(body=content),
        is_short,
    )


SET_UPS = {
    "encrypted": {"jobs_key": KEY_A},
    "in clear": {"jobs_key": None, "task_repr_maxlevels": 1},
    "routed": {
        "jobs_key": None,
        "task_routes": {"act": {"queue": "acts", "priority": 4}},
        "task_compression": "zlib",
        "task_inherit_parent_priority": True,
    },
    "inherited": {"task_inherit_parent_priority": True, "task_send_sent_event": True},
}


@pytest.fixture(params=SET_UPS)
def set_up(site, request):
    return site.configure(**SET_UPS[request.param])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(value=values, options=options, inside=st.booleans())
def test_a_job_is_stored_the_same_however_it_was_sent(set_up, value, options, inside):
    site, call = set_up, (("job",), {"data": value})

    def stored(send, *surroundings):
        def send_from_task():
            trail = parent.apply([send], task_id="parent", priority=7, throw=True).get()
            assert trail == 1

        with ExitStack() as stack:
            for one in surroundings:
                stack.enter_context(one)
            publish = stack.enter_context(mock.patch.object(EventDispatcher, "publish"))
            [job] = pushed_by(site, send_from_task if inside else send)
        return opened(site, job), [event.args[:2] for event in publish.call_args_list]

    def apply_async():
        Act.apply_async(*call, "same", **options)

    def look(**_):
        pass

    signature = Act.signature(*call, task_id="same")
    with through_celery() as send_task:
        expected = stored(apply_async)
    assert send_task.call_count == 1
    assert stored(apply_async) == expected
    assert stored(lambda: dispatch(signature, **options)) == expected
    assert stored(lambda: dispatch_many([signature], **options)) == expected
    assert stored(apply_async, connected(signals.before_task_publish, look)) == expected
    assert stored(apply_async, connected(signals.after_task_publish, look)) == expected


def test_a_chains_next_step_is_stored_the_same_without_celerys_send_task(set_up):
    steps = Act.si("first", data=LATER) | Act.s().set(queue="mail") | add.s(2)

    def follow_ups():
        frozen = pickle.loads(saved)
        frozen.apply_async(priority=3)
        with mock.patch.object(Attempt, "add_follow_up") as add_follow_up:
            assert set_up.jobs.process(1) == 1
        return [opened(set_up, call.args[0]) for call in add_follow_up.call_args_list]

    for n, step in enumerate(steps.tasks):
        step.freeze(f"step {n}")
    saved = pickle.dumps(steps)
    with through_celery() as send_task:
        expected = follow_ups()
    assert (len(expected), send_task.call_count) == (1, 2)
    spy = mock.patch.object(
        TaskProducer, "publish", autospec=True, side_effect=TaskProducer.publish
    )
    with spy as publish:
        assert follow_ups() == expected
    assert publish.call_count <= 1, "Only the chain's first step may go through Celery"


def test_task_repr_maxlevels_applies(site):
    site.configure(jobs_key=None, task_repr_maxlevels=1)
    [job] = pushed_by(site, lambda: Act.delay([["deep"]]))
    assert "deep" not in Message.unpack(job.message).headers["argsrepr"]


@pytest.mark.parametrize("options", [{}, {"queue": "mail", "headers": {"a": 1}, "eta": LATER}])
def test_receivers_see_and_change_what_they_do_under_celery(set_up, options):
    site, seen = set_up, []

    def note(signal, **arguments):
        arguments.get("headers", {}).pop("compression", None)
        seen.append((signal.name, copy.deepcopy(arguments)))

    def change(headers, properties, body, **_):
        headers["trace"], headers["timelimit"][0], properties["priority"] = "abc", 9, 3
        body[1]["data"], properties["app_id"] = "changed", "shop"

    def send():
        seen.clear()
        [job] = pushed_by(site, lambda: Act.apply_async(["job"], {"data": 1}, "same", **options))
        return opened(site, job), list(seen)

    unchanged = send()
    with ExitStack() as stack:
        for signal in (signals.before_task_publish, signals.after_task_publish, signals.task_sent):
            stack.enter_context(connected(signal, note))
        stack.enter_context(connected(signals.before_task_publish, change))
        vars(site.app.amqp).pop("send_task_message", None)  # It keeps old lists of receivers.
        with mock.patch.object(site.app.amqp, "send_task_message", None):  # It is not needed.
            ours = send()
        with through_celery():
            celerys = send()
    assert ours == celerys
    (job, message, _), signalled = ours
    assert (job.priority, message.headers["trace"], len(signalled)) == (3, "abc", 3)
    assert send() == unchanged


def test_a_patched_apply_async_is_called(site):
    dispatch(Act.s("makes the template"))
    with mock.patch.object(Task, "apply_async", return_value=None) as apply_async:
        result = dispatch(Act.s("job"))
    assert apply_async.call_args.args[2] == result.id
    assert site.jobs.pending_count() == 1


def test_the_result_is_like_any_other(site):
    result, usual = dispatch(Act.s("job")), site.app.AsyncResult("usual")
    result.parent = usual
    assert not hasattr(result, "unknown")
    assert vars(usual).keys() <= vars(result).keys()
    assert (result.parent, result.duplicate, result.on_ready.ready) == (usual, False, False)
    assert (result.backend, result.ignored) == (site.app.backend, False)
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("task", [Act, echo])
def test_the_scope_is_short_text_from_the_scope_headers(site, task):
    def scope(**headers):
        return pushed_by(site, lambda: dispatch(task.s("job"), headers=headers))[0].scope

    assert (scope(), scope(_schema_name=None), scope(other="a")) == ("", "", "")
    assert scope(_schema_name="acme") == "_schema_name=acme"
    odd = {scope(_schema_name=name) for name in ("a" * 999, "b" * 999, "\0")}
    assert len(odd) == 3
    assert all(one.isprintable() and len(one) < 256 for one in odd)


@pytest.mark.parametrize("buffer", ["generator", "batch", "commit"])
def test_time_in_a_buffer_counts_towards_a_delay(site, buffer, monkeypatch):
    monkeypatch.setattr("celery_jobs.publish.buffer.CHUNK_JOBS", 2)
    pause, results = 0.3, []
    # Setting up the app and the tables can take as long as the pause.
    dispatch(Act.s("first"), delay=600)

    def signatures():
        time.sleep(pause)
        began.append(datetime.now(UTC))
        yield Act.s("delay").set(countdown=60)
        yield Act.s("eta").set(eta=began[0] + timedelta(seconds=60))
        yield Act.s("overdue").set(countdown=0.1)
        yield Debounced.s()
        time.sleep(pause)

    began = []
    if buffer == "generator":
        results = dispatch_many(signatures())
    elif buffer == "batch":
        with site.jobs.batch() as batch:
            results = [batch.add(one) for one in signatures()]
    else:
        with create_engine("sqlite://").begin() as connection:
            results = [dispatch(one, after_commit=connection) for one in signatures()]
    delay, eta, overdue, debounced = (site.jobs.get(result.id) for result in results)
    assert 60 <= (eta.available_at - began[0]).total_seconds() + 0.01 < 60 + pause
    assert 60 <= (delay.available_at - began[0]).total_seconds() + 0.01 < 60 + pause
    assert overdue.available_at <= overdue.created_at
    assert (debounced.available_at - debounced.created_at).total_seconds() == pytest.approx(
        30, 1e-3
    )
    assert site.jobs.process() == 1
