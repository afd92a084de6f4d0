"""Derives the keys under which rules keep their state, without revealing a job's arguments."""

import hmac
import json
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from celery_jobs.definition.arguments.conversion import encode_other
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.transaction import Transaction, transact
from celery_jobs.storage import FullStorage

#: Whose job it is, such as which tenant's: its `jobs_scope_headers`, with their values.
Scope = tuple[tuple[str, str], ...]

SALT_NAME = "flow-salt"
_LABEL = envelope.Label(SALT_NAME, "")


def load_salt(storage: FullStorage, keyring: Keyring) -> bytes:
    """The random secret that state keys are derived from. It is made at first use.

    State keys must outlast a rotation of QUEUE_KEY, so the storage holds the one secret encrypted
    under each encryption key.
    """
    if not keyring:
        return b""

    def find_or_make(transaction: Transaction) -> bytes:
        sealed = transaction.get(SALT_NAME) or {}
        known = [text for key_id in keyring.ids if (text := sealed.get(key_id.hex()))]
        salt = (
            envelope.unseal_text(keyring, known[0], (SALT_NAME, ""))[1] if known else os.urandom(32)
        )
        if len(known) < len(keyring.ids):
            for key_id in keyring.ids:
                sealed.setdefault(
                    key_id.hex(), envelope.seal_text(keyring.only(key_id), _LABEL, salt)
                )
            transaction.put(SALT_NAME, sealed)
        return salt

    return transact(storage, find_or_make, [SALT_NAME])


def scope_of(headers: Mapping[str, Any], names: Iterable[str]) -> Scope:
    """The job's scope. Values are text, so that each reads the same before and after storing."""
    return tuple((name, str(value)) for name in names if (value := headers.get(name)) is not None)


def state_key(kind: str, owner: str, key: Any, salt: bytes, scope: Scope = ()) -> str:
    derive = _derive_once if key is None else _derive
    return derive(kind, owner, key, salt, scope)


def _derive(kind: str, owner: str, key: Any, salt: bytes, scope: Scope) -> str:
    try:
        plain = msgspec.to_builtins(key, enc_hook=encode_other, str_keys=True, order="sorted")
        text = json.dumps([owner, plain, *scope], sort_keys=True)
    except TypeError as error:
        raise ConfigurationError(
            f"The {kind} key of {owner} cannot be compared across processes ({error}); give the "
            "rule a key function that returns text, numbers, or lists or dicts of them"
        ) from None
    return f"{kind}:{hmac.digest(salt, text.encode(), 'sha256')[:16].hex()}"


_derive_once = lru_cache(1024)(_derive)
