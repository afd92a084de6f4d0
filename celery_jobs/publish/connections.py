"""Ties an app's `jobs` broker connections to the app's own storage and settings."""

import weakref
from collections.abc import Callable
from typing import Any

from kombu.utils.uuid import uuid

from celery_jobs.runtime import Runtime
from celery_jobs.storage.url import mask_url

#: kombu rebuilds pooled connections from their arguments, and `inspect stats` shows those as JSON.
#: So a connection carries a name for its runtime, not the object.
OPTION = "jobs_app"
_runtimes: weakref.WeakValueDictionary[str, Runtime] = weakref.WeakValueDictionary()


def connection_factory(connection_class: Any, runtime: Runtime) -> Callable[..., Any]:
    name = uuid()
    _runtimes[name] = runtime

    def connect(hostname: Any = "localhost", *args: Any, **kwargs: Any) -> Any:
        url = hostname.strip() if isinstance(hostname, str) else ""
        scheme, separator, rest = url.partition("://")
        if separator and scheme.lower().partition("+")[0] == "jobs":
            # kombu would split the URL at a semicolon, even inside a password.
            hostname = f"{scheme.lower()}://{rest.replace(';', '%3B')}"
            if url == runtime.broker_url:
                hostname = mask_url(
                    hostname
                )  # `inspect stats` shows it, and the runtime has it whole.
                options = kwargs.get("transport_options") or {}
                kwargs["transport_options"] = {**options, OPTION: name}
        return connection_class(hostname, *args, **kwargs)

    return connect


def runtime_for(connection: Any) -> Runtime | None:
    return _runtimes.get(connection.transport_options.get(OPTION))
