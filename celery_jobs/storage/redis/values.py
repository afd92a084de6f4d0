"""Values, sets and published messages in Redis."""

from collections.abc import Iterator, Sequence

from celery_jobs.storage.paging import PAGE_ROWS
from celery_jobs.storage.records import (
    Value,
)
from celery_jobs.storage.redis.base import RedisBase, warn_of_dropped
from celery_jobs.storage.redis.encoding import (
    Payload,
    given,
    milliseconds,
    prefix_pattern,
)


class RedisValues(RedisBase):
    def _value(self, name: str) -> str:
        return f"{self._prefix}value:{name}"

    def get_values(self, names: Sequence[str]) -> list[bytes | None]:
        return list(self._server.run("MGET", *map(self._value, names))) if names else []

    def set_value(self, name: str, value: bytes, ttl: float | None) -> None:
        payload = Payload()
        self._send("set_values", {"values": payload.values([Value(name, value, ttl)])}, payload)

    def set_result(self, result: Value) -> bool:
        payload = Payload()
        values = payload.values([result._replace(data=result.data or b"", is_result=True)])
        return not self._send(
            "set_values", given(values=values, limits=self._result_limits()), payload
        )

    def delete_value(self, name: str) -> None:
        self._server.run("DEL", self._value(name))

    def set_ttl(self, names: Sequence[str], ttl: float | None) -> None:
        self._run("set_ttl", names=list(names), ttl=milliseconds(ttl))

    def scan_values(self, prefix: str) -> Iterator[tuple[str, bytes, float | None]]:
        run, start, cursor = self._server.run, self._value(""), None
        pattern = prefix_pattern(start + prefix)
        while cursor != b"0":
            cursor, keys = run(
                "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string"
            )
            for key in keys:
                ttl, value = run("PTTL", key), run("GET", key)
                if value is not None:
                    yield key.decode().removeprefix(start), value, ttl / 1000 if ttl >= 0 else None

    def add_members(
        self,
        pairs: Sequence[tuple[str, str]],
        ttl: float | None,
        results: Sequence[Value] = (),
        names: Sequence[str] = (),
    ) -> tuple[list[int], list[bytes | None]]:
        payload = Payload()
        request = {"pairs": pairs, "values": payload.values(results), "names": names}
        request |= given(ttl=milliseconds(ttl), limits=results and self._result_limits())
        dropped, sizes, found = self._send("add_members", request, payload)
        warn_of_dropped(dropped)
        return sizes, found

    def members(self, name: str) -> set[str]:
        return self._set(f"value:{name}")

    def publish(self, topic: str, message: bytes) -> None:
        payload = Payload()
        payload.blob(message)
        self._send("publish", {"topic": topic, "ttl": self.MESSAGE_SECONDS * 1000}, payload)

    def read_published(self, topic: str, cursor: str | None) -> tuple[str, list[bytes]]:
        last, messages = self._run("read_published", topic=topic, cursor=cursor, limit=PAGE_ROWS)
        return last.decode(), messages
