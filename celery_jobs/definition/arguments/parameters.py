"""The parameters of one Job's handler: packs a call for its message, and unpacks it again."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import msgspec
from kombu.exceptions import EncodeError

from celery_jobs import codec, interruption
from celery_jobs.definition.arguments import annotations, conversion
from celery_jobs.definition.arguments.annotations import MARKED, SCALARS
from celery_jobs.definition.arguments.fit import Check, check_for
from celery_jobs.definition.arguments.shapes import CannotTravel, Shape, Shapes
from celery_jobs.errors import WrongArguments

#: Where a call's `Packing` travels: in a message beside its canvas, and in the options of a step.
PACKING = "jobs_packing"


class Packing(TypedDict, total=False):
    """How to read a call's arguments. Empty where they are to be taken as they come."""

    #: By position from the end, as a chain puts the previous result in front.
    args: dict[str, Shape]
    kwargs: dict[str, Shape]
    #: Whether the others may be records that were flattened with no shape.
    loose: bool


LOOSE: Packing = {"loose": True}


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: None where there is nothing to say.
    packing: Packing | None = None

    def embedded(self) -> dict[str, Any]:
        """What it adds to the third part of a message's body."""
        return {} if self.packing is None else {PACKING: self.packing}


class Parameter(NamedTuple):
    name: str
    annotation: Any
    classes: frozenset[type]
    fits: Check


class _Layout(NamedTuple):
    """None stands for a parameter with no annotation."""

    positional: list[Parameter | None]
    rest: Parameter | None
    by_name: dict[str, Parameter | None]
    extra: Parameter | None


class Arguments:
    def __init__(self, task: Any, handler: Callable[..., Any]) -> None:
        self._task, self._handler = task, handler
        self.typed: bool = task.typed

    # The annotations are read at first use, when forward references can be resolved.

    @cached_property
    def signature(self) -> inspect.Signature:
        return annotations.signature_of(self._handler)

    @cached_property
    def _layout(self) -> _Layout:
        positional, by_name, rest, extra = [], {}, None, None
        for parameter in self.signature.parameters.values():
            read = self._read(parameter)
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = read
            elif parameter.kind is parameter.VAR_KEYWORD:
                extra = read
            else:
                positional += [read] * (parameter.kind is not parameter.KEYWORD_ONLY)
                if parameter.kind is not parameter.POSITIONAL_ONLY:
                    by_name[parameter.name] = read
        return _Layout(positional, rest, by_name, extra)

    def _read(self, parameter: inspect.Parameter) -> Parameter | None:
        if parameter.annotation is parameter.empty:
            return None
        namespace = getattr(inspect.unwrap(self._handler), "__globals__", {})
        annotation = annotations.resolve(parameter.annotation, namespace)
        if self._task.bulk:  # Mapping[str, Payload]
            annotation = (*typing.get_args(annotation), Any, Any)[1]
        if annotation is Any or annotation is object:
            return None
        if parameter.default is None:
            annotation = typing.Optional[annotation]  # noqa: UP045  (`|` refuses some annotations)
        classes = frozenset(annotations.classes_in(annotation))
        return Parameter(parameter.name, annotation, classes, check_for(annotation))

    @cached_property
    def annotated(self) -> list[Parameter]:
        positional, rest, by_name, extra = self._layout
        return list(filter(None, [*positional, rest, *by_name.values(), extra]))

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(cls for parameter in self.annotated for cls in parameter.classes)

    @cached_property
    def could_be_converted(self) -> bool:
        """Whether a message with no packing could be taken for one that needs converting."""
        return any(map(self._needs_carrying, self.annotated))

    def _needs_carrying(self, parameter: Parameter) -> bool:
        delivered = {*SCALARS, list, dict, *(MARKED if self._task.serializer == "json" else ())}
        return not parameter.classes <= delivered

    def _places(self, call: Call, ahead: int) -> Iterator[tuple[Any, Any, Parameter | None]]:
        """The index from the end, or the name, of each argument; its value; its parameter."""
        positional, rest, by_name, extra = self._layout
        for index, value in enumerate(call.args):
            parameter = positional[index + ahead] if index + ahead < len(positional) else rest
            yield index - len(call.args), value, parameter
        for name, value in call.kwargs.items():
            yield name, value, by_name.get(name, extra)

    # Sending

    def pack(self, call: Call, serializer: str, *, ahead: int = 0, check: bool = True) -> Call:
        """`ahead` counts the arguments that a canvas will put in front. Without `check`, a call
        that does not fit is left for its own job to fail on."""
        if not self.annotated:
            return call
        if call.packing and ("args" in call.packing or "kwargs" in call.packing):
            return call  # It is packed already.
        packing: Any = dict(call.packing or {})
        args, kwargs = list(call.args), dict(call.kwargs)
        for place, value, parameter in self._places(call, ahead):
            if not parameter or (type(value) is parameter.annotation and type(value) in SCALARS):
                continue
            if self.typed and check and not parameter.fits(value):
                raise self._misfit(parameter, value)
            flat, shape = self._flatten(parameter, value, serializer, check)
            if shape:
                part = "kwargs" if isinstance(place, str) else "args"
                values: Any = kwargs if isinstance(place, str) else args
                values[place], packing.setdefault(part, {})[str(place)] = flat, shape
        if "args" in packing or "kwargs" in packing:
            return Call(args, kwargs, packing)
        return Call(call.args, call.kwargs, packing if self.could_be_converted else None)

    def _flatten(self, parameter: Parameter, value: Any, serializer: str, check: bool) -> Any:
        if serializer == "pickle":
            return value, None
        if not self.typed and (not self._needs_carrying(parameter) or can_write(value, serializer)):
            return value, None
        if (data := codec.plain_json(value)) and b"__type__" not in data:
            return value, None  # Found out many times faster than by a walk through it.
        try:
            return self._shapes.flatten(value, serializer)
        except CannotTravel as error:
            if not check:
                return value, None
            raise WrongArguments(
                f"{self._task.name}: `{parameter.name}` holds a value of class {error}, which "
                f"{serializer} cannot deliver as it is; pass plain data, or a dataclass or model "
                "that the annotation names"
            ) from None
        except RecursionError:
            raise WrongArguments(
                f"{self._task.name}: `{parameter.name}` holds itself, or is nested too deeply"
            ) from None

    def _misfit(self, parameter: Parameter, value: Any) -> WrongArguments:
        """It names no value: that may be a secret, and the error is logged in clear."""
        wanted = annotations.text_of(parameter.annotation)
        got = "None" if value is None else type(value).__name__
        named = {dict if annotations.is_typed_dict(cls) else cls for cls in parameter.classes}
        if type(value) in (list, tuple, set, dict) and (
            type(value) in named or parameter.fits(type(value)())
        ):
            lacks = ", or that lacks a key" * (type(value) is dict)
            problem = f"a {got} whose items do not fit{lacks}; correct it, or widen the annotation"
        elif value is None:
            problem = f"None; write `{wanted} | None`"
        else:
            problem = f"`{got}`; pass a `{wanted}`, or change the annotation"
        return WrongArguments(
            f"{self._task.name}: `{parameter.name}` is annotated `{wanted}` but got {problem}"
        )

    # Receiving

    def restore(self, call: Call) -> Call:
        """Rebuild the arguments that have a shape."""
        packing = call.packing
        if not packing or not ("args" in packing or "kwargs" in packing):
            return call
        args, kwargs = list(call.args), dict(call.kwargs)
        try:
            for place, shape in packing.get("args", {}).items():
                args[int(place)] = self._shapes.rebuild(args[int(place)], shape)
            for name, shape in packing.get("kwargs", {}).items():
                kwargs[name] = self._shapes.rebuild(kwargs[name], shape)
        except Exception as error:  # A class's own code may raise anything.
            interruption.reraise(error)
            raise WrongArguments(
                f"{self._task.name}: its arguments cannot be rebuilt: {error}"
            ) from None
        return Call(args, kwargs, LOOSE if packing.get("loose") else {})

    def unpack(self, call: Call) -> Call:
        """The call as the handler gets it. Plain data where the annotation asks for more comes
        from a sender that does not know the Job, or out of a result backend, and is converted."""
        all_plain, call = call.packing == LOOSE, self.restore(call)
        if not (self.annotated and (self.typed or call.packing == LOOSE)):
            return call
        for place, value, parameter in self._places(call, 0):
            if parameter and (
                (all_plain and self._needs_carrying(parameter)) or not parameter.fits(value)
            ):
                args, kwargs = list(call.args), dict(call.kwargs)
                values: Any = kwargs if isinstance(place, str) else args
                values[place] = self._convert(parameter, value)
                call = Call(args, kwargs, {})
        return call

    def _convert(self, parameter: Parameter, value: Any) -> Any:
        if not (self.typed or self._needs_carrying(parameter)):
            return value
        try:
            return conversion.from_plain(value, parameter.annotation)
        except msgspec.ValidationError as error:
            if not self.typed or parameter.fits(value):
                return value
            where = str(error).partition(" - at ")[2]
            misfit = self._misfit(parameter, value)
            raise WrongArguments(f"{misfit} (at {where})" if where else str(misfit)) from None


def can_write(value: Any, serializer: str) -> bool:
    try:
        codec.dumps(value, serializer)
    except EncodeError:
        return False
    return True
