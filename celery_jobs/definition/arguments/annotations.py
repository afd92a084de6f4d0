"""Reads a handler's annotations: what each stands for, and which classes it names."""

import datetime
import decimal
import inspect
import re
import sys
import types
import typing
import uuid
from annotationlib import Format
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from celery_jobs import interruption
from celery_jobs.definition.arguments import records

SCALARS = frozenset({str, int, float, bool, type(None)})
#: Celery's JSON has markers of its own for these.
MARKED = (bytes, datetime.datetime, datetime.date, datetime.time, uuid.UUID, decimal.Decimal)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    # By default, a name that only type checkers know would raise.
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """`Any` where it cannot be evaluated, such as for a name that only type checkers import."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, namespace, namespace)["it"]
    except Exception as error:
        interruption.reraise(error)
        return Any


@cache
def members_of(cls: Any) -> dict[str, Any]:
    """The annotations of a record or a TypedDict."""
    try:
        return typing.get_type_hints(cls, include_extras=True)
    except Exception as error:
        interruption.reraise(error)
        return {}


def is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")  # typing_extensions has a class of its own.


def required_keys(cls: Any) -> set[str]:
    """Of a TypedDict. Its own list overlooks `NotRequired` in annotations that are text."""
    marks = {key: _qualifier(annotation) for key, annotation in members_of(cls).items()}
    required = {*cls.__required_keys__, *(key for key in marks if marks[key] == "Required")}
    return {key for key in required if marks.get(key) != "NotRequired"} if marks else set()


def _qualifier(annotation: Any) -> str | None:
    """By name, as typing_extensions has objects of its own for them."""
    origin = typing.get_origin(annotation)
    name = getattr(origin, "_name", None)
    if origin is typing.Annotated or name == "ReadOnly":
        return _qualifier(typing.get_args(annotation)[0]) or name
    return name if name in ("Required", "NotRequired") else None


def _bound(variable: Any) -> Any:
    try:
        options = variable.__constraints__ or (variable.__bound__ or Any,)
        return resolve(typing.Union[options], vars(sys.modules[variable.__module__]))  # noqa: UP007
    except NameError, KeyError:
        return Any


def unaliased(annotation: Any) -> Any:
    """Through `NewType`, a `type` statement, a type variable, `Annotated` and `Required`."""
    while not isinstance(annotation, type):
        if typing.get_origin(annotation) is typing.Annotated:
            annotation = annotation.__origin__
        elif _qualifier(annotation) in ("Required", "NotRequired", "ReadOnly"):
            annotation = typing.get_args(annotation)[0]
        elif isinstance(annotation, typing.TypeVar):
            annotation = _bound(annotation)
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
    seen, annotation = {} if seen is None else seen, unaliased(annotation)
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
            inner = list(members_of(annotation).values())
    for one in inner:
        yield from classes_in(one, seen)


def text_of(annotation: Any) -> str:
    """As its author would write it."""
    text = inspect.formatannotation(annotation).replace("NoneType", "None")
    return re.sub(r"[\w.<>]+\.(?=[A-Za-z_])", "", text)
