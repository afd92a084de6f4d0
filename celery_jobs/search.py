"""Finds text in jobs. It decrypts as it goes, and reads no format that could run code."""

from typing import Any

import msgspec

from celery_jobs import attempt_errors, codec, entries
from celery_jobs.encryption.formats import INERT
from celery_jobs.entries import Entry
from celery_jobs.errors import ConfigurationError, UnreadableMessage
from celery_jobs.interruption import reraise
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record

MAX_CHARACTERS = 1000
_as_json = msgspec.json.Encoder(enc_hook=str).encode


class Search:
    """Matches part of an id, name, queue, argument or error, in any letter case."""

    def __init__(self, text: object, runtime: Runtime) -> None:
        # A listing marks a shortened id with an ellipsis, which gets copied with it.
        wanted = str(text).strip().strip("…")
        if not 0 < len(wanted) <= MAX_CHARACTERS:
            raise ConfigurationError(
                f"search is {text!r:.80}; use text of 1 to {MAX_CHARACTERS:,} characters"
            )
        self._runtime, self._text = runtime, wanted.casefold()
        self._in_json = _as_json(entries.storable(wanted)).decode()[1:-1].casefold()
        #: How many jobs did not match, and had arguments or errors that could not be read in full.
        self.unread = 0

    def matches(self, job: Record | Entry) -> bool:
        if self._text in f"{job.id}\n{job.name}\n{job.queue}".casefold():
            return True
        try:
            if self._is_in_arguments(call := read_call(job, self._runtime)):
                return True
            is_whole = not (call and isinstance(call, str))
        except Exception as error:  # A serializer may raise anything.
            reraise(error)
            is_whole = False
        keyring = self._runtime.settings.keyring
        for text, is_read in (
            attempt_errors.texts(job.errors, job.id, keyring) if job.errors else ()
        ):
            if self._text in text.casefold():
                return True
            is_whole &= is_read
        self.unread += not is_whole
        return False

    def _is_in_arguments(self, call: Any) -> bool:
        """As they are shown, or as they would be typed: a date, say, or a path with backslashes."""
        if self._text in written(call).casefold():
            return True
        try:
            return self._in_json in _as_json(call).decode().casefold()
        except UnicodeError, TypeError:  # Such as a lone surrogate.
            return False


def read_call(job: Record | Entry, runtime: Runtime) -> Any:
    """The args and kwargs, or history's description of them. Raises if they cannot be read."""
    if isinstance(job, Record):
        return Message.unpack(job.message).payload(runtime.encryption, INERT)[:2]
    if not job.contents:
        return ""
    keyring = runtime.settings.keyring if job.is_sealed else None
    if (contents := entries.unpack_contents(job.contents, job.id, keyring)) is None:
        raise UnreadableMessage("It is damaged, or needs a key that is not in QUEUE_KEY")
    return codec.from_json(contents.arguments)


def written(call: Any) -> str:
    """What `read_call` returns, as it would be written in a call."""
    if isinstance(call, str):
        return call
    args, kwargs = call
    return ", ".join([*map(repr, args), *(f"{name}={one!r}" for name, one in kwargs.items())])
