"""The `jobs-encrypted` kombu serializer, which wraps the output of a task's own serializer."""

from collections.abc import Collection
from typing import Any

from kombu import serialization

from celery_jobs import codec
from celery_jobs.compression import decompress
from celery_jobs.encryption import envelope
from celery_jobs.encryption.envelope import Label
from celery_jobs.encryption.keys import Keyring
from celery_jobs.plugin import SERIALIZER, SERIALIZER_NAME

serialization.register(SERIALIZER_NAME, *SERIALIZER)


def task_owner(name: object) -> str:
    return f"task:{name}"


def encode(data: Any) -> bytes:
    """kombu tells a serializer neither the app nor the task, so the builder does the encrypting."""
    raise TypeError(
        f"{SERIALIZER_NAME!r} is applied for you whenever QUEUE_KEY is set; "
        "name an ordinary serializer, such as 'json'"
    )


def unwrap(data: bytes, keyring: Keyring, expected: tuple[str, str] | None) -> tuple[Label, bytes]:
    """The content as the task's own serializer wrote it."""
    label, content = envelope.unseal(keyring, data, expected)
    if label.compression:
        content = decompress(content, label.compression)
    return label, content


def decode(
    data: bytes, keyring: Keyring, accept: Collection[str], expected: tuple[str, str] | None = None
) -> Any:
    label, content = unwrap(data, keyring, expected)
    return codec.loads(content, label.content_type, label.content_encoding, accept)
