"""Flattens a value into what a serializer can carry, with a shape from which to rebuild it exactly.

A shape is None for a value that travels as it is, and otherwise `[kind, inner, ...]`. The kind is
the name of a class. `inner` has the shapes of the items: a list of one shape for all of them, or a
dict of those that have one, by index or key.

A class is never imported by its name. It is looked up among a few from the standard library, those
that the Job's annotations name, and their subclasses.
"""

import collections
import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, is_protocol
from zoneinfo import ZoneInfo

from kombu.utils import json as kombu_json

from celery_jobs import codec, interruption
from celery_jobs.definition.arguments import records
from celery_jobs.definition.arguments.annotations import MARKED, SCALARS

Shape = Any

#: By class: how to write one of its values, and how to read it.
_LEAVES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{
        cls: (cls.isoformat, cls.fromisoformat)
        for cls in (datetime.datetime, datetime.date, datetime.time)
    },
    **{
        cls: (str, cls)
        for cls in (
            *(uuid.UUID, decimal.Decimal, pathlib.PosixPath, pathlib.PurePosixPath),
            *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
            *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
        )
    },
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    bytearray: (bytes, bytearray),
}
_ZONED = (datetime.datetime, datetime.time)
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str)}
_STANDARD = {cls.__name__: cls for cls in (*_LEAVES, *_SEQUENCES, *_MAPPINGS)}


class CannotTravel(Exception):
    """A value of this class would not arrive as it was sent."""

    def __init__(self, value: Any) -> None:
        super().__init__(type(value).__name__)


class Shapes:
    def __init__(self, named: Iterable[type]) -> None:
        """`named` are the classes in a Job's annotations."""
        plain = {*SCALARS, *_STANDARD.values(), bytes}
        self._named = tuple({cls for cls in named if cls not in plain and not _is_structural(cls)})
        self._found: dict[str, type] = dict(_STANDARD)

    # Flattening

    def flatten(self, value: Any, serializer: str) -> tuple[Any, Shape]:
        cls = type(value)
        if cls in _ZONED and isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
            return value.isoformat(), [cls.__name__, None, [value.tzinfo.key, value.fold]]
        if cls in SCALARS or cls is bytes or (serializer == "json" and cls in MARKED):
            return value, None
        if cls in _LEAVES:
            return _LEAVES[cls][0](value), [cls.__name__]
        if cls in _SEQUENCES:
            flat, inner = self._flatten_items(list(value), serializer)
            return flat, [cls.__name__, inner] if inner or cls is not list else None
        if cls in _MAPPINGS:
            return self._flatten_mapping(value, serializer)
        if isinstance(value, self._named) and (found := self._flatten_named(value, serializer)):
            return found[0], [f"{cls.__module__}:{cls.__qualname__}", *found[1:]]
        self._check_delivery(value, serializer)
        return value, None

    def _flatten_items(self, items: list[Any], serializer: str) -> tuple[list[Any], Any]:
        if SCALARS.issuperset(map(type, items)):
            return items, None
        flat, shapes = zip(*[self.flatten(item, serializer) for item in items], strict=True)
        if shapes.count(shapes[0]) == len(shapes):
            return list(flat), shapes[0] and [shapes[0]]
        return list(flat), {str(index): shape for index, shape in enumerate(shapes) if shape}

    def _flatten_fields(self, fields: dict[str, Any], serializer: str) -> tuple[Any, Any]:
        if SCALARS.issuperset(map(type, fields.values())):
            return fields, None
        flat, inner = {}, {}
        for name, value in fields.items():
            flat[name], shape = self.flatten(value, serializer)
            if shape:
                inner[name] = shape
        return flat, inner or None

    def _flatten_mapping(self, value: Any, serializer: str) -> tuple[Any, Shape]:
        # Celery's JSON would take a key named __type__ for one of its markers.
        if {str}.issuperset(map(type, value)) and "__type__" not in value:
            flat, inner = self._flatten_fields(dict(value), serializer)
            if type(value) is dict and not inner:
                return flat, None
        else:
            flat, inner = self._flatten_items([list(pair) for pair in value.items()], serializer)
        shape = [type(value).__name__, inner]
        if factory := getattr(value, "default_factory", None):
            if factory not in _FACTORIES.values():
                raise CannotTravel(value)
            shape.append(factory.__name__)
        return flat, shape

    def _flatten_named(self, value: Any, serializer: str) -> tuple[Any, ...] | None:
        """The flat value, and its shape after the kind."""
        cls: Any = type(value)
        if isinstance(value, enum.Enum):
            return self.flatten(value.value, serializer)
        if isinstance(value, tuple) and hasattr(cls, "_make"):
            return self._flatten_items(list(value), serializer)
        if (names := records.field_names(cls)) is not None:
            if isinstance(value, (*_SEQUENCES, dict, str)):  # Its items are no fields.
                raise CannotTravel(value)
            flat, inner = self._flatten_fields(records.fields_of(value, names), serializer)
            given, private = records.fields_set(value), self._flatten_private(value, serializer)
            return (flat, inner, given, private) if given is not None or private else (flat, inner)
        with interruption.suppress_errors():  # Pydantic's URLs and secrets, and subclasses of str.
            text = value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)
            if cls(text) == value:
                return self.flatten(text, serializer)
        return None

    def _flatten_private(self, model: Any, serializer: str) -> dict[str, Any]:
        """Those that cannot travel, such as a client, are left for the record to set up again."""
        kept: dict[str, Any] = {}
        if not (private := records.private_attributes(model)):
            return kept
        for name, value in private.items():
            with suppress(CannotTravel):
                kept[name] = list(self.flatten(value, serializer))
        if lacking := private.keys() - kept.keys():
            fields = records.fields_of(model, records.field_names(model.__class__) or ())
            if (
                lacking
                - records.private_attributes(records.build(type(model), fields, [], {})).keys()
            ):
                raise CannotTravel(private[min(lacking)])
        return kept

    def _check_delivery(self, value: Any, serializer: str) -> None:
        """For a value that is left to the serializer. One that no annotation speaks of, such as a
        string that is marked as safe, may arrive as it would at a plain task."""
        try:
            content_type, encoding, data = codec.dumps([value], serializer)
            [arrived] = codec.loads(data, content_type, encoding, [content_type])
        except Exception as error:
            interruption.reraise(error)
            raise CannotTravel(value) from None
        textual = isinstance(value, (str, int, *kombu_json.textual_types))
        exact = isinstance(value, (*self._named, *_SEQUENCES, dict, float, *MARKED)) and not textual
        if exact and not (type(arrived) is type(value) and _is_equal(arrived, value)):
            raise CannotTravel(value)

    # Rebuilding

    def rebuild(self, flat: Any, shape: Shape) -> Any:
        if shape is None:
            return flat
        parts: list[Any] = [*shape, None, None, None]
        kind, inner, extra, private = parts[:4]
        cls: Any = self._found.get(kind) or self._find(kind)
        if cls in _LEAVES:
            leaf = _LEAVES[cls][1](flat)
            return leaf.replace(tzinfo=ZoneInfo(extra[0]), fold=extra[1]) if extra else leaf
        if cls in _SEQUENCES:
            return cls(self._rebuild_items(flat, inner))
        if cls is collections.defaultdict:
            return cls(_FACTORIES.get(extra), self._rebuild_items(flat, inner))
        if cls in _MAPPINGS:
            return cls(dict(self._rebuild_items(flat, inner)))
        if issubclass(cls, enum.Enum):
            return cls(self.rebuild(flat, inner))
        if records.field_names(cls) is None:
            named_tuple = hasattr(cls, "_make")
            return (
                cls(*self._rebuild_items(flat, inner))
                if named_tuple
                else cls(self.rebuild(flat, inner))
            )
        private = private and {name: self.rebuild(*pair) for name, pair in private.items()}
        return records.build(cls, self._rebuild_items(flat, inner), extra, private)

    def _rebuild_items(self, flat: Any, inner: Any) -> Any:
        if not inner:
            return flat
        if isinstance(flat, dict):
            return {key: self.rebuild(item, inner.get(key)) for key, item in flat.items()}
        if isinstance(inner, list):
            return [self.rebuild(item, inner[0]) for item in flat]
        return [self.rebuild(item, inner.get(str(index))) for index, item in enumerate(flat)]

    def _find(self, kind: str) -> type:
        """A class that has moved to another module is still found."""
        module, _, name = kind.partition(":")
        found = [cls for cls in _with_subclasses(self._named) if cls.__qualname__ == name]
        exact = [cls for cls in found if cls.__module__ == module]
        if not exact and len(set(found)) != 1:
            raise LookupError(f"this process has no class {module}.{name}; import it")
        self._found[kind] = (exact or found)[0]
        return self._found[kind]


def _is_structural(cls: type) -> bool:
    """An abstract collection, a protocol or a TypedDict, which says nothing of a value's class."""
    abstract = cls.__module__ in ("collections.abc", "typing", "builtins")
    return abstract or hasattr(cls, "__required_keys__") or is_protocol(cls)


def _is_equal(arrived: Any, value: Any) -> bool:
    by_identity: Any = object.__eq__
    return type(value).__eq__ is by_identity or (arrived == value) is True


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    """The given ones first."""
    classes = list(classes)
    yield from classes
    for cls in classes:
        yield from _with_subclasses(type.__subclasses__(cls))
