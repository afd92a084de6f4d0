"""The part of a SQL storage that holds ended jobs."""

from collections.abc import Sequence

from celery_jobs.storage.records import BLOCK_BYTES, HistoryEntry, StoredEntry
from celery_jobs.storage.sql.values import SQLValues

_LAST_POSITION = 2**63 - 1


class SQLHistory(SQLValues):
    """Each dialect has its own form of the statement add_history."""

    def add_history(self, entries: Sequence[HistoryEntry]) -> None:
        self._write([("add_history", {"entries": entries})])

    def history_page(self, id: str | None, before: float, limit: int) -> list[StoredEntry]:
        query = "history_page" if id is None else "history_of_id"
        rows = self._read(query, id=id, before=min(before, _LAST_POSITION), limit=limit)
        return list(map(StoredEntry._make, rows))

    def count_history(self) -> int:
        return int(self._read_one("count_history"))

    def trim_history(self, room: int, seconds: float, limit: int) -> int:
        values = {"blocks": room // BLOCK_BYTES, "seconds": seconds, "limit": limit}
        [(deleted, _)] = self._write([("trim_history", values)])
        return deleted

    def rewrite_history(self, entries: Sequence[StoredEntry]) -> int:
        results = self._write(
            [("rewrite_history", one._asdict()) for one in sorted(entries)], durable=True
        )
        self.erase_deleted()
        return sum(result.changed for result in results)
