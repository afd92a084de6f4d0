"""Encrypts the fields of a result one by one.

Backends differ in what they pass through their serializer (the SQL ones keep tracebacks in a column
of their own), so each secret field becomes a value that all of them can store. The state stays
readable without a key.
"""

from collections.abc import Collection
from typing import Any

from kombu import serialization
from kombu.utils.encoding import ensure_bytes

from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring

MARK = "celery-jobs-encrypted:"


class EncryptedError(Exception):
    """What a reader without this library sees in place of an encrypted task's exception."""


def seal_value(keyring: Keyring, task_id: str, value: Any, serializer: str) -> str:
    content_type, encoding, data = serialization.dumps(value, serializer)
    label = envelope.Label("result", str(task_id), content_type, encoding)
    return MARK + envelope.seal_text(keyring, label, ensure_bytes(data))


def sealed_text(value: Any) -> str | None:
    """The ciphertext in a field, in whichever shape the backend gave it back."""
    if isinstance(value, EncryptedError):
        value = value.args[0]
    elif isinstance(value, dict) and value.get("exc_type") == EncryptedError.__name__:
        value = value["exc_message"][0]
    return value[len(MARK) :] if isinstance(value, str) and value.startswith(MARK) else None


def open_value(keyring: Keyring, task_id: str | None, value: Any, accept: Collection[str]) -> Any:
    if (text := sealed_text(value)) is None:
        return value
    expected = None if task_id is None else ("result", str(task_id))
    label, data = envelope.unseal_text(keyring, text, expected)
    return serialization.loads(data, label.content_type, label.content_encoding, accept=accept)
