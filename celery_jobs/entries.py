"""The stored form of a job that has completed, was cancelled or has expired.

It is a MessagePack array of the fields of `Entry`. Its last field is another, of the fields of
`Contents`, inside an envelope if the job was encrypted.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from celery_jobs import codec, interruption
from celery_jobs.attempt_errors import Progress, shorten
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import DecryptionError

#: Arguments or a result that take more than this are kept as shortened text.
MAX_VALUE_BYTES = 16_000
STATES = ("completed", "cancelled", "expired")

_short_repr = reprlib.Repr(
    maxlevel=3, maxlist=20, maxtuple=20, maxdict=20, maxstring=500, maxother=500
).repr


class Contents(msgspec.Struct, array_like=True, gc=False):
    #: `[args, kwargs]` as JSON, or else a JSON string that describes them.
    arguments: bytes = b'""'
    #: As JSON.
    result: bytes = b"null"
    #: Of the last attempt. Those of the others are with their errors.
    logs: str = ""


class Entry(msgspec.Struct, array_like=True, gc=False):
    version: Literal[1]
    #: 0 for a task that came over a stock broker.
    key: int
    id: str
    name: str
    queue: str
    priority: int
    state: Literal["completed", "cancelled", "expired"]
    attempts: int
    #: By the storage's clock. Each is 0 if it is not known.
    created_at: float
    available_at: float
    started_at: float
    finished_at: float
    worker: str
    batch: str
    #: The ids of the task that sent it, and of those that it sent.
    parent: str
    children: list[str]
    progress: Progress | None
    errors: str
    is_sealed: bool
    #: Empty if they are not kept.
    contents: bytes


encode = msgspec.msgpack.Encoder().encode
_read_entry = msgspec.msgpack.Decoder(Entry).decode
_read_contents = msgspec.msgpack.Decoder(Contents).decode


def read(data: bytes) -> Entry | None:
    """None for an entry that is damaged, or that a later release has written."""
    try:
        return _read_entry(data)
    except msgspec.DecodeError, UnicodeError:
        return None


def pack_contents(contents: Contents, id: str, keyring: Keyring | None) -> bytes:
    data = encode(contents)
    return envelope.seal(keyring, envelope.Label("history", id), data) if keyring else data


def unpack_contents(data: bytes, id: str, keyring: Keyring | None) -> Contents | None:
    """`keyring` is given if they are sealed. None if they are not kept, or cannot be read."""
    try:
        if keyring is not None and data:
            _, data = envelope.unseal(keyring, data, ("history", id))
        return _read_contents(data) if data else None
    except DecryptionError, msgspec.DecodeError, UnicodeError:
        return None


def as_json(value: Any) -> bytes | None:
    """None for a value that is too large, or that JSON cannot hold."""
    if type(value) in (str, bytes, list, dict) and len(value) > MAX_VALUE_BYTES:
        return None
    try:
        data = codec.plain_json(value) or _as_json_with_types(value)
    except Exception as error:
        interruption.reraise(error)
        return None
    return data if len(data) <= MAX_VALUE_BYTES else None


def _as_json_with_types(value: Any) -> bytes:
    try:
        return codec.to_json(value).encode()
    except TypeError:  # Such as a dataclass.
        return msgspec.json.encode(value)


def describe(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """A JSON string of the values as they would be written in a call, with long ones shortened."""
    parts = [*map(_short_repr, args[:20])]
    parts += [f"{name}={_short_repr(value)}" for name, value in [*kwargs.items()][:20]]
    return codec.to_json(shorten(", ".join(parts), MAX_VALUE_BYTES)).encode()


def storable(text: str) -> str:
    """With any lone surrogate written out."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
