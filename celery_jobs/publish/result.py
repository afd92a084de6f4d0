"""The `AsyncResult` that a dispatch returns."""

from functools import cached_property
from typing import Any

from celery.result import AsyncResult


class LazyResult(AsyncResult):  # type: ignore[misc]
    """Becomes the app's own `AsyncResult` at the first use of an attribute that only
    `AsyncResult.__init__` would set.

    Few results are ever waited on, and that call would take a tenth of a dispatch.
    """

    #: The Job, on the subclass that is made for it.
    _job: Any
    #: Does nothing, as the backend has never heard of this result. It is no Python function,
    #: because Python drops a time limit's exception that lands in a finalizer.
    __del__ = object

    @classmethod
    def of(cls, id: str) -> LazyResult:
        result = object.__new__(cls)
        result.id = id
        return result

    @cached_property
    def backend(self) -> Any:
        """Defined here because `AsyncResult` has a class attribute of this name."""
        LazyResult._set_up(self)
        return self.backend

    def __getattr__(self, name: str) -> Any:
        LazyResult._set_up(self)  # By now, another thread may have changed its class.
        return getattr(self, name)

    def _set_up(self) -> None:
        if job := getattr(type(self), "_job", None):
            assigned = dict(vars(self))
            AsyncResult.__init__(self, self.id, job.backend)
            self.ignored = job.ignore_result
            self.__dict__.update(assigned)
            self.__class__ = job.app.AsyncResult
