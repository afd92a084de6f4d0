"""kombu's `dumps` and `loads`, without its building a new JSON encoder or decoder for each call."""

import json
import marshal
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError
from kombu.utils import json as kombu_json

from celery_jobs import interruption

JSON = "application/json"
to_json: Callable[[Any], str] = kombu_json.JSONEncoder(separators=(",", ":")).encode
_with_types = json.JSONDecoder(object_hook=kombu_json.object_hook).decode
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
#: kombu has no public way to tell whether an app has registered a "json" of its own.
_encoders, _decoders = serialization.registry._encoders, serialization.registry._decoders


def from_json(data: bytes | str) -> Any:
    """Read with msgspec where possible: it is faster, but knows neither kombu's types nor NaN."""
    if isinstance(data, bytes) and b"__type__" not in data:
        try:
            return _decode(data)
        except msgspec.DecodeError:
            pass
    return _with_types(data if isinstance(data, str) else str(data, "utf-8"))


def plain_json(value: Any, is_plain: bool = False) -> bytes | None:
    """Write with msgspec, or return None if that would not read back as it was.

    With `is_plain`, the caller knows that it holds only JSON's own types, which saves the check.
    """
    try:
        if is_plain:
            return _encode(value)
        marshal.dumps(value)  # It refuses subclasses, whose own `items()` msgspec would not call.
        data = _encode(value)
        return data if _decode(data) == value else None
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
