"""The layer of the result backend that gives a chord's body its own members' results, all of them.

A backend finds the members in the record of their group. For most chords Redis has none: it keeps a
list of copies of their results, and the size of the chord. Each of the three is sealed.
"""

import copy
import hashlib
import json
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery.canvas import maybe_signature
from kombu.utils.encoding import bytes_to_str

from celery_jobs.backend.sealed_results import SealedResults, not_encrypted
from celery_jobs.encryption import results
from celery_jobs.encryption.results import Place
from celery_jobs.errors import DecryptionError
from celery_jobs.execution.attempt import current_attempt

_MEMBERS, _SIZE = Place("members"), Place("size")
_SIZE_SUFFIX = ".sealed"


@dataclass
class _Join:
    """What the backend has read for an encrypted chord, in "require" mode."""

    group: str
    #: False for a member whose envelope seals no headers: its sender sealed none of this either.
    checked: bool
    has_record: bool = False
    copies: dict[str, Place | None] = field(default_factory=dict)


_join: ContextVar[_Join | None] = ContextVar("celery_jobs.join", default=None)


def _digest(group: Any) -> str:
    return hashlib.sha256(json.dumps(group, default=str).encode()).hexdigest()


class SealedChords(SealedResults):
    @property
    def _keeps_copies(self) -> bool:
        return hasattr(super(), "_unpack_chord_result")

    def _trusts_plaintext(self) -> bool:
        return _join.get() is None and super()._trusts_plaintext()

    # The record of a group

    def encode(self, data: Any) -> Any:
        match data:
            case {"result": ((group, _), _) as members} if len(data) == 1 and self._encrypts(None):
                data = {**data, "seal": self._seal(group, _MEMBERS, _digest(members))}
        return super().encode(data)

    def _restore_group(self, group_id: str) -> Any:
        meta, join = super()._restore_group(group_id), _join.get()
        checked = join.checked if join else not self._trusts_plaintext()
        if meta and checked and hasattr(self, "get_key_for_group"):
            if (text := results.sealed_text(meta.get("seal"))) is None:
                raise not_encrypted(f"The record of group {group_id}")
            if self._unseal(group_id, _MEMBERS, text)[0] != _digest(meta["result"].as_tuple()):
                raise DecryptionError(f"The members of group {group_id} were changed")
        if meta and join:
            join.has_record = True
        return meta

    # Redis's copies

    def set_chord_size(self, group_id: str, chord_size: int) -> Any:
        if self._keeps_copies and self._encrypts(None):
            sealed = self._seal(group_id, _SIZE, chord_size)
            self.set(self.get_key_for_group(group_id, _SIZE_SUFFIX), sealed)
        return super().set_chord_size(group_id, chord_size)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> Any:
        if not self._encrypts(request):
            return super().on_chord_part_return(request, state, result, **kwargs)
        attempt, join = current_attempt.get(), None
        if self._encryption.requires and request.group:
            join = _Join(request.group, not (attempt and attempt.unsealed_headers))
        if self._keeps_copies and request.group:
            place = Place("result", state, request.group, request.group_index)
            result = self._seal_result(request.id, place, result)
            if self.expires:
                self.expire(self.get_key_for_group(request.group, _SIZE_SUFFIX), self.expires)
            if join and join.checked:
                request = copy.copy(request)
                request.chord = body = maybe_signature(request.chord, app=self.app).clone()
                body.delay = partial(self._delay_if_complete, join, body.delay)
        token = _join.set(join)
        try:
            return super().on_chord_part_return(request, state, result, **kwargs)
        finally:
            _join.reset(token)

    def _unpack_chord_result(self, member: Any, decode: Any, **kwargs: Any) -> Any:
        head, task_id, state, result = decode(member)
        place, join = None, _join.get()
        if (text := results.sealed_text(result)) is not None:
            result, place = self._unseal(task_id, Place("result", state), text)
        elif not self._trusts_plaintext():
            raise not_encrypted(f"The result of {task_id}")
        if join:
            join.copies[task_id] = place
        return super()._unpack_chord_result((head, task_id, state, result), tuple, **kwargs)

    def _delay_if_complete(self, join: _Join, delay: Any, values: list[Any]) -> Any:
        if not (join.has_record or self._are_complete(join, len(values))):
            raise DecryptionError(f"The results of chord {join.group} were changed")
        return delay(values)

    def _are_complete(self, join: _Join, count: int) -> bool:
        places = [place for place in join.copies.values() if place and place.group == join.group]
        order = [place.group_index for place in places if place.group_index is not None]
        stored = bytes_to_str(self.get(self.get_key_for_group(join.group, _SIZE_SUFFIX)))
        if (text := results.sealed_text(stored)) is None:
            return False
        size = self._unseal(join.group, _SIZE, text)[0]
        # `add_to_chord` can make it larger.
        return len(places) == count >= size and (order == sorted(order) or not self._chord_zset)
