"""Makes Celery a job queue you can trust."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from celery_jobs import plugin as _plugin  # noqa: F401  (registers the transport)

if TYPE_CHECKING:
    from celery_jobs.public import *  # noqa: F403
else:
    # kombu imports this package before Celery can be imported (see plugin.py).
    def __getattr__(name: str) -> Any:
        dunder = name.startswith("_") and name != "__all__"
        if not dunder and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if dunder or name not in (
            "__all__",
            *(public := import_module(f"{__name__}.public")).__all__,
        ):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(public, name)
        return value

    def __dir__() -> list[str]:
        return __getattr__("__all__")
