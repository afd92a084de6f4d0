"""Plain data and annotated values, for where no shape connects them: a message from a sender that
does not know the Job, a result out of a backend, the key of a flow rule."""

import typing
from typing import Any

import msgspec
from kombu.utils import json as kombu_json

from celery_jobs.definition.arguments.annotations import MARKED
from celery_jobs.definition.arguments.records import is_model


def encode_other(value: Any) -> Any:
    """For what msgspec does not know: Pydantic models, and whatever Celery's JSON can write."""
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, round_trip=True)
    if is_model(value.__class__):
        return value.dict(by_alias=True)
    if hasattr(value, "get_secret_value"):  # Pydantic's own JSON would send its asterisks.
        return value.get_secret_value()
    if type(value).__module__.startswith(("pydantic", "pathlib", "ipaddress")):  # URLs and such.
        return str(value)
    if isinstance(value, str):
        return "".join([value, ""])  # `str()` may return the subclass again.
    if isinstance(value, int | float):
        return value.real
    return kombu_json.JSONEncoder().default(value)


def to_plain(value: Any, serializer: str) -> Any:
    kept = MARKED if serializer == "json" else (bytes,)
    return msgspec.to_builtins(value, builtin_types=kept, enc_hook=encode_other, str_keys=True)


def from_plain(value: Any, annotation: Any) -> Any:
    """Raises `msgspec.ValidationError`. Leaves a value whose annotation msgspec cannot read."""
    try:
        converted = msgspec.convert(value, annotation, dec_hook=_decode_other, str_keys=True)
    except TypeError, NameError, NotImplementedError:
        return value
    return _with_extra_keys(converted, value)


def _decode_other(cls: Any, value: Any) -> Any:
    if isinstance(value, cls := typing.get_origin(cls) or cls):
        return value
    if hasattr(cls, "model_validate"):
        # As JSON, because a strict model takes a list for a tuple, or text for a date, only there.
        return cls.model_validate_json(msgspec.json.encode(value, enc_hook=encode_other))
    if is_model(cls):
        return cls.parse_obj(value)
    raise NotImplementedError(cls)  # msgspec would take a TypeError for a value that is wrong.


def _with_extra_keys(converted: Any, value: Any) -> Any:
    """msgspec drops the keys that a TypedDict does not declare."""
    if type(converted) is list and isinstance(value, list):
        return list(map(_with_extra_keys, converted, value, strict=True))
    if type(converted) is dict and isinstance(value, dict):
        known = {
            key: _with_extra_keys(one, value[key]) if key in value else one
            for key, one in converted.items()
        }
        return value | known if len(known) < len(value) else known
    return converted
