"""Checks a Job's arguments against its annotations, and rebuilds them for the handler."""

import datetime
import decimal
import inspect
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from kombu.utils import json as kombu_json
from msgspec import inspect as info

from celery_jobs.errors import WrongArguments

#: Celery's JSON and pickle carry these as they are, also inside an untyped dict.
_CARRIED = (bytes, datetime.datetime, datetime.date, datetime.time, uuid.UUID, decimal.Decimal)
_CLASSES = (info.CustomType, info.DataclassType, info.EnumType, info.StructType)
_SCALARS = (str, int, float, bool)


def _is_model(cls: Any) -> bool:
    return hasattr(cls, "model_validate") or hasattr(cls, "parse_obj")


def encode_other(value: Any) -> Any:
    """For what msgspec does not know: Pydantic models, and whatever Celery's JSON can write."""
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, round_trip=True)
    if _is_model(value):
        return value.dict(by_alias=True)
    if hasattr(value, "get_secret_value"):  # Pydantic's own JSON would send its asterisks.
        return value.get_secret_value()
    if type(value).__module__.startswith(
        ("pydantic", "pathlib", "ipaddress")
    ):  # URLs and the like.
        return str(value)
    return kombu_json.JSONEncoder().default(value)


def _decode_hook(cls: Any, value: Any) -> Any:
    if hasattr(cls, "model_validate") and not isinstance(value, cls):
        # As JSON, because a strict model takes a list for a tuple, or text for a date, only there.
        return cls.model_validate_json(msgspec.json.encode(value, enc_hook=encode_other))
    return value if isinstance(value, cls) else cls.parse_obj(value)


def _parts(node: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(node, info.Type | info.Field) and id(node) not in seen:
        seen.add(id(node))
        yield node
        for child in msgspec.structs.astuple(node):
            for one in child if isinstance(child, tuple) else [child]:
                yield from _parts(one, seen)


class Parameter(NamedTuple):
    name: str
    annotation: Any

    @classmethod
    def of(cls, name: str, annotation: Any) -> "Parameter | None":
        """None where the annotation says nothing that can be checked."""
        try:
            parts = list(_parts(info.type_info(annotation), set()))
        except (TypeError, NameError):
            return None
        custom = [part.cls for part in parts if isinstance(part, info.CustomType)]
        if isinstance(parts[0], info.AnyType) or not all(map(_is_model, custom)):
            return None
        # Later steps of a chain travel inside the first one's message, as they were written.
        for part in parts:
            if isinstance(part, _CLASSES) and part.cls not in kombu_json._encoders:
                kombu_json.register_type(part.cls, None, _to_json)
        return cls(name, annotation)

    def load(self, value: Any) -> Any:
        if type(value) is self.annotation and self.annotation in _SCALARS:
            return value
        try:
            return msgspec.convert(value, self.annotation, dec_hook=_decode_hook, str_keys=True)
        except msgspec.ValidationError as error:
            raise WrongArguments(
                f"Argument {self.name!r} does not fit its annotation: {error}"
            ) from None

    def dump(self, value: Any, carried: Sequence[type]) -> Any:
        if type(value) not in _SCALARS:
            try:
                value = msgspec.to_builtins(
                    value, builtin_types=carried, enc_hook=encode_other, str_keys=True
                )
            except TypeError as error:
                raise WrongArguments(f"Argument {self.name!r} cannot be sent: {error}") from None
        self.load(value)
        return value


def _to_json(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=_CARRIED, enc_hook=encode_other, str_keys=True)


class Arguments:
    """The parameters of one handler."""

    def __init__(self, handler: Callable[..., Any], bulk: bool) -> None:
        self._handler, self._bulk = handler, bulk
        self.signature = inspect.signature(handler)

    @cached_property
    def _typed(
        self,
    ) -> tuple[
        list[Parameter | None], Parameter | None, dict[str, Parameter | None], Parameter | None
    ]:
        """Positional ones, *args, those by name, and **kwargs. Late, for forward references."""
        positional, by_name, rest, extra = [], {}, None, None
        for name, parameter in self.signature.parameters.items():
            annotation = self._annotation(parameter)
            if self._bulk:  # Mapping[str, Payload]
                annotation = (*typing.get_args(annotation), Any, Any)[1]
            typed = Parameter.of(name, annotation)
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = typed
            elif parameter.kind is parameter.VAR_KEYWORD:
                extra = typed
            else:
                by_name[name] = typed
                positional += [typed] * (parameter.kind is not parameter.KEYWORD_ONLY)
        return positional, rest, by_name, extra

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        # One at a time: a name that is imported only for type checkers must not spoil the others.
        holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
        namespace = getattr(inspect.unwrap(self._handler), "__globals__", {})
        try:
            annotation = typing.get_type_hints(holder, namespace, namespace, include_extras=True)[
                "it"
            ]
            return annotation | None if parameter.default is None else annotation
        except (NameError, TypeError, AttributeError, SyntaxError):
            return Any

    @cached_property
    def is_typed(self) -> bool:
        positional, rest, by_name, extra = self._typed
        return any([*positional, rest, *by_name.values(), extra])

    def _map(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[Parameter, Any], Any],
    ) -> tuple[Any, Any]:
        positional, rest, by_name, extra = self._typed
        typed = [*positional, *[rest] * (len(args) - len(positional))]
        return (
            tuple(
                [convert(p, value) if p else value for p, value in zip(typed, args, strict=False)]
            ),
            {k: convert(p, v) if (p := by_name.get(k, extra)) else v for k, v in kwargs.items()},
        )

    def dump(self, args: Any, kwargs: Any, serializer: str | None) -> tuple[Any, Any]:
        if not self.is_typed:
            return args, kwargs
        carried = _CARRIED if serializer in ("json", "pickle") else (bytes,)
        return self._map(args or (), kwargs or {}, lambda typed, value: typed.dump(value, carried))

    def load(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return self._map(args, kwargs, Parameter.load) if self.is_typed else (args, kwargs)

    def load_payload(self, payload: Any) -> Any:
        """One item of a bulk Job's mapping."""
        return self.load([payload], {})[0][0] if self.is_typed else payload
