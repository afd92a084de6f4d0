"""Lets a worker connect to a Redis broker that is at `maxmemory`, so that it can drain it.

Such a Redis refuses every transaction, even one that only reads or deletes. kombu uses them to
declare a queue, to put a message that it has taken on record, and to acknowledge it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

#: Runs commands, each given as its length and its words. Like a transaction, a script is atomic,
#: but Redis refuses it only up to its first write.
_FORCE = """
redis.call('DEL', ARGV[3] .. ':nothing')
local replies, at = {}, 1
while at <= #ARGV do
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, at + ARGV[at]))
  at = at + ARGV[at] + 1
end
return replies
"""


def tolerate(connection: Any) -> None:
    """Call it before the connection is made. It changes no other connection."""
    if (transport := connection.transport).driver_type == "redis":
        transport.Channel = _extended(transport.Channel)


@cache
def _extended(base: Any) -> type:
    class QoS(base.QoS):  # type: ignore[misc]
        def restore_visible(self, *args: Any, **kwargs: Any) -> None:
            with _unless_full():  # kombu comes back to it every few seconds.
                super().restore_visible(*args, **kwargs)

    class Channel(base):  # type: ignore[misc]
        def _create_client(self, *args: Any, **kwargs: Any) -> Any:
            return _mixed(super()._create_client(*args, **kwargs), _Client)

        def _queue_bind(self, *binding: Any) -> None:
            with _unless_full():  # Only a queue that expires is refused, and kombu renews those.
                super()._queue_bind(*binding)

    Channel.QoS = QoS
    return Channel


class _Client:
    def pipeline(self, *args: Any, **kwargs: Any) -> Any:
        return _mixed(super().pipeline(*args, **kwargs), _Pipeline)  # type: ignore[misc]


class _Pipeline:
    def execute(self: Any, *args: Any, **kwargs: Any) -> Any:
        execute, commands = super().execute, self.command_stack  # type: ignore[misc]
        if self.watching:  # A script would not notice that a watched key has changed.
            return execute(*args, **kwargs)
        with _unless_full():
            return execute(*args, **kwargs)
        self.transaction = False
        words = [word for command, _ in commands for word in (len(command), *command)]
        self.eval(_FORCE, 0, *words)
        return execute()[0]


def _mixed(instance: Any, mixin: type) -> Any:
    base: Any = type(instance)
    instance.__class__ = _subclass(mixin, base)
    return instance


@cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


@contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "used memory > 'maxmemory'" not in str(error):
            raise
