"""Annotations and classes that are easy to misread."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import re
from typing import Generic, NotRequired, Required, TypeVar
from zoneinfo import ZoneInfo

import pytest
from typing_extensions import TypedDict

from celery_jobs import Job, WrongArguments
from tests.definition.test_routes import store
from tests.definition.values import Base, Safe, Status, Sub

T, Bound = TypeVar("T"), TypeVar("Bound", bound=Base)
BERLIN = ZoneInfo("Europe/Berlin")


class Mail(TypedDict):
    to: str
    copy: NotRequired[Base]


class Patch(TypedDict, total=False):
    id: Required[int]
    name: str


class Page(TypedDict, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Derived:
    id: int
    seed: dataclasses.InitVar[int]

    def __post_init__(self, seed):
        self.twice = seed * 2


@dataclasses.dataclass
class Compiled:
    text: str

    def __post_init__(self):
        self.pattern = re.compile(self.text)


@dataclasses.dataclass
class Rows(list):
    name: str


@pytest.fixture
def define(site):
    """A Job with this annotation, and the list of what it gets."""

    def define(annotation, typed=True):
        got = []

        def work(value):
            got.append(value)

        work.__annotations__ = {"value": annotation}
        site.configure(jobs_key=None)
        return site.app.task(base=Job, typed=typed, name="job", shared=False)(work), got

    return define


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Mail, {"to": "a"}),
        (Mail, {"to": "a", "copy": Sub(1)}),
        (Patch, {"id": 1}),
        (Bound, Sub(1)),
        (Page[Base], {"items": [Base(1)]}),
        (Derived, Derived(1, 2)),
        (Compiled, Compiled("a+")),
        (datetime.datetime, datetime.datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)),
        (datetime.time, datetime.time(9, tzinfo=BERLIN)),
    ],
)
def test_it_arrives_whole(site, define, annotation, value):
    job, got = define(annotation)
    job.delay(value)
    site.jobs.process()
    assert repr(got) == repr([value])
    assert getattr(got[0], "__dict__", None) == getattr(value, "__dict__", None)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Patch, {"name": "a"}, "lacks a key"),
        (Mail, {"to": "a", "copy": 1}, "items do not fit"),
        (Bound, 1, "got `int`"),
        (Rows, Rows("a"), "class Rows"),
    ],
)
def test_it_is_refused(define, annotation, value, message):
    with pytest.raises(WrongArguments, match=message):
        define(annotation)[0].delay(value)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("annotation", "stored", "value"),
    [
        (Bound, '{"id": 1}', Base(1)),
        (Page[Base], '{"items": [{"id": 1}], "next": 2}', {"items": [Base(1)], "next": 2}),
        (bytearray, '"YQ=="', bytearray(b"a")),
        (dict[Status, int], '{"new": 1}', {Status.NEW: 1}),
        (collections.Counter[str], '{"a": 1}', {"a": 1}),
        (Safe, '"a"', "a"),
    ],
)
def test_what_was_stored_with_no_packing_is_converted(
    site, define, annotation, stored, value, typed
):
    _, got = define(annotation, typed)
    store(site, "job", f"[[{stored}], {{}}, {{}}]".encode(), {"jobs_max_attempts": 3})
    site.jobs.process()
    assert repr(got) == repr([value])
