"""Reads a handler's annotations: which values fit one, and which classes it names."""

import datetime
import decimal
import enum
import inspect
import re
import sys
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from kombu.utils import json as kombu_json

from celery_jobs.arguments import records

SCALARS = frozenset({str, int, float, bool, type(None)})
#: Celery's JSON has markers of its own for these.
MARKED = (bytes, datetime.datetime, datetime.date, datetime.time, uuid.UUID, decimal.Decimal)
_CHECKED: tuple[Any, ...] = (
    *SCALARS,
    *MARKED,
    datetime.timedelta,
    enum.Enum,
    list,
    tuple,
    set,
    frozenset,
    dict,
)
#: By annotation, what it takes besides its own class. Django's lazy strings are among the textual.
_ALSO = {str: kombu_json.textual_types, float: (int,), list: (tuple,)}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # By default, a name that only type checkers know would raise.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """`Any` where it cannot be evaluated, such as for a name that only type checkers import."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, namespace, namespace)["it"]
    except Exception:
        return Any


@cache
def _members(cls: Any) -> dict[str, Any]:
    """The annotations of a record or a TypedDict."""
    try:
        return typing.get_type_hints(cls)
    except Exception:
        return {}


def _is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")  # typing_extensions has a class of its own.


def _unaliased(annotation: Any) -> Any:
    """Through `NewType`, a `type` statement and `Annotated`."""
    while not isinstance(annotation, type):
        if typing.get_origin(annotation) is typing.Annotated:
            annotation = annotation.__origin__
        elif hasattr(annotation, "__supertype__"):
            annotation = annotation.__supertype__
        elif type(annotation).__name__ == "TypeAliasType":
            try:
                annotation = annotation.__value__
            except NameError:
                return Any
        else:
            break
    return type(None) if annotation is None else annotation


def classes_in(annotation: Any, seen: dict[int, Any] | None = None) -> Iterator[type]:
    """Those that it names at any depth, also in the fields of records."""
    seen, annotation = {} if seen is None else seen, _unaliased(annotation)
    if id(annotation) in seen:
        return
    seen[id(annotation)] = annotation
    origin, inner = typing.get_origin(annotation), list(typing.get_args(annotation))
    if origin is typing.Literal:
        inner = [type(value) for value in inner]
    elif origin and origin is not types.UnionType:
        inner.append(origin)
    elif isinstance(annotation, type) and annotation not in (Any, object):
        yield annotation
        if records.is_model(annotation):
            inner = records.model_annotations(annotation)
        elif records.field_names(annotation) or issubclass(annotation, dict | tuple):
            inner = list(_members(annotation).values())
    for one in inner:
        yield from classes_in(one, seen)


def fits(value: Any, annotation: Any) -> bool:
    """Any value fits a class that this library cannot send: the annotation may be a mere hint, as
    when a model stands for its primary key. The fields of a record are its own affair."""
    if type(value) is annotation:
        return True
    annotation = _unaliased(annotation)
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, one) for one in inner)
    if origin is typing.Literal:
        return any(isinstance(value, type(one)) and value == one for one in inner)
    if not isinstance(cls := origin or annotation, type) or not _is_checked(cls):
        return True
    if _is_typed_dict(cls):
        return (
            isinstance(value, dict)
            and cls.__required_keys__ <= value.keys()  # type: ignore[attr-defined]
            and all(fits(value[key], kind) for key, kind in _members(cls).items() if key in value)
        )
    if not isinstance(value, (cls, *_ALSO.get(cls, ()))):
        return False
    return not inner or _items_fit(value, cls, inner)


@cache
def _is_checked(cls: type) -> bool:
    if cls.__module__ == "collections.abc":
        return issubclass(cls, abc.Collection) or cls is abc.Iterable
    return issubclass(cls, _CHECKED) or records.field_names(cls) is not None


def _items_fit(value: Any, cls: type, inner: tuple[Any, ...]) -> bool:
    if records.field_names(cls) is not None or hasattr(cls, "_fields"):  # A generic record.
        return True
    if issubclass(cls, abc.Mapping):
        return _all_fit(value, inner[0]) and _all_fit(value.values(), (*inner, Any)[1])
    if cls is tuple and inner[-1] is not ...:
        return len(value) == len(inner) and all(map(fits, value, inner))
    return not isinstance(value, abc.Collection) or _all_fit(value, inner[0])


def _all_fit(values: abc.Collection[Any], annotation: Any) -> bool:
    if annotation is Any or all(kind is annotation for kind in set(map(type, values))):
        return True
    return all(fits(value, annotation) for value in values)


def text_of(annotation: Any) -> str:
    """As its author would write it."""
    text = inspect.formatannotation(annotation).replace("NoneType", "None")
    return re.sub(r"[\w.<>]+\.(?=[A-Za-z_])", "", text)
