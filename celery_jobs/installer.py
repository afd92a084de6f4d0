"""`install`: puts this library's parts into a Celery app's extension points."""

import threading
from functools import cache
from typing import Any

from celery import Celery
from celery.app import backends
from kombu.utils.imports import symbol_by_name

from celery_jobs import backend
from celery_jobs.backend.chords import StorageBackend
from celery_jobs.control import DurableRevoke
from celery_jobs.errors import ConfigurationError
from celery_jobs.publish import transactions
from celery_jobs.publish.amqp import Publishing
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Broker, Runtime, find_runtime, runtime_of
from celery_jobs.storage import Storage
from celery_jobs.worker.step import JobsStep

_installing = threading.Lock()


def install(app: Celery, *, storage: Storage | None = None) -> JobQueue:
    """Set up `app` and return its `JobQueue`. This reads no setting and opens no connection."""
    if not isinstance(app, Celery):
        raise TypeError(f"install() takes a Celery app, not a {type(app).__name__}")
    if storage is not None and not isinstance(storage, Storage):
        raise TypeError(
            f"storage is a {type(storage).__name__}; pass a Storage object, or put a URL in the "
            "jobs_database_url setting"
        )
    with _installing:
        if runtime := find_runtime(app):
            if storage is not None and storage is not runtime.given_storage:
                raise ConfigurationError("install() was already called with another storage")
            return JobQueue.of(app)
        used = [name for name in ("amqp", "control") if name in vars(app)]
        if used or app._backend is not None:
            raise ConfigurationError(
                f"install() came too late: app.{(used or ['backend'])[0]} is already in use, and "
                "would go unprotected; call install(app) right after creating the app"
            )
        app.amqp_cls = _AMQPFactory(app.amqp_cls, storage)
        app.control_cls = _Factory(DurableRevoke, app.control_cls)
        app.backend_cls = _BackendFactory(app.backend_cls, app)
        app.steps["worker"].add(JobsStep)
        transactions.load()  # SQLAlchemy's has to see a transaction begin.
        return JobQueue.of(app)


@cache
def _combine(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _Factory:
    """Stands where Celery expects a class. Unlike a class made on the fly it can be pickled, which
    is how an app reaches its pool under the spawn start method."""

    def __init__(self, mixin: type, base: Any) -> None:
        self.mixin, self.base = mixin, base

    def __call__(self, app: Celery) -> Any:
        return _combine(self.mixin, symbol_by_name(self.base))(app=app)


class _AMQPFactory(_Factory):
    def __init__(self, base: Any, storage: Storage | None) -> None:
        super().__init__(Publishing, base)
        self.storage = storage
        self.runtime: Runtime | None = None

    def runtime_for(self, app: Celery) -> Runtime:
        self.runtime = self.runtime or Runtime(app, self.storage)
        return self.runtime

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.base, self.storage)


class _BackendFactory:
    def __init__(self, chosen: Any, app: Celery | None = None) -> None:
        self.chosen, self.app = chosen, app

    def __call__(self, app: Celery, url: None = None) -> Any:
        chosen = self._choice()
        word = chosen.strip().lower() if isinstance(chosen, str) else ""
        if word in ("jobs", "jobs://"):
            return backend.protect(StorageBackend(app=app, url="jobs://"))
        if word.startswith("jobs+"):
            raise ConfigurationError('result_backend takes no jobs+…:// URL; set it to "jobs"')
        if word.startswith("rpc") and runtime_of(app).broker is Broker.STORAGE:
            raise ConfigurationError(
                'rpc:// results need a message broker; set result_backend = "jobs"'
            )
        cls, inner_url = backends.by_url(chosen, app.loader)
        return backend.protect(cls(app=app, url=inner_url))

    def _choice(self) -> Any:
        return self.chosen or (self.app and self.app.conf.result_backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # An unpickled app gets this object as its result_backend setting.
        return type(self), (self._choice(),)
