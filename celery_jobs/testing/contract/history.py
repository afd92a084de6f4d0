"""What a `FullStorage` must do with ended jobs."""

from celery_jobs.storage import Change, Claim, FullStorage, HistoryEntry, Outcome
from celery_jobs.storage.records import BLOCK_BYTES
from celery_jobs.testing.helpers import claim, job

ROOM = 2**20


def _entries(*labels: object, id: str | None = None, room: int = ROOM) -> list[HistoryEntry]:
    return [HistoryEntry(id or str(label), str(label).encode(), room) for label in labels]


def _labels(storage: FullStorage, id: str | None = None) -> list[str]:
    return [entry.data.decode() for entry in storage.history(id)]


class HistoryContract:
    def test_an_entry_is_stored_once_and_only_under_its_claim(self, storage: FullStorage) -> None:
        storage.push([job("a"), job("stale"), job("b")])
        a, stale, b = (one.claim for one in claim(storage))
        claims = a, Claim(stale.key, "other"), b
        *first, last = (
            Outcome(one, "complete", entry=entry)
            for one, entry in zip(claims, _entries("a", "stale", "b"), strict=True)
        )
        for _ in range(2):
            storage.finish(first)
            storage.commit(Change(outcomes=[last]))
        assert (_labels(storage), storage.count_history()) == (["b", "a"], 2)

    def test_history_is_newest_first_also_for_one_id(self, storage: FullStorage) -> None:
        storage.add_history(_entries(*range(100), id="same id"))
        storage.add_history(_entries("\n\0 other", id="same") + _entries(100, id="same id"))
        assert _labels(storage, "same id") == list(map(str, reversed(range(101))))
        assert (_labels(storage, "same"), _labels(storage, "none")) == (["\n\0 other"], [])
        assert _labels(storage) == ["100", "\n\0 other", *map(str, reversed(range(100)))]

    def test_each_write_keeps_history_within_its_room(self, storage: FullStorage) -> None:
        for first in range(0, 30, 3):
            storage.add_history(_entries(*range(first, first + 3), room=5 * BLOCK_BYTES))
        assert _labels(storage) == ["29", "28", "27", "26", "25"]
        assert (_labels(storage, "24"), _labels(storage, "25")) == ([], ["25"])
        storage.add_history([HistoryEntry("large", b"x" * 2 * BLOCK_BYTES, 5 * BLOCK_BYTES)])
        assert _labels(storage)[1:] == ["29", "28"]

    def test_history_is_trimmed_by_size_and_by_age(self, storage: FullStorage) -> None:
        storage.add_history(_entries(*range(10)))
        assert storage.trim_history(ROOM, 60, 100) == 0
        assert [storage.trim_history(4 * BLOCK_BYTES, 60, 4) for _ in range(3)] == [4, 2, 0]
        assert _labels(storage) == ["9", "8", "7", "6"]
        assert (storage.trim_history(ROOM, 0, 100), _labels(storage, "9")) == (4, [])

    def test_a_rewritten_entry_keeps_its_place(self, storage: FullStorage) -> None:
        storage.add_history(_entries("a", "b", "c", id="id"))
        _, b, a = storage.history()
        storage.trim_history(2 * BLOCK_BYTES, 60, 100)
        assert storage.rewrite_history([a._replace(data=b"A"), b._replace(data=b"B")]) == 1
        assert _labels(storage) == _labels(storage, "id") == ["c", "B"]
