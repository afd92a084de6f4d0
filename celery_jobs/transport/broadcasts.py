"""Control messages and events. Each is published once, under the name of its exchange, and every
connection matches it against its own bindings."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from celery_jobs import routing
from celery_jobs.errors import UnreadableMessage
from celery_jobs.message import Message
from celery_jobs.storage import FullStorage


class Subscriptions:
    def __init__(self, storage: FullStorage) -> None:
        self._storage = storage
        #: By queue, and then by exchange: its bindings, as (exchange type, routing key).
        self._bindings: defaultdict[str, dict[str, set[tuple[str, str]]]] = defaultdict(dict)
        self._cursors: dict[tuple[str, str], str | None] = {}

    def add(self, queue: str, exchange: str, kind: str, key: str, *, from_now: bool) -> None:
        """Without `from_now`, which takes a round trip, messages count from the first `read`."""
        if exchange not in self._bindings[queue]:
            end = self._storage.read_published(exchange, None)[0] if from_now else None
            self._cursors[queue, exchange] = end
        self._bindings[queue].setdefault(exchange, set()).add((kind, key))

    def remove(self, queue: str) -> None:
        for exchange in self._bindings.pop(queue, {}):
            del self._cursors[queue, exchange]

    def read(self, queue: str, exchanges: set[str] | None) -> Iterator[Message | None]:
        """The next messages of these exchanges, or of all. One that is not bound gives None."""
        for exchange, bindings in list(self._bindings.get(queue, {}).items()):
            if exchanges is None or exchange in exchanges:
                cursor = self._cursors[queue, exchange]
                self._cursors[queue, exchange], found = self._storage.read_published(
                    exchange, cursor
                )
                yield from (_if_bound(data, bindings) for data in found)


def _if_bound(data: bytes, bindings: set[tuple[str, str]]) -> Message | None:
    with suppress(UnreadableMessage):
        message = Message.unpack(data)
        sent = message.properties["delivery_info"]["routing_key"] or ""
        if any(routing.matches(kind, key, sent) for kind, key in bindings):
            return message
    return None
