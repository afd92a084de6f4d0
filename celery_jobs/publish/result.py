"""The `AsyncResult` that a dispatch returns."""

from typing import Any

from celery.result import AsyncResult


class LazyResult(AsyncResult):  # type: ignore[misc]
    """Calls `AsyncResult.__init__` at the first use of an attribute that only it would set.

    Few results are ever waited on, and that call would take a tenth of a dispatch.
    """

    duplicate = False
    _is_set_up = False

    @classmethod
    def of(cls, id: str, backend: Any, ignored: bool) -> "LazyResult":
        result = object.__new__(cls)
        result.id, result.backend = id, backend
        if ignored:
            result.ignored = True
        return result

    def __getattr__(self, name: str) -> Any:
        if not self._is_set_up and "id" in (state := dict(vars(self))):
            self.__init__(state["id"], state.get("backend"))  # type: ignore[misc]
            self.__dict__.update(state, _is_set_up=True)
        return object.__getattribute__(self, name)
