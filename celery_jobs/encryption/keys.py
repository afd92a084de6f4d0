"""The keys in `QUEUE_KEY`."""

import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from celery_jobs.errors import ConfigurationError, DecryptionError

MIN_KEY_CHARACTERS = 32
KEY_ID_BYTES = 8
SALT_BYTES = 16
#: Counted in each process. A forked child may use its parent's salt as many times again.
USES_PER_SALT = 1024
ADVICE = f"use at least {MIN_KEY_CHARACTERS} (`celery jobs keygen` makes one)"


class Key:
    def __init__(self, secret: str) -> None:
        material = HKDF(SHA256(), 32 + KEY_ID_BYTES, None, b"celery-jobs key v1").derive(
            secret.encode(errors="surrogateescape")
        )
        self._master, self.id = material[:32], material[32:]
        self.cipher = lru_cache(256)(self._derive)
        self._salt, self._uses = os.urandom(SALT_BYTES), count(1)

    def _derive(self, salt: bytes) -> AESGCM:
        return AESGCM(HKDFExpand(SHA256(), 32, salt).derive(self._master))

    def salt(self) -> bytes:
        """The current salt. It changes often, so that no AES key nears 2**32 random nonces."""
        if not next(self._uses) % USES_PER_SALT:
            self._salt = os.urandom(SALT_BYTES)
        return self._salt


class Keyring:
    """The first key encrypts, and all of them decrypt. An empty keyring is false."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._keys = {key.id: key for key in map(Key, secrets)}
        self.ids = list(self._keys)

    @classmethod
    def parse(cls, source: str, value: Any) -> Keyring:
        parts = value.split(",") if isinstance(value, str) else value
        if not (isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts)):
            raise ConfigurationError(
                f"{source} is a {type(value).__name__}; use text, with commas between the keys"
            )
        secrets = [part.strip() for part in parts] or [""]
        for position, secret in enumerate(secrets, 1):
            if len(secret) < MIN_KEY_CHARACTERS:
                which = source if len(secrets) == 1 else f"Key {position} of {source}"
                raise ConfigurationError(f"{which} has {len(secret)} characters; {ADVICE}")
        return cls(secrets)

    def __bool__(self) -> bool:
        return bool(self._keys)

    @cached_property
    def first(self) -> Key:
        return self._keys[self.ids[0]]

    def only(self, key_id: bytes) -> Keyring:
        keyring = Keyring([])
        keyring._keys, keyring.ids = {key_id: self._keys[key_id]}, [key_id]
        return keyring

    def find(self, key_id: bytes) -> Key:
        if key_id not in self._keys:
            lack = "QUEUE_KEY does not hold that key" if self else "QUEUE_KEY is not set"
            raise DecryptionError(
                f"It is encrypted with key {key_id.hex()}, and {lack}; add the key to QUEUE_KEY"
            )
        return self._keys[key_id]
