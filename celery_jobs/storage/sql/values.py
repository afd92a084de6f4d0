"""The part of a SQL storage that holds no jobs: values, sets and published messages."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from celery_jobs.storage.full import FullStorage
from celery_jobs.storage.paging import PAGE_ROWS
from celery_jobs.storage.records import Value
from celery_jobs.storage.sql.queries import Statement, Written

#: For each value that is written, up to this many expired ones are deleted.
EXPIRED_PER_WRITE = 10


def value_statements(values: Sequence[Value]) -> list[Statement]:
    """Write the values and delete some expired ones, so that no clean-up job is needed."""
    statements = [
        ("delete_value" if value.data is None else "set_value", value._asdict()) for value in values
    ]
    if values:
        statements.append(("expire", {"limit": EXPIRED_PER_WRITE * len(values)}))
    return statements


class SQLValues(FullStorage):
    @abstractmethod
    def _query(self, statements: Sequence[Statement]) -> list[list[Any]]:
        """Run statements that only read."""

    @abstractmethod
    def _write(
        self,
        statements: Sequence[Statement],
        *,
        durable: bool = False,
        notify: Iterable[str] = (),
        brief_wait: bool = False,
    ) -> list[Written]:
        """Run the statements in one transaction, then notify the watchers of these topics.

        With `brief_wait`, a locked row raises `Contention` well before the timeout.
        """

    def _read(self, query: str, **values: Any) -> list[Any]:
        [rows] = self._query([(query, values)])
        return rows

    def _read_one(self, query: str, **values: Any) -> Any:
        [(value,)] = self._read(query, **values)
        return value

    def get_values(self, names: Sequence[str]) -> list[bytes | None]:
        found: dict[str, bytes] = dict(self._read("get_values", names=list(names)))
        return [found.get(name) for name in names]

    def set_value(self, name: str, value: bytes, ttl: float | None) -> None:
        self._write(value_statements([Value(name, value, ttl)]))

    def delete_value(self, name: str) -> None:
        self._write([("delete_value", {"name": name})])

    def set_ttl(self, names: Sequence[str], ttl: float | None) -> None:
        self._write([("set_ttl", {"name": name, "ttl": ttl}) for name in sorted(names)])

    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        start = prefix
        while page := self._read("values_page", start=start, limit=100):
            for name, value, ttl in page:
                if not name.startswith(prefix):
                    return
                yield name, value, ttl
            start = f"{name}\x01"  # The first name that could follow it.

    def members(self, name: str) -> set[str]:
        return {member for (member,) in self._read("members", name=name)}

    def publish(self, topic: str, message: bytes) -> None:
        values = {"topic": topic, "message": message, "ttl": self.MESSAGE_SECONDS}
        self._write([("expire_messages", values), ("publish", values)], notify=[topic])

    def read_published(self, topic: str, cursor: str | None) -> tuple[str, list[bytes]]:
        if cursor is None:
            [(key, expires_at)] = self._read("last_message") or [(0, 0.0)]
            return f"{key}:{expires_at!r}", []
        key, _, expires_at = cursor.partition(":")
        rows = self._read(
            "read_messages",
            topic=topic,
            key=int(key),
            expires_at=float(expires_at),
            limit=PAGE_ROWS,
        )
        if rows:
            key, expires_at, _ = rows[-1]
            cursor = f"{key}:{expires_at!r}"
        return cursor, [message for _, _, message in rows]
