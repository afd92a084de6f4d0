"""Makes Celery a job queue you can trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_jobs import plugin as _plugin  # noqa: F401  (registers the transport)

# Names load on first use: kombu imports this package before Celery can be imported (see plugin.py).
_MODULES = {
    "errors": (
        "ChordFailed ConfigurationError DecryptionError JobNotFound NotListable PayloadTooLarge "
        "QueueUnavailable UnreadableMessage"
    ),
    "facade": (
        "delete_failed dispatch dispatch_many failed flush_failed get pending pending_count "
        "process retry_failed"
    ),
    "job": "Job",
    "lifecycle.history": "AttemptError",
    "queue": "JobQueue",
    "queued_job": "QueuedJob",
    "storage.base": "Storage",
    "wiring": "install",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if TYPE_CHECKING:
    from celery_jobs.errors import ChordFailed as ChordFailed
    from celery_jobs.errors import ConfigurationError as ConfigurationError
    from celery_jobs.errors import DecryptionError as DecryptionError
    from celery_jobs.errors import JobNotFound as JobNotFound
    from celery_jobs.errors import NotListable as NotListable
    from celery_jobs.errors import PayloadTooLarge as PayloadTooLarge
    from celery_jobs.errors import QueueUnavailable as QueueUnavailable
    from celery_jobs.errors import UnreadableMessage as UnreadableMessage
    from celery_jobs.facade import delete_failed as delete_failed
    from celery_jobs.facade import dispatch as dispatch
    from celery_jobs.facade import dispatch_many as dispatch_many
    from celery_jobs.facade import failed as failed
    from celery_jobs.facade import flush_failed as flush_failed
    from celery_jobs.facade import get as get
    from celery_jobs.facade import pending as pending
    from celery_jobs.facade import pending_count as pending_count
    from celery_jobs.facade import process as process
    from celery_jobs.facade import retry_failed as retry_failed
    from celery_jobs.job import Job as Job
    from celery_jobs.lifecycle.history import AttemptError as AttemptError
    from celery_jobs.queue import JobQueue as JobQueue
    from celery_jobs.queued_job import QueuedJob as QueuedJob
    from celery_jobs.storage.base import Storage as Storage
    from celery_jobs.wiring import install as install
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
