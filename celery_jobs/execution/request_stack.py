"""Where a Job keeps `self.request`."""

from contextvars import ContextVar
from typing import Any

#: In a request, it says that there are no custom headers. For None, Celery would search for some.
NO_HEADERS: dict[str, Any] = {}


class RequestStack:
    """Celery's own is per thread, which hides the request from a coroutine on the event loop's.

    This one follows the context, and so threads, greenlets and asyncio tasks alike.
    """

    def __init__(self) -> None:
        self._requests: ContextVar[tuple[Any, ...]] = ContextVar("celery_jobs.requests", default=())

    def push(self, request: Any) -> None:
        if request.headers is NO_HEADERS:
            request.headers = None
        self._requests.set((*self._requests.get(), request))

    def pop(self) -> Any:
        requests = self._requests.get()
        self._requests.set(requests[:-1])
        return requests[-1] if requests else None

    @property
    def top(self) -> Any:
        requests = self._requests.get()
        return requests[-1] if requests else None

    @property
    def stack(self) -> list[Any]:
        return list(self._requests.get())

    def __len__(self) -> int:
        return len(self._requests.get())
