"""Counts that many workers change at once, and decisions that depend on them."""

from functools import cached_property
from typing import Any

from celery_jobs.storage.counters import Bound, Increment, weighted_sum


class Counts:
    """One transaction's view of a stored object of counts.

    The write does not need the object to be as it was read. It needs only that each question that
    was asked of it still has the same answer, such as "are any members left?".
    """

    def __init__(self, name: str, stored: dict[str, Any] | None) -> None:
        self.name, self._stored = name, stored or {}
        #: The object's time to live, if this transaction changes it.
        self.ttl: float | None = None
        self._amounts: dict[str, float] = {}
        self._fields: dict[str, Any] = {}
        self._bounds: dict[tuple[tuple[str, int], ...], Bound] = {}

    @cached_property
    def exists(self) -> bool:
        """Whether it has a `created_at`. Adding to one that has expired would bring it back."""
        return self.is_positive(created_at=1)

    def add(self, field: str, amount: float = 1) -> None:
        changed = self._fields if field in self._fields else self._amounts
        changed[field] = changed.get(field, 0) + amount

    def set(self, **fields: Any) -> None:
        self._fields |= fields
        for field in fields:
            self._amounts.pop(field, None)

    def peek(self, field: str) -> Any:
        """Read a field that is never added to. It may change before the write."""
        return self._fields.get(field, self._stored.get(field))

    def get(self, field: str) -> float:
        """Read a count. The write is refused if another has changed it."""
        weights, stored, own = self._split({field: 1})
        self._require(weights, stored, stored)
        return stored + own

    def is_positive(self, **weights: int) -> bool:
        """Whether this weighted sum of fields is 1 or more. The write depends on the answer."""
        shared, stored, own = self._split(weights)
        if stored + own >= 1:
            self._require(shared, 1 - own, None)
            return True
        self._require(shared, None, -own)
        return False

    def _split(self, weights: dict[str, int]) -> tuple[dict[str, int], float, float]:
        """The weights of the fields that others can affect, their sum, and this write's part."""
        shared = {field: weights[field] for field in weights if field not in self._fields}
        own = weighted_sum(self._amounts, weights) + weighted_sum(self._fields, weights)
        return shared, weighted_sum(self._stored, shared), own

    def _require(self, weights: dict[str, int], low: float | None, high: float | None) -> None:
        if weights:
            key = tuple(weights.items())
            known = self._bounds.get(key) or Bound(self.name, weights)
            self._bounds[key] = known._replace(
                at_least=max((n for n in (known.at_least, low) if n is not None), default=None),
                at_most=min((n for n in (known.at_most, high) if n is not None), default=None),
            )

    @property
    def bounds(self) -> list[Bound]:
        return list(self._bounds.values())

    @property
    def increments(self) -> list[Increment]:
        changed = self._amounts or self._fields
        return [Increment(self.name, self._amounts, self._fields, self.ttl)] if changed else []
