"""Whether a value fits an annotation. Each annotation is read once, into a function."""

import datetime
import enum
import types
import typing
from collections import abc
from collections.abc import Callable
from functools import cache
from typing import Any

from kombu.utils import json as kombu_json

from celery_jobs.definition.arguments import records
from celery_jobs.definition.arguments.annotations import (
    MARKED,
    SCALARS,
    is_typed_dict,
    members_of,
    required_keys,
    unaliased,
)

Check = Callable[[Any], bool]

_CHECKED: tuple[Any, ...] = (*SCALARS, *MARKED, datetime.timedelta, enum.Enum)
_CHECKED += (list, tuple, set, frozenset, dict)
#: By annotation, what it takes besides its own class. Django's lazy strings are among the textual.
_ALSO = {str: kombu_json.textual_types, float: (int,), list: (tuple,)}


def check_for(annotation: Any) -> Check:
    """Any value fits a class that this library cannot send: the annotation may be a mere hint, as
    when a model stands for its primary key. The fields of a record are its own affair."""
    annotation = unaliased(annotation)
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        options = list(map(check_for, inner))
        return lambda value: any(check(value) for check in options)
    if origin is typing.Literal:
        return lambda value: any(isinstance(value, type(one)) and value == one for one in inner)
    if not isinstance(cls := origin or annotation, type) or not _is_checked(cls):
        return _anything
    if is_typed_dict(cls):
        return _typed_dict(cls)
    classes, items_fit = (cls, *_ALSO.get(cls, ())), _items(cls, inner)
    return lambda value: isinstance(value, classes) and items_fit(value)


def _anything(value: Any) -> bool:
    return True


def _is_checked(cls: type) -> bool:
    if cls.__module__ == "collections.abc":
        return issubclass(cls, abc.Collection) or cls is abc.Iterable
    return issubclass(cls, _CHECKED) or records.field_names(cls) is not None


def _later(annotation: Any) -> Callable[[], Check]:
    """An annotation may hold itself, so the inner ones are read when a value gets that far."""
    return cache(lambda: check_for(annotation))


def _typed_dict(cls: Any) -> Check:
    required = required_keys(cls)
    members = {key: _later(annotation) for key, annotation in members_of(cls).items()}
    return lambda value: (
        isinstance(value, dict)
        and required <= value.keys()
        and all(check()(value[key]) for key, check in members.items() if key in value)
    )


def _items(cls: type, inner: tuple[Any, ...]) -> Check:
    if not inner or records.field_names(cls) is not None or hasattr(cls, "_fields"):
        return _anything
    if issubclass(cls, abc.Mapping):
        keys_fit, values_fit = _all(inner[0]), _all((*inner, Any)[1])
        return lambda value: keys_fit(value) and values_fit(value.values())
    if cls is tuple and inner[-1] is not ...:
        checks = list(map(_later, inner))
        return lambda value: (
            len(value) == len(checks)
            and all(check()(item) for check, item in zip(checks, value, strict=True))
        )
    all_fit = _all(inner[0])
    return lambda value: not isinstance(value, abc.Collection) or all_fit(value)


def _all(annotation: Any) -> Check:
    if annotation is Any:
        return _anything
    exact, check = {annotation} if isinstance(annotation, type) else set(), _later(annotation)
    return lambda values: exact.issuperset(map(type, values)) or all(map(check(), values))
