"""Chords under `result_backend = "jobs"`.

Each member stores its result and joins the chord's set ahead of its outcome, because the last one
has to read all the results. That member sends the body, which is stored with its outcome.
"""

import logging
from collections import Counter
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result
from kombu.utils.encoding import ensure_bytes

from celery_jobs.backend.store import ResultStore, Storing
from celery_jobs.errors import ConfigurationError
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.storage import Change, Value

logger = logging.getLogger(__name__)

#: How much longer than a result an unfinished chord is kept: its members may wait that long.
CHORD_SECONDS = 366 * 24 * 3600

#: The member whose result has just been stored.
_stored_member: ContextVar[str | None] = ContextVar("celery_jobs.stored_member", default=None)


def _has_joined(task_id: str) -> bool:
    """Celery reports a hard time limit twice."""
    attempt = current_attempt.get()
    return bool(attempt and attempt.id == task_id and attempt.has_joined_chord)


class StorageBackend(ResultStore):
    def _key(self, group: str, part: str) -> str:
        """The parts of a chord's state.

        "": the set of the members that have ended. ".ignored": those that keep no result of their
        own. ".size": how many there are. ".open": it exists until the chord ends. ".caller": the
        member that sends the body. ".done": it exists once the body is stored.
        """
        return str(self.get_key_for_chord(group, part))

    def _chord_ttl(self) -> float | None:
        """How long a chord's state is kept. On a Redis that evicts keys with a time to live, it has
        none, as the chord would never end without it."""
        if not self.expires or self._use(lambda storage: storage.evicts()):
            return None
        return float(self.expires + CHORD_SECONDS)

    def _keep(self, key: str, value: str | bytes) -> None:
        ttl = self._chord_ttl()
        self._use(lambda storage: storage.set_value(key, ensure_bytes(value), ttl))

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        header, attempt = self.app.GroupResult(*header_result_args), current_attempt.get()
        ids = [member.id for member in header.results if not isinstance(member, GroupResult)]
        if repeated := [id for id, count in Counter(ids).items() if count > 1]:
            raise ConfigurationError(
                f"Members of the chord share the task id {repeated[0]!r}, and so would share a "
                "result; give each its own id"
            )
        done = self._key(header.id, ".done")  # A frozen chord may have run before.
        if attempt and attempt.takes_values:
            attempt.values[done] = Value(done, None)
        else:
            self.delete(done)
        if self._storage.drops_results:
            # What follows a job is stored even if Redis is short of memory.
            if not (attempt and attempt.is_ending):
                self._storage.check_room()  # Or a refused dispatch would leave this state behind.
            self._keep(self._key(header.id, ".open"), "1")
        self._keep(self.get_key_for_group(header.id), self.encode({"result": header.as_tuple()}))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._keep(self._key(group_id, ".size"), str(chord_size))

    def _how_to_store(self, task_id: str, state: str, request: Any) -> Storing:
        storing = super()._how_to_store(task_id, state, request)
        if not (state in states.READY_STATES and getattr(request, "chord", None) and request.group):
            return storing
        if _has_joined(task_id):
            return storing
        _stored_member.set(task_id)
        pin = self._key(request.group, ".open")
        is_own = storing.is_deferred and storing.skips_read  # `_join` then stores it.
        return storing._replace(is_deferred=is_own, ttl=self._chord_ttl(), pin=pin)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        """Members are counted by id, so one that runs twice cannot start the body early."""
        if not (group := request.group) or _has_joined(request.id):
            return
        ended, (size, is_done) = self._join(group, request, state, result)
        if is_done:  # This member has run again, after its chord had ended.
            self._close(group)
            return
        is_last = ended >= int(size or request.chord.get("chord_size") or ended + 1)
        if is_last and self._becomes_caller(group, request.id):
            self._call_body(group, maybe_signature(request.chord, app=self.app))
            self._close(group)

    def _join(self, group: str, request: Any, state: str, result: Any) -> tuple[int, list[Any]]:
        """Store the member's result and count it, in one write. Return how many have ended, the
        chord's size, and whether it is done."""
        sets, attempt, ttl = [self._key(group, "")], current_attempt.get(), self._chord_ttl()
        if _stored_member.get() != request.id:  # It ignores its result, which the body needs.
            sets.append(self._key(group, ".ignored"))
            self.store_result(request.id, result, state, request=request)
        _stored_member.set(None)
        key = self.get_key_for_task(request.id)
        results = [attempt.values.pop(key)] if attempt and key in attempt.values else []
        pairs = [(name, request.id) for name in sets]
        names = [self._key(group, ".size"), self._key(group, ".done")]
        sizes, found = self._use(lambda storage: storage.add_members(pairs, ttl, results, names))
        if attempt and attempt.id == request.id:
            attempt.has_joined_chord = True
        return sizes[0], found

    def _becomes_caller(self, group: str, member: str) -> bool:
        """Only one member may send the body. If that one dies first, its next run sends it."""
        key, name = self._key(group, ".caller"), ensure_bytes(str(member))
        change = Change({key: None}, values={key: (name, self._chord_ttl())})
        return self._use(lambda storage: storage.commit(change)) or self.get(key) == name

    def _call_body(self, group: str, body: Any) -> None:
        try:
            header = self.restore_group(group, cache=False)
            if header is None:
                raise ChordError(f"The record of group {group} is gone")
            with allow_join_result():
                values = header.join_native(timeout=self.app.conf.result_chord_join_timeout)
            body.delay(values)
        except Exception as exc:  # A time limit here is a member's: this job's own code has ended.
            logger.exception("Chord %s failed", group)
            error = ChordError(f"Dependency raised {exc!r}")
            error.__cause__ = exc
            self.chord_error_from_stack(body, error)

    def _close(self, group: str) -> None:
        """Delete the chord's state. From now on its results last as long as any other."""
        ttl, header_key = self.expires or None, self.get_key_for_group(group)
        members, ignored = (
            [self.get_key_for_task(id) for id in self._use(lambda s, k=key: s.members(k))]  # type: ignore[misc]
            for key in (self._key(group, ""), self._key(group, ".ignored"))
        )
        self._use(lambda storage: storage.set_ttl(members, ttl))
        parts = [self._key(group, part) for part in ("", ".ignored", ".size", ".open", ".caller")]
        values = [Value(self._key(group, ".done"), b"1", ttl, is_result=True)]
        if header := self.get(header_key):
            values.append(Value(header_key, header, ttl, is_result=True))
        gone = [*parts, *ignored]
        if (attempt := current_attempt.get()) and attempt.takes_values:
            attempt.values |= {v.name: v for v in (*values, *(Value(key, None) for key in gone))}
            return
        for value in values:
            self._use(lambda storage, value=value: storage.set_result(value))  # type: ignore[misc]
        change = Change(values=dict.fromkeys(gone, (None, None)))
        self._use(lambda storage: storage.commit(change))
