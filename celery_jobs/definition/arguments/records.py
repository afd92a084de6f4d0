"""Takes apart and rebuilds dataclasses, attrs classes, msgspec structs and Pydantic models.

A record is rebuilt field by field, not parsed: parsing would apply aliases, exclusions and
validators to values that have been through them already.
"""

import dataclasses
import inspect
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec

from celery_jobs import interruption


@cache
def is_model(cls: Any) -> bool:
    """Whether it is the class of a Pydantic model, of version 2 or 1."""
    return hasattr(cls, "model_fields") or hasattr(cls, "parse_obj")


@cache
def field_names(cls: Any) -> list[str] | None:
    """None for a class that is no record."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    return list(_model_fields(cls)) if is_model(cls) else None


@cache
def _model_fields(cls: Any) -> dict[str, Any]:
    return dict(cls.model_fields if hasattr(cls, "model_fields") else cls.__fields__)


def model_annotations(cls: Any) -> list[Any]:
    """Pydantic has resolved these, and filled in those of a generic model."""
    return [field.annotation for field in _model_fields(cls).values()]


def fields_of(record: Any, names: Collection[str]) -> dict[str, Any]:
    if not is_model(record.__class__):
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    if not hasattr(record, "model_fields_set"):  # Version 1 keeps extra fields with the others.
        return dict(vars(record))
    own = vars(record)
    return {name: own[name] for name in names if name in own} | (record.__pydantic_extra__ or {})


def private_attributes(record: Any) -> dict[str, Any]:
    """What it holds besides its fields."""
    if is_model(record.__class__):
        return getattr(record, "__pydantic_private__", None) or {}
    own, names = getattr(record, "__dict__", {}), field_names(record.__class__) or ()
    if len(own) <= len(names) and own.keys() <= set(names):
        return {}
    return {name: own[name] for name in own if name not in names and not name.startswith("__")}


def fields_set(record: Any) -> list[str] | None:
    """Which of a model's fields were given, and not left at their defaults."""
    if not is_model(record.__class__):
        return None
    modern = hasattr(record, "model_fields_set")
    return sorted(record.model_fields_set if modern else record.__fields_set__)


def build(cls: Any, fields: dict[str, Any], given: list[str] | None, private: Any) -> Any:
    """A field that the class has gained since the dispatch gets its default."""
    if is_model(cls):
        if hasattr(cls, "model_construct"):
            return _build_model(cls, fields, set(given or ()), private or {})
        return cls.construct(set(given or ()), **fields)
    known = {name: fields[name] for name in field_names(cls) or () if name in fields}
    try:  # For defaults, and whatever else `__post_init__` sets up.
        record = cls(**{name: known[name] for name in _init_fields(cls) if name in known})
    except Exception as error:
        interruption.reraise(error)
        if len(known) < len(field_names(cls) or ()):
            raise
        record = object.__new__(cls)
    force = msgspec.structs.force_setattr if issubclass(cls, msgspec.Struct) else object.__setattr__
    for name, value in (known | private if private else known).items():
        force(record, name, value)
    return record


@cache
def _init_fields(cls: Any) -> list[str]:
    """A dataclass may have fields that its `__init__` does not take."""
    names = field_names(cls) or []
    if issubclass(cls, msgspec.Struct):
        return names
    return [name for name in names if name in inspect.signature(cls.__init__).parameters]


def _build_model(cls: Any, fields: dict[str, Any], given: set[str], private: dict[str, Any]) -> Any:
    own = {}
    for name, field in _model_fields(cls).items():
        if name not in fields and field.is_required():
            raise TypeError(f"{cls.__name__} needs a value for {name}")
        own[name] = fields[name] if name in fields else field.get_default(call_default_factory=True)
    extra = {name: value for name, value in fields.items() if name not in own}
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": dict(own),
            "__pydantic_fields_set__": set(given),
            "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": None,
        }
    )
    if cls.__pydantic_post_init__:  # It also gives the private attributes their defaults.
        object.__setattr__(model, "__pydantic_private__", None)
        model.model_post_init(None)
        vars(model).update(own)
        object.__setattr__(model, "__pydantic_fields_set__", given)
        private_attributes(model).update(private)
    return model
