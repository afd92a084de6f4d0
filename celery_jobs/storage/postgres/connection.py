"""A PostgreSQL connection that gives up on a server that has gone silent."""

import math
import select
import sys
import time
from collections.abc import Generator
from typing import Any

import psycopg
from psycopg.waiting import Wait

from celery_jobs.errors import QueueUnavailable
from celery_jobs.storage.base import Watcher

#: A connection that was used more recently than this is taken to be alive.
FRESH_SECONDS = 0.05
#: The end of a request can sit in the network's buffers, where its progress cannot be seen.
BUFFERED_BYTES, SLOW_BYTES_PER_SECOND = 8_000_000, 2_000_000


class Connection(psycopg.Connection[Any]):
    """`statement_timeout` is the server's to enforce, and does nothing when the server hangs."""

    #: Whenever bytes move, the deadline is put off to `timeout` seconds later.
    deadline = timeout = math.inf
    request_bytes = 0
    last_used = 0.0
    #: False from when work begins until it is known to have left the connection fit for more.
    is_reusable = False
    #: False behind a pooler, which may give each transaction another of the server's sessions.
    is_direct = False

    def find_out_if_direct(self) -> None:
        [(pid,)] = self.execute("SELECT pg_backend_pid()").fetchall()
        if pid == self.info.backend_pid:  # A pooler makes up the process id.
            self.is_direct, self.prepare_threshold = True, sys.maxsize

    def call(self, statement: str, values: dict[str, Any]) -> list[Any]:
        """For a busy statement. A cursor that has run it before has less to work out."""
        cursors = vars(self).setdefault("cursors", {})
        cursor = cursors.get(statement) or cursors.setdefault(statement, self.cursor(binary=True))
        # Preparing is a request of its own, which must not get a large one's allowance of time.
        prepare = self.is_direct and self.request_bytes < SLOW_BYTES_PER_SECOND / 10
        return cursor.execute(statement, values, prepare=prepare).fetchall()  # type: ignore[no-any-return]

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def _until_deadline(self, steps: Any) -> Generator[Any, Any, Any]:
        in_transit = min(self.request_bytes, BUFFERED_BYTES) / SLOW_BYTES_PER_SECOND
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted  # psycopg resumes this ten times a second, ready or not.
                if ready:
                    self.deadline = time.monotonic() + self.timeout
                elif time.monotonic() > self.deadline + (in_transit if wanted == Wait.R else 0):
                    raise psycopg.OperationalError("no answer in time")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def has_hung_up(self) -> bool:
        """Finding out before a write is safe. Repeating the write afterwards would not be."""
        if time.monotonic() - self.last_used < FRESH_SECONDS:
            return False
        if not hasattr(select, "poll"):
            readable, _, _ = select.select([self], [], [], 0)
            return bool(readable)
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class Listener(Watcher):
    is_remote = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return self._connection.fileno()

    def drain(self) -> set[str]:
        server = self._connection.pgconn
        try:
            server.consume_input()
        except psycopg.OperationalError as error:
            raise QueueUnavailable(f"PostgreSQL has hung up: {error}") from error
        return {notification.extra.decode() for notification in iter(server.notifies, None)}

    def close(self) -> None:
        self._connection.close()
