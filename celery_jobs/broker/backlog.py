"""The messages that wait in a stock broker, as far as it can tell."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

from kombu.utils import json

from celery_jobs.broker.connection import timed_connection
from celery_jobs.message import Message
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import Record
from celery_jobs.storage.paging import PAGE_ROWS


def counts(runtime: Runtime, queues: Iterable[str]) -> dict[str, int]:
    """Count each queue's messages, but for delayed tasks that a worker holds in its memory."""
    found = {}
    with timed_connection(runtime) as connection:
        for queue in queues:
            try:
                with connection.channel() as channel:
                    # Under a key prefix, kombu's passive declaration looks for the wrong key.
                    passive = runtime.broker is not Broker.REDIS
                    found[queue] = int(channel.queue_declare(queue, passive=passive).message_count)
            except connection.channel_errors as error:
                if "NOT_FOUND" not in str(error):
                    raise
    return found


def held_by_workers(runtime: Runtime) -> int:
    """Count the tasks that workers hold unstarted, from those that answer within a second."""
    ask = runtime.app.control.inspect()
    return sum(
        len(tasks) for by in (ask.scheduled(), ask.reserved()) for tasks in (by or {}).values()
    )


def records(runtime: Runtime, queues: Iterable[str]) -> Iterator[Record]:
    """List the messages in the broker's order. It keeps no times, so theirs are the epoch."""
    with timed_connection(runtime) as connection:
        channel = connection.default_channel
        read = _from_redis if runtime.broker is Broker.REDIS else _from_memory
        for queue in queues:
            for message in read(channel, queue):
                job = _message_of(message).job(queue, 0, runtime.app)
                yield job.as_record(0)._replace(available_at=0)


def _from_memory(channel: Any, queue: str) -> Iterable[Any]:
    return list(channel.queues[queue].queue) if queue in channel.queues else ()


def _from_redis(channel: Any, queue: str) -> Iterator[Any]:
    with channel.conn_or_acquire() as client:
        for priority in channel.priority_steps:
            # kombu's client adds its prefix to some commands only, and LRANGE is not among them.
            key = channel._q_for_pri(queue, priority)
            key = (
                key
                if "LRANGE" in getattr(client, "PREFIXED_SIMPLE_COMMANDS", ())
                else channel.global_keyprefix + key
            )
            end = -1
            while page := client.lrange(key, end - PAGE_ROWS + 1, end):
                for text in reversed(page):
                    try:
                        yield json.loads(text)
                    except ValueError:
                        yield {"body": text}
                end -= PAGE_ROWS


def _message_of(message: dict[str, Any]) -> Message:
    properties, body = message.get("properties") or {}, message.get("body") or b""
    if properties.get("body_encoding") == "base64":
        body = base64.b64decode(body)
    kind, encoding = message.get("content-type"), message.get("content-encoding")
    return Message(
        kind,
        encoding,
        message.get("headers") or {},
        {},
        body.encode() if isinstance(body, str) else body,
    )
