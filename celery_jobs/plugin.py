"""Registers the `jobs+…://` transport and the encrypting serializer with kombu.

kombu loads this module while it is itself being imported, so that a monitor with no access to the
app can still open the broker URL. It must stay light, and must not import Celery.
"""

from typing import Any

from kombu.transport import TRANSPORT_ALIASES

lazy from celery_jobs.encryption.serializer import decode, encode
lazy from celery_jobs.runtime import current_runtime

SERIALIZER_NAME = "jobs-encrypted"
CONTENT_TYPE = "application/x-celery-jobs-encrypted"

TRANSPORT_ALIASES["jobs"] = "celery_jobs.transport.transport:Transport"


def _encode(data: Any) -> bytes:
    return encode(data)


def _decode(data: bytes) -> Any:
    runtime = current_runtime()
    return decode(data, runtime.settings.keyring, runtime.accept)


SERIALIZER = (_encode, _decode, CONTENT_TYPE, "binary")
