"""Encrypts the fields of a result one by one.

Backends differ in what they pass through their serializer (the SQL ones keep tracebacks in a column
of their own), so each secret field becomes a value that all of them can store. The state stays
readable without a key, and is sealed with each field so that it cannot be changed without one.
"""

from collections.abc import Collection
from typing import Any

import msgspec

from celery_jobs import codec
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import DecryptionError

MARK = "celery-jobs-encrypted:"


class EncryptedError(Exception):
    """What a reader without this library sees in place of an encrypted task's exception."""


class Place(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True):
    """Where in a result backend a sealed value belongs."""

    field: str
    state: str = ""
    #: For the copy that Redis keeps of a chord member's result.
    group: str | None = None
    group_index: int | None = None


_read_place = msgspec.json.Decoder(Place).decode


def seal_value(keyring: Keyring, id: str, place: Place, value: Any, serializer: str) -> str:
    content_type, encoding, data = codec.dumps(value, serializer)
    context = msgspec.json.encode(place).decode()
    label = envelope.Label("result", str(id), content_type, encoding, context=context)
    return MARK + envelope.seal_text(keyring, label, data)


def sealed_text(value: Any) -> str | None:
    """The ciphertext in a field, in whichever shape the backend gave it back."""
    match value:
        case EncryptedError(args=[text]):
            value = text
        case {"exc_type": EncryptedError.__name__, "exc_message": [text]}:
            value = text
    return value[len(MARK) :] if isinstance(value, str) and value.startswith(MARK) else None


def open_value(
    keyring: Keyring, id: Any, place: Place, text: str, accept: Collection[str]
) -> tuple[Any, Place | None]:
    """The value, and the place that it was sealed for, if its envelope names one."""
    label, data = envelope.unseal_text(keyring, text, ("result", str(id)))
    sealed_for = _read_place(label.context) if label.context else None
    if sealed_for and (sealed_for.field, sealed_for.state) != (place.field, place.state):
        raise DecryptionError(
            f"The ciphertext was moved: it was encrypted as the {sealed_for.field} of state "
            f"{sealed_for.state}"
        )
    value = codec.loads(data, label.content_type, label.content_encoding, accept)
    return value, sealed_for
