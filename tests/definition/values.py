"""Classes that arguments are made of, and strategies that draw an annotation with a value."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid
from typing import Any, Literal, NamedTuple, Optional, TypedDict

import msgspec
import pydantic
from hypothesis import strategies as st


class Event(TypedDict):
    id: str


class Safe(str):
    pass


class Count(int):
    pass


class Colour(enum.Enum):
    RED = 1
    BLUE = (0, "b")


class Status(str, enum.Enum):
    NEW = "new"


class Point(NamedTuple):
    x: int
    y: Any


class Multi(dict):
    """Like Django's QueryDict, it shows other items than it holds."""

    def items(self):
        return [(key, value[-1]) for key, value in super().items()]


@dataclasses.dataclass
class Base:
    id: int


@dataclasses.dataclass
class Sub(Base):
    coupon: Any = None


@dataclasses.dataclass(frozen=True)
class Doubling:
    n: int

    def __post_init__(self):
        object.__setattr__(self, "n", self.n * 2)


class Struct(msgspec.Struct, frozen=True, rename="camel"):
    user_id: int


class Model(pydantic.BaseModel, extra="allow"):
    user_id: int = pydantic.Field(0, serialization_alias="userId")
    token: str = pydantic.Field("", exclude=True)
    name: str | None = pydantic.Field(None, alias="Name")
    secret: pydantic.SecretStr | None = None
    url: pydantic.AnyUrl | None = None
    base: Base | None = None
    _note: str = ""

    @pydantic.field_validator("token")
    @classmethod
    def sign(cls, token):
        return f"{token}!"


class SubModel(Model):
    coupon: str = ""


class Ids(pydantic.RootModel[list[int]]):
    pass


def noted(model, note):
    model._note = note
    return model


text = st.text("abé_", max_size=3) | st.just("__type__")
integers = st.integers(-(2**40), 2**40)
bases = st.builds(Base, integers) | st.builds(Sub, integers, text | st.tuples(integers))
model_fields = st.fixed_dictionaries(
    {},
    optional={
        "user_id": integers,
        "token": text,
        "Name": text,
        "secret": text,
        "url": st.just("https://example.com/a"),
        "base": bases,
        "more": text,
    },
)
models = st.builds(
    lambda cls, fields, note: noted(cls(**fields), note),
    st.sampled_from([Model, SubModel]),
    model_fields,
    text,
)
zones = st.sampled_from([None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=2))])

HASHABLE = [
    (str, text | text.map(Safe) | st.just(Status.NEW)),
    (int, integers | integers.map(Count) | st.booleans()),
    (float, st.floats(allow_nan=False) | integers),
    (bytes, st.binary(max_size=3)),
    (type(None), st.none()),
    (uuid.UUID, st.uuids()),
    (decimal.Decimal, st.decimals(-99, 99, places=2)),
    (datetime.datetime, st.datetimes(timezones=zones)),
    (datetime.date, st.dates()),
    (datetime.timedelta, st.timedeltas()),
    (pathlib.Path, st.just(pathlib.Path("a/b"))),
    (Colour, st.sampled_from(Colour)),
    (Status, st.just(Status.NEW)),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (Doubling, st.builds(Doubling, integers)),
    (Struct, st.builds(Struct, integers)),
]
OTHERS = [
    (Base, bases),
    (Model, models),
    (Ids, st.lists(integers, max_size=2).map(Ids)),
    (Point, st.builds(Point, integers, text | st.frozensets(integers, max_size=2))),
    (Event, st.fixed_dictionaries({"id": text}, optional={"amount": integers})),
    (dict, st.dictionaries(integers | text, text, max_size=2).map(collections.OrderedDict)),
    (dict, st.just(collections.defaultdict(list, a=[1])) | st.just(collections.Counter("aab"))),
]


def _nested(kinds):
    keys = st.sampled_from(HASHABLE)
    return st.one_of(
        kinds.map(lambda k: (list[k[0]], st.lists(k[1], max_size=3))),
        kinds.map(lambda k: (tuple[k[0], ...], st.lists(k[1], max_size=3).map(tuple))),
        kinds.map(lambda k: (Optional[k[0]], st.none() | k[1])),  # noqa: UP045
        keys.map(lambda k: (set[k[0]], st.sets(k[1], max_size=3))),
        st.builds(lambda a, b: (Optional[a[0]] | b[0], a[1] | b[1]), kinds, kinds),  # noqa: UP045
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), kinds, kinds),
        st.builds(
            lambda k, v: (dict[k[0], v[0]], st.dictionaries(k[1], v[1], max_size=2)), keys, kinds
        ),
    )


#: An annotation, and a strategy for the values that fit it.
kinds = st.recursive(st.sampled_from(HASHABLE + OTHERS), _nested, max_leaves=4)
fitting = kinds.flatmap(lambda kind: st.tuples(st.just(kind[0]), kind[1]))
odd_values = st.sampled_from([Multi(a=[1, 2]), {"form": Multi(a=[1, 2])}, {"n": float("inf")}])
#: Most of these annotations are wrong for their value.
mixed = st.tuples(
    kinds.map(lambda kind: kind[0]) | st.sampled_from([Any, dict, "Unimported"]),
    fitting.map(lambda pair: pair[1]) | odd_values,
)


def portrait(value, exact=True):
    """Equal for values that are equal and of the same classes, at every depth."""
    cls = type(value)
    if not exact and cls in (Safe, Count, Status):  # These may arrive as the plain kind.
        return portrait(value.real if cls is Count else "".join([value, ""]))
    if isinstance(value, dict):
        pairs = [(portrait(k, exact), portrait(v, exact)) for k, v in dict.items(value)]
        return cls, pairs, getattr(value, "default_factory", None)
    if isinstance(value, list | tuple | set | frozenset):
        items = [portrait(item, exact) for item in value]
        return cls, sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, pydantic.BaseModel):
        return cls, portrait(dict(value), exact), value.model_fields_set, value.__pydantic_private__
    if dataclasses.is_dataclass(value):
        return cls, portrait(vars(value), exact)
    return cls, value
