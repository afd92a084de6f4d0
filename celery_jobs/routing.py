"""Finds the queues that an exchange and a routing key lead to."""

import json
import re
from collections.abc import Iterable
from typing import Any

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage import FullStorage, Storage

#: With quorum queues, Celery delays a task by sending it to this exchange, and puts the 28 bits of
#: its delay, each a word, in front of its routing key.
DELAY_EXCHANGE = "celery_delayed_27"
_DELAY_PREFIX = re.compile(r"^(?:[01]\.){28}")


def without_delay(routing_key: str) -> str:
    return _DELAY_PREFIX.sub("", routing_key)


def _topic_matches(binding_key: str, routing_key: str) -> bool:
    """As RabbitMQ does: `*` is one word, and `#` any number. kombu's pattern differs in both."""
    words = routing_key.split(".") if routing_key else []
    reached = {0}
    for part in binding_key.split(".") if binding_key else ():
        if part == "#":
            reached = set(range(min(reached, default=len(words) + 1), len(words) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(words) and part in ("*", words[n])}
    return len(words) in reached


def matches(kind: str, binding_key: str, routing_key: str) -> bool:
    if kind == "topic":
        return _topic_matches(binding_key, routing_key)
    return kind == "fanout" or binding_key == routing_key


def save_bindings(storage: FullStorage, bindings: Iterable[tuple[str, str, str, str]]) -> None:
    """So that a sender that knows only the exchange can reach the queue.

    Each is an exchange, its type, a routing key and a queue.
    """
    pairs = [(f"bindings:{exchange}", json.dumps(rest)) for exchange, *rest in sorted(bindings)]
    storage.add_members(pairs, None)


def destinations(
    exchange: Any, routing_key: str, declared: Iterable[Any] = (), storage: Storage | None = None
) -> list[str]:
    """Looks among the `declared` kombu queues, and the bindings that workers have saved.

    Broadcast queues are left out: each belongs to one worker, and lasts no longer than it.
    """
    name = getattr(exchange, "name", exchange)
    if not name:
        return [routing_key]
    if name == DELAY_EXCHANGE:  # It names no exchange: Celery binds it to that of each queue.
        key = without_delay(routing_key or "")
        return sorted({queue.name for queue in declared if queue.routing_key == key})
    bindings = [
        (bound.exchange.type, bound.routing_key or "", queue.name)
        for queue in declared
        for bound in (queue, *queue.bindings)
        if bound.exchange and bound.exchange.name == name
        if not (bound.exchange.type == "fanout" and queue.auto_delete)
    ]
    if isinstance(storage, FullStorage):
        bindings += map(json.loads, storage.members(f"bindings:{name}"))
    return sorted({queue for kind, key, queue in bindings if matches(kind, key, routing_key or "")})


def unroutable(exchange: Any, routing_key: str) -> ConfigurationError:
    return ConfigurationError(
        f"No lasting queue is bound to exchange {getattr(exchange, 'name', exchange)!r} with "
        f"routing key {routing_key!r}; add one to task_queues, or name the queue with queue=…"
    )
