"""An argument arrives as it was sent, or as at a plain task; or else the dispatch raises."""

from itertools import count
from typing import Any

import pytest
from celery import signals
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kombu.exceptions import EncodeError

from celery_jobs import Job, WrongArguments
from tests.definition.values import fitting, mixed, portrait

pytestmark = pytest.mark.parametrize("serializer", ["json", "pickle", "msgpack"])
examples = settings(suppress_health_check=list(HealthCheck))
routes = st.sampled_from(["position", "keyword", "watched", "later step"])
numbers = count()
RAISED, FAILED = "the dispatch raised", "the job failed"


@pytest.fixture
def send(site, serializer):
    """Define a task with this annotation, send it the value, and return what it got."""
    accept = ["json", "pickle", "msgpack"]
    site.configure(task_serializer=serializer, accept_content=accept, result_backend=None)

    def start():
        pass

    first = site.app.task(shared=False)(start)

    def send(annotation, value, route, **options):
        got, seen = [], []

        def work(value):
            got.append(value)

        def watch(body, **_):
            seen.extend(body[0])

        work.__annotations__ = {"value": annotation}
        task = site.app.task(name=f"t{next(numbers)}", shared=False, **options)(work)
        if route == "watched":
            signals.before_task_publish.connect(watch, weak=False)
        try:
            if route == "later step":
                (first.s() | task.si(value)).delay()
            else:
                task.delay(value=value) if route == "keyword" else task.delay(value)
        except WrongArguments, EncodeError:
            return RAISED
        finally:
            signals.before_task_publish.disconnect(watch)
        site.jobs.process(queues=site.queue)
        assert route != "watched" or seen[0] is value
        return got or FAILED

    return send


@examples
@given(fitting, routes)
def test_a_typed_job_gets_a_value_that_fits_equal_and_of_its_own_class(send, pair, route):
    arrived = send(*pair, route, base=Job, typed=True)
    assert portrait(arrived, exact=False) == portrait([pair[1]], exact=False)


@examples
@given(mixed, routes)
def test_a_typed_job_gets_any_other_unchanged_or_as_a_plain_task_would_or_not_at_all(
    send, serializer, pair, route
):
    arrived = send(*pair, route, base=Job, typed=True)
    if arrived != RAISED and portrait(arrived, False) != portrait([pair[1]], False):
        assert pair[0] in (Any, "Unimported") or serializer == "pickle"
        assert portrait(arrived) == portrait(send(*pair, route))


@examples
@given(fitting | mixed, routes)
def test_base_job_gives_what_a_plain_task_gets_wherever_that_works(send, pair, route):
    plain, arrived = send(*pair, route), send(*pair, route, base=Job)
    if plain != RAISED:
        assert portrait(arrived) == portrait(plain)
    elif arrived != RAISED:
        assert portrait(arrived, exact=False) == portrait([pair[1]], exact=False)
