"""Operations on stored JSON values that the storage applies atomically, as part of a `Change`.

They need no compare-and-set, so any number of workers can use one value at once. The values keep
the formats of schema 1, whose workers change them by compare-and-set and may run beside these:

- counts: an object whose fields are numbers, or lists of numbers, among others;
- a window: `[[when these places become free, how many], …]`, oldest first;
- a semaphore: `{"holders": [[job key, token], …], "lines": [[wait queue, queue], …]}`. A holder
  keeps its place for as long as its claim holds. `lines` are woken when a place is freed. It may
  also have `"serial": [token, …]`. The holders with such a token share one place.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Increment(NamedTuple):
    """Add to the fields of an object, which is made if need be. A missing field counts as zero."""

    name: str
    #: A list is added item by item.
    amounts: Mapping[str, float | Sequence[float]]
    #: Other fields to overwrite.
    fields: Mapping[str, Any] = {}
    #: The value's new time to live. None for no limit.
    ttl: float | None = None


class Bound(NamedTuple):
    """Refuses the change unless a weighted sum of an object's fields lies within these limits.

    True counts as 1. False, a missing field and a missing object count as 0.
    """

    name: str
    weights: Mapping[str, int]
    at_least: float | None = None
    at_most: float | None = None


class Limit(NamedTuple):
    """A number of places: a sliding window if it has `seconds`, and otherwise a semaphore."""

    name: str
    places: int
    #: Where the jobs that it has no place for are blocked.
    wait_queue: str
    #: How long a place stays taken. The time at which it is freed is rounded up to `step`.
    seconds: float | None = None
    step: float = 0.0
    #: The most jobs to wake in `wait_queue` for the places that are left.
    wakes: int = 0
    #: If another limit let nothing through, wake just one job instead, after this many seconds.
    pause: float = 0.0


class Take(NamedTuple):
    """Give a place under every limit to as many of these groups as fit, in order.

    The other groups are blocked in the wait queue of the first limit that is full. The first job
    that waits for a full window is woken when its next place is free.
    """

    limits: Sequence[Limit]
    #: Each is the claims, as (job key, token), that share a place. The first of them holds it.
    groups: Sequence[Sequence[tuple[int, str]]]
    queue: str
    #: Whether the groups have one token and run one after the other, so that they can share one
    #: place of a semaphore.
    is_serial: bool = False

    def as_json(self) -> dict[str, Any]:
        """For a server's script. A semaphore has no `seconds`."""
        limits = [
            {name: value for name, value in limit._asdict().items() if value is not None}
            for limit in self.limits
        ]
        return {**self._asdict(), "limits": limits}


class Taken(NamedTuple):
    #: How many of a take's groups got a place.
    groups: int
    #: For a take with a window: when those places become free, and how many are left.
    ends: float = 0.0
    left: int = 0


class Adjustment(NamedTuple):
    """Add to the places of a window that become free at `ends`. A negative number frees some."""

    name: str
    ends: float
    places: int


def places_held(holders: Sequence[tuple[int, str]], serial: Sequence[str]) -> int:
    return len({token if token in serial else key for key, token in holders})


def weighted_sum(fields: Mapping[str, Any], weights: Mapping[str, int]) -> float:
    return float(sum(weight * (fields.get(name) or 0) for name, weight in weights.items()))


def adjusted(window: Sequence[list[float]], ends: float, places: int) -> list[list[float]]:
    """Times within two microseconds are the same, as they pass through JSON."""
    places += int(sum(taken for at, taken in window if abs(at - ends) < 2e-6))
    others = [[at, taken] for at, taken in window if abs(at - ends) >= 2e-6]
    return sorted([*others, [ends, places]]) if places > 0 else others


def open_slices(window: Sequence[list[float]] | None, now: float) -> list[list[float]]:
    """The parts of a window whose places are still taken."""
    return [[ends, places] for ends, places in window or () if ends > now]
