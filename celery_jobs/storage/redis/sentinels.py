"""Asks the Sentinels about the master and its replicas.

redis-py's own look-ups share a locked pool, which a signal handler's exception can leave locked.
"""

from collections.abc import Callable
from typing import Any, Protocol

from celery_jobs.errors import ConfigurationError, QueueUnavailable


class SentinelConnection(Protocol):
    def open(self) -> None: ...

    def run(self, command: tuple[str, ...]) -> Any: ...

    def close(self) -> None: ...


class Sentinels:
    """For one thread at a time."""

    def __init__(self, connections: list[SentinelConnection], name: str, min_others: int) -> None:
        self._connections, self._name, self._min_others = connections, name, min_others

    def master(self) -> tuple[str, int]:
        """The address to connect to, from the first Sentinel that sees the master as up."""

        def read(reply: list[bytes]) -> tuple[str, int] | None:
            master = _fields(reply)
            if _is_up(master) and int(master[b"num-other-sentinels"]) >= self._min_others:
                return master[b"ip"].decode(), int(master[b"port"])
            return None

        return self._ask("MASTER", read)

    def elected_master(self) -> tuple[str, int]:
        """Unlike `master`, this changes before every replica follows the new master."""
        return self._ask(
            "GET-MASTER-ADDR-BY-NAME", lambda reply: reply and (reply[0].decode(), int(reply[1]))
        )

    def count_replicas(self) -> int:
        """How many are up, or 0 if no Sentinel answers."""
        try:
            return self._ask("SLAVES", lambda reply: sum(map(_is_up, map(_fields, reply))))
        except QueueUnavailable:
            return 0

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _ask[T](self, question: str, read: Callable[[Any], T | None]) -> T:
        errors = ""
        for connection in self._connections:
            try:
                connection.open()
                answer = read(connection.run(("SENTINEL", question, self._name)))
            except (QueueUnavailable, ConfigurationError) as error:
                errors += f"; {error}"
                continue
            if answer is not None:
                others = [one for one in self._connections if one is not connection]
                self._connections = [connection, *others]
                return answer
        raise QueueUnavailable(f"Redis is unavailable: no master found for {self._name!r}{errors}")


def _fields(reply: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


def _is_up(server: dict[bytes, bytes]) -> bool:
    return {b"s_down", b"o_down"}.isdisjoint(server[b"flags"].split(b","))
