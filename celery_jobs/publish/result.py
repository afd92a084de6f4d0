"""The `AsyncResult` that a dispatch returns."""

from typing import Any

from celery.result import AsyncResult


class LazyResult(AsyncResult):  # type: ignore[misc]
    """Calls `AsyncResult.__init__` at the first use of an attribute that only it would set.

    Few results are ever waited on, and that call would take a tenth of a dispatch.
    """

    #: The Job, on the subclass that is made for it.
    _job: Any
    _is_set_up = False

    @classmethod
    def of(cls, id: str) -> "LazyResult":
        result = object.__new__(cls)
        result.id = id
        return result

    @property
    def backend(self) -> Any:
        """Defined here because `AsyncResult` has a class attribute of this name."""
        return self.__dict__.get("backend") or self.__dict__.setdefault(
            "backend", self._job.backend
        )

    @backend.setter
    def backend(self, backend: Any) -> None:
        self.__dict__["backend"] = backend

    def __getattr__(self, name: str) -> Any:
        if not self._is_set_up and "id" in (state := dict(vars(self))):
            self.__init__(state["id"], self.backend)  # type: ignore[misc]
            self.ignored = self._job.ignore_result
            self.__dict__.update(state, _is_set_up=True)
        return object.__getattribute__(self, name)

    def __del__(self) -> None:
        if "backend" in self.__dict__:  # Otherwise the backend has never heard of it.
            super().__del__()
