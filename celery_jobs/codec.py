"""kombu's `dumps` and `loads`, without its building a new JSON encoder or decoder for each call."""

import json
import marshal
from collections.abc import Collection
from typing import Any

import msgspec
from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError
from kombu.utils import json as kombu_json

from celery_jobs import interruption

JSON = "application/json"
to_json = kombu_json.JSONEncoder(separators=(",", ":")).encode
_with_types = json.JSONDecoder(object_hook=kombu_json.object_hook).decode
_encoders, _decoders = serialization.registry._encoders, serialization.registry._decoders


def from_json(data: bytes | str) -> Any:
    """msgspec is several times faster, but knows neither kombu's types nor NaN."""
    if isinstance(data, bytes) and b"__type__" not in data:
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:
            pass
    return _with_types(data if isinstance(data, str) else str(data, "utf-8"))


def plain_json(value: Any) -> bytes | None:
    """The same for writing. Whatever msgspec would change does not read back as it was."""
    try:
        marshal.dumps(value)  # It refuses subclasses, whose own `items()` msgspec would not call.
        data = msgspec.json.encode(value)
        return data if msgspec.json.decode(data) == value else None
    except Exception as error:
        interruption.reraise(error)
        return None


def dumps(value: Any, format: str) -> tuple[str, str, bytes]:
    if format == "json" and _encoders[format].encoder is kombu_json.dumps:
        try:
            return JSON, "utf-8", plain_json(value) or to_json(value).encode()
        except Exception as error:
            interruption.reraise(error)
            raise EncodeError(error) from error
    try:
        content_type, encoding, data = serialization.dumps(value, format)
    except EncodeError as error:
        interruption.reraise(error)
        raise
    text_encoding = "utf-8" if encoding == "binary" else encoding
    return content_type, encoding, data.encode(text_encoding) if isinstance(data, str) else data


def loads(data: Any, content_type: Any, encoding: Any, accept: Collection[str]) -> Any:
    if content_type == JSON and JSON in accept and _decoders.get(JSON) is kombu_json.loads and data:
        try:
            return from_json(data)
        except Exception as error:
            interruption.reraise(error)
            raise DecodeError(error) from error
    try:
        return serialization.loads(data, content_type, encoding, accept=accept)
    except DecodeError as error:
        interruption.reraise(error)
        raise
