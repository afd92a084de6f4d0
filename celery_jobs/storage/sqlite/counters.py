"""Applies a `Change`, with the operations that storage/counters.py describes.

The file's write lock makes them atomic.
"""

import json
import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from celery_jobs.storage.counters import (
    Bound,
    Increment,
    Limit,
    Take,
    Taken,
    adjusted,
    open_slices,
    places_held,
    weighted_sum,
)
from celery_jobs.storage.records import Change, Claim, Outcome, Value, Wake
from celery_jobs.storage.sqlite.transaction import Transaction


def apply_change(
    transaction: Transaction, change: Change, takes: Sequence[Take]
) -> list[Taken] | None:
    values, held = transaction.values(list(change.expected)), transaction.held(change.claims)
    if not (
        all(values.get(name) == seen for name, seen in change.expected.items())
        and all(claim in held for claim in change.claims)
        and all(held.get(claim) == seen for claim, seen in change.claim_states.items())
        and all(_is_within(transaction, bound) for bound in change.bounds)
    ):
        return None
    transaction.write_values([Value(name, *new) for name, new in change.values.items()])
    taken = [_take(transaction, take) for take in takes]
    transaction.run_each(
        "set_locks", [{**c._asdict(), "locks": s} for c, s in change.locks.items()]
    )
    transaction.finish(change.outcomes)
    if change.jobs:
        transaction.push(change.jobs)
    for key in change.cancel:
        transaction.run("cancel", {"key": key})
    for increment in change.increments:
        _increment(transaction, increment)
    for name, ends, places in change.adjustments:
        window = adjusted(_read(transaction, name) or (), ends, places)
        _write_window(transaction, name, open_slices(window, transaction.now))
    for name, keys in change.frees.items():
        _free(transaction, name, set(keys))
    for wake in change.wakes:
        transaction.wake(wake)
    return taken


def _is_within(transaction: Transaction, bound: Bound) -> bool:
    total = weighted_sum(_read(transaction, bound.name) or {}, bound.weights)
    return (bound.at_least is None or total >= bound.at_least) and (
        bound.at_most is None or total <= bound.at_most
    )


def _increment(transaction: Transaction, change: Increment) -> None:
    fields = _read(transaction, change.name) or {}
    for field, amount in change.amounts.items():
        if isinstance(amount, Sequence):
            pairs = zip_longest(fields.get(field, ()), amount, fillvalue=0)
            fields[field] = [before + added for before, added in pairs]
        else:
            fields[field] = fields.get(field, 0) + amount
    _write(transaction, change.name, {**fields, **change.fields}, change.ttl)


def _free(transaction: Transaction, name: str, keys: set[int]) -> None:
    if semaphore := _read(transaction, name):
        semaphore["holders"] = [[key, t] for key, t in semaphore["holders"] if key not in keys]
        _write(transaction, name, semaphore if semaphore["holders"] else None)
        for wait_queue, queue in semaphore["lines"]:
            transaction.wake(Wake(wait_queue, queue, len(keys)))


def _take(transaction: Transaction, wanted: Take) -> Taken:
    limits = [(limit, *_read_limit(transaction, limit, wanted)) for limit in wanted.limits]
    taken, full = len(wanted.groups), None
    for limit, _, room in limits:
        if room < taken:
            taken, full = room, limit
    if full:
        refused = [Claim(*claim) for group in wanted.groups[taken:] for claim in group]
        transaction.finish([Outcome(one, "block", wait_queue=full.wait_queue) for one in refused])
    result = Taken(taken)
    for limit, state, room in limits:
        left = room - taken
        if limit.seconds:
            ends = math.ceil((transaction.now + limit.seconds) / limit.step) * limit.step
            result = Taken(taken, ends, left)
            if taken:
                state[:] = adjusted(state, ends, taken)
                _write_window(transaction, limit.name, state)
        elif taken or not left:
            state["holders"] += [group[0] for group in wanted.groups[:taken]]
            waiting = [limit.wait_queue if limit is full else limit.name, wanted.queue]
            state["lines"] += [] if waiting in state["lines"] else [waiting]
            _write(transaction, limit.name, state)
        wake = Wake(limit.wait_queue, wanted.queue)
        if left and limit.wakes and taken:
            transaction.wake(wake._replace(jobs=min(left, limit.wakes)))
        elif left and limit.wakes:
            transaction.wake(wake._replace(delay=limit.pause))
        elif not left and limit.seconds and (limit is full or limit.wakes):
            [(next_free, _), *_] = state
            transaction.wake(wake._replace(delay=next_free - transaction.now))
    return result


def _read_limit(transaction: Transaction, limit: Limit, wanted: Take) -> tuple[Any, int]:
    """A limit's state, without the places that have become free, and its room."""
    state = _read(transaction, limit.name)
    if limit.seconds:
        window = open_slices(state, transaction.now)
        return window, max(0, limit.places - int(sum(places for _, places in window)))
    state, token = state or {"holders": [], "lines": []}, wanted.groups[0][0][1]
    asking = {key for (key, _), *_ in wanted.groups}
    holders = [Claim(key, token) for key, token in state["holders"] if key not in asking]
    serial = [one for one in state.pop("serial", ()) if one != token]
    needed = 1 if wanted.is_serial else len(wanted.groups)
    if places_held(holders, serial) + needed > limit.places:
        held = transaction.held(holders)
        holders = [holder for holder in holders if holder in held]
    room = max(0, limit.places - places_held(holders, serial))
    serial = sorted({holder.token for holder in holders}.intersection(serial))
    if wanted.is_serial and room:
        room = len(wanted.groups) + (limit.wakes if room > 1 else 0)
        serial.append(token)
    return state | {"holders": holders} | ({"serial": serial} if serial else {}), room


def _write_window(transaction: Transaction, name: str, window: list[list[float]]) -> None:
    _write(
        transaction, name, window or None, window[-1][0] - transaction.now + 1 if window else None
    )


def _read(transaction: Transaction, name: str) -> Any:
    return json.loads(transaction.values([name]).get(name) or "null")


def _write(transaction: Transaction, name: str, value: Any, ttl: float | None = None) -> None:
    data = None if value is None else json.dumps(value).encode()
    transaction.write_values([Value(name, data, ttl)])
