"""The same work in both forms of a Job. It notes what it was given."""

from celery import shared_task

from celery_jobs import Job, Unique
from tests.definition.values import Base, Sub
from tests.support import shop

APP = "tests.definition.jobs:app"


def note(task, *values):
    shop.write(task.app, "got", repr(values))


class Typed(Job):
    name = "typed"
    retry_delay = 0

    def handle(self, first: int | list[int], item: Base, again: bool = False):
        note(self, first, item)
        if again:
            self.retry(kwargs={**self.request.kwargs, "again": False})
        return 1


@shared_task(base=Job, name="untyped", bind=True, retry_delay=0)
def untyped(self, first: int | list[int], item: Base, again: bool = False):
    return Typed.handle(self, first, item, again)


class OnError(Job):
    name = "on_error"

    def handle(self, task_id: str, item: Base):
        note(self, item)


@shared_task(base=Job, name="in_place", typed=True)
def in_place(request, exc: Exception, traceback: str, item: Base):
    note(in_place, item)


class Make(Job):
    name = "make"

    def handle(self, id: int | None):
        note(self, id)
        return id and Sub(id, "x")


class Keyed(Job):
    name = "keyed"
    max_attempts = 1
    unique = Unique(key=lambda item: item.id)

    def handle(self, item: Base):
        note(self, item)


class Items(Job):
    name = "items"
    bulk = True

    def handle(self, items: dict[str, Base]):
        note(self, *items.values())


def __getattr__(name):
    if name == "app":
        return shop.app
    raise AttributeError(name)
