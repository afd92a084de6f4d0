"""The encrypted form of a payload, a result or an error.

    "CJ" | version (1 byte) | key id (8) | salt (16) | nonce (12) | ciphertext | tag (16)

Everything before the ciphertext is authenticated with it. The plaintext is one line of JSON, the
`Label`, and then the content.
"""

import base64
import os

import msgspec
from cryptography.exceptions import InvalidTag

from celery_jobs.encryption.keys import KEY_ID_BYTES, SALT_BYTES, Keyring
from celery_jobs.errors import DecryptionError

PREFIX = b"CJ\x01"
_SALT = len(PREFIX) + KEY_ID_BYTES
_NONCE = _SALT + SALT_BYTES
_CIPHERTEXT = _NONCE + 12
_TAG_BYTES = 16


class Label(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """Whom the content belongs to, and how to read it."""

    #: "task:<name>", "result" or "error"
    owner: str
    id: str
    content_type: str = "application/json"
    content_encoding: str = "utf-8"
    compression: str | None = None
    #: As JSON, what stands around the ciphertext in clear: a message's headers, a result's state.
    context: str | None = None


_read_label, _write_label = msgspec.json.Decoder(Label).decode, msgspec.json.Encoder().encode


def seal(keyring: Keyring, label: Label, content: bytes) -> bytes:
    key = keyring.first
    salt, nonce = key.salt(), os.urandom(_CIPHERTEXT - _NONCE)
    head, plaintext = PREFIX + key.id + salt + nonce, b"%b\n%b" % (_write_label(label), content)
    return head + key.cipher(salt).encrypt(nonce, plaintext, head)


def key_id(data: bytes) -> bytes | None:
    """The id of the key that an envelope needs, or None if it has no known format."""
    return data[len(PREFIX) : _SALT] if data.startswith(PREFIX) else None


def unseal(
    keyring: Keyring, envelope: bytes, expected: tuple[str, str] | None
) -> tuple[Label, bytes]:
    """Decrypt, and check that it was sealed for the `expected` owner and id."""
    head = envelope[:_CIPHERTEXT]
    if head[:2] != PREFIX[:2] or len(envelope) < _CIPHERTEXT + _TAG_BYTES:
        raise DecryptionError("The ciphertext is damaged: it is cut short or has no header")
    if not head.startswith(PREFIX):
        raise DecryptionError(
            f"The ciphertext has format version {head[2]}: it is damaged, or needs a newer "
            "release of celery-jobs"
        )
    cipher = keyring.find(head[len(PREFIX) : _SALT]).cipher(head[_SALT:_NONCE])
    try:
        plaintext = cipher.decrypt(head[_NONCE:], memoryview(envelope)[_CIPHERTEXT:], head)
    except InvalidTag:
        raise DecryptionError("The ciphertext is damaged or was tampered with") from None
    line, _, content = plaintext.partition(b"\n")
    label = _read_label(line)
    if expected and (label.owner, label.id) != expected:
        raise DecryptionError(
            f"The ciphertext was moved: it was encrypted for {label.owner} with id {label.id}"
        )
    return label, content


def seal_text(keyring: Keyring, label: Label, content: bytes) -> str:
    return base64.b64encode(seal(keyring, label, content)).decode()


def unseal_text(
    keyring: Keyring, text: str, expected: tuple[str, str] | None
) -> tuple[Label, bytes]:
    try:
        envelope = base64.b64decode(text)
    except ValueError, TypeError:
        raise DecryptionError("The ciphertext is damaged: it is not base64") from None
    return unseal(keyring, envelope, expected)
