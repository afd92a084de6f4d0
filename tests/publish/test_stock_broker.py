"""Sending beside a stock broker: Jobs go to the storage, and plain tasks to the broker."""

import time
from datetime import UTC, datetime, timedelta
from itertools import product
from unittest.mock import patch

import pytest
import time_machine
from kombu import Connection, Exchange, Queue
from kombu.exceptions import EncodeError
from kombu.transport.native_delayed_delivery import calculate_routing_key
from sqlalchemy import create_engine

from celery_jobs import ConfigurationError, Job, dispatch, routing
from tests.support.servers import free_port
from tests.support.shop import Act, echo, plain
from tests.support.site import KEY_A


def test_a_job_is_stored_while_the_broker_is_down(site):
    site.configure(
        broker_url=f"amqp://127.0.0.1:{free_port()}//",
        jobs_database_url=f"sqlite:///{site.folder}/other.db",
    )
    dispatch(Act.s("plain"))
    dispatch(Act.s("by Celery's own send_task") | Act.si("next"), expires=60, delay=1)
    site.app.send_task("act", ["by name"])
    assert site.jobs.storage.count() == 3
    with pytest.raises(ConfigurationError, match="add one to task_queues"):
        dispatch(Act.s("lost"), exchange="elsewhere", routing_key="key")


def test_a_queue_object_needs_no_other_declaration(site):
    queue = Queue("feeds", Exchange("articles", "topic"), "feed")
    assert site.jobs.get(dispatch(Act.s("job"), queue=queue).id).queue == "feeds"


def test_quorum_queues_do_not_take_a_delayed_job_from_its_queue(rabbit):
    class Rebuild(Job):
        unique = True

        def handle(self): ...

    class Poll(Job):
        def handle(self, page):
            raise self.retry(args=[page + 1], countdown=60)

    rabbit.configure(
        task_default_queue_type="quorum",
        task_default_exchange_type="topic",
    )
    dispatch(Poll.s(1))
    assert rabbit.jobs.process() == 1
    dispatch(Act.s("delay"), delay=60)
    rabbit.app.send_task("act", ["eta"], eta=datetime.now(UTC) + timedelta(seconds=60))
    assert [dispatch(Rebuild.s(), delay=60).duplicate for _ in range(2)] == [False, True]
    with rabbit.jobs.batch() as batch:
        batch.add(Act.s("member"), delay=60)
    delayed = {"exchange": "celery_delayed_27", "routing_key": f"{'0.' * 28}{rabbit.queue}"}
    dispatch(Act.s("as a retry of one that came that way"), delay=60, **delayed)
    stored = [(job.queue, job.state) for job in rabbit.jobs.storage.pending()]
    assert stored == [(rabbit.queue, "scheduled")] * 6


@pytest.mark.parametrize("key", [None, KEY_A])
def test_a_plain_task_that_waits_for_a_commit_goes_to_the_broker(site, key):
    site.configure(broker_url="memory://", task_default_queue=site.folder.name, jobs_key=key)
    with create_engine("sqlite://").connect() as connection:
        for end in (connection.rollback, connection.commit):
            connection.begin()
            result = dispatch(echo.s(values := ["as sent"]), after_commit=connection)
            values.clear()
            with pytest.raises(EncodeError):
                dispatch(echo.s(object()), after_commit=connection)
            assert site.jobs.pending_count() == 0
            end()
    assert (site.jobs.pending_count(), site.jobs.storage.count()) == (1, 0)
    assert site.jobs.process() == 1
    assert result.get(timeout=5) == ["as sent"]


def test_the_wait_for_a_commit_counts_towards_a_plain_tasks_delay(site):
    site.configure(
        broker_url=f"amqp://127.0.0.1:{free_port()}//",
        task_default_queue_type="quorum",
        task_default_exchange_type="topic",
        result_backend=None,
    )
    with (
        time_machine.travel(time.time(), tick=False) as clock,
        patch("kombu.Producer.publish") as publish,
    ):
        connection = create_engine("sqlite://").connect()
        connection.begin()
        dispatch(echo.s(), delay=60.5, after_commit=connection)
        clock.shift(45)
        connection.commit()
    assert publish.call_args.kwargs["routing_key"] == calculate_routing_key(15, "celery")


def test_the_brokers_queues_are_read_from_the_next_failover_url(rabbit):
    plain.delay("task")
    rabbit.configure(broker_url=f"amqp://127.0.0.1:{free_port()}//;{rabbit.settings['broker_url']}")
    rabbit.until(lambda: rabbit.jobs.pending_count() == 1)


def test_a_refusal_is_no_outage(rabbit):
    url = rabbit.settings["broker_url"]
    for wrong in (url.replace("@", "hunter2@"), f"{url.removesuffix('/')}nowhere"):
        with pytest.raises(ConfigurationError, match="RabbitMQ refuses") as caught:
            rabbit.configure(broker_url=wrong).jobs.pending_count()
        assert "hunter2" not in str(caught.value)


def test_topics_match_as_rabbitmqs_do(rabbitmq_url, unique):
    def keys(*words):
        return [".".join(one) for n in range(4) for one in product(words, repeat=n)]

    with Connection(rabbitmq_url, transport_options={"confirm_publish": True}) as connection:
        exchange, channel = Exchange(unique, "topic", auto_delete=True), connection.default_channel
        queues = [Queue(f"{unique} {key}", exchange, key, exclusive=True) for key in keys(*"a*#")]
        for queue in queues:
            queue(channel).declare()
        for key in keys(*"ab"):
            connection.Producer(channel).publish("", exchange=exchange, routing_key=key)
            reached = sorted(queue.name for queue in queues if channel.queue_purge(queue.name))
            assert routing.destinations(exchange, key, queues) == reached, key
