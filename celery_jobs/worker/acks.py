"""Acknowledges many of RabbitMQ's messages in one frame, where that covers no other."""

from collections.abc import Sequence
from typing import Any

#: They are kept in memory, payloads and all.
MAX_TRACKED = 200


class Acks:
    """A channel numbers its messages from 1. An acknowledgement can cover all up to a number."""

    def __init__(self) -> None:
        #: No message up to this number is still open.
        self._settled = 0
        #: None once some message has stayed open for long, as one with an eta does.
        self._open: dict[int, Any] | None = {}

    def note(self, message: Any) -> None:
        if self._open is None:
            return
        self._open[message.delivery_tag] = message
        self._advance(self._open)
        if len(self._open) > MAX_TRACKED:
            self._open = None

    def _advance(self, tracked: dict[int, Any]) -> None:
        while (first := tracked.get(self._settled + 1)) and first.acknowledged:
            self._settled += 1
            del tracked[self._settled]

    def send(self, messages: Sequence[Any]) -> None:
        if tracked := self._open:
            self._advance(tracked)
            tags = range(self._settled + 1, self._settled + 1 + len(messages))
            if messages and list(map(tracked.get, tags)) == list(messages):
                messages[-1].ack(multiple=True)
                self._settled = tags[-1]
                for tag in tags:
                    del tracked[tag]
                return
        for message in messages:
            message.ack()
