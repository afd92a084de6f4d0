"""Sending to a RabbitMQ that has limits, logins and routing rules of its own."""

from itertools import product

import pytest
from kombu import Connection, Exchange, Queue
from kombu.exceptions import EncodeError

from celery_jobs import ConfigurationError, dispatch, routing
from tests.support.servers import free_port
from tests.support.shop import Act


def test_a_dispatch_goes_on_to_the_next_failover_url(rabbit):
    rabbit.configure(broker_url=f"amqp://127.0.0.1:{free_port()}//;{rabbit.settings['broker_url']}")
    dispatch(Act.s("job"))
    assert (rabbit.jobs.pending_count(), rabbit.jobs.storage.count()) == (1, 0)


def test_a_large_job_does_not_depend_on_the_brokers_limits(rabbit):
    dispatch(Act.s("body", data="x" * 200_000))
    dispatch(Act.s("header"), headers={"large": "x" * 200_000})
    assert rabbit.jobs.storage.count() == 2


def test_a_refusal_is_no_outage(rabbit):
    url = rabbit.settings["broker_url"]
    dispatch(Act.s("declares the queue"))
    with pytest.raises(EncodeError, match="255 bytes"):
        dispatch(Act.s("job"), task_id="\u8ba2" * 100)
    for settings in (
        {"task_queue_max_priority": 10},
        {"broker_url": url.replace("@", "hunter2@")},
        {"broker_url": f"{url.removesuffix('/')}nowhere"},
    ):
        with pytest.raises(ConfigurationError, match="RabbitMQ refuses") as caught:
            rabbit.other_app(**settings).tasks["act"].delay("job")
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
