"""Makes Celery a job queue you can trust."""

from celery_jobs import plugin as _plugin  # noqa: F401  (registers the transport)

# These are lazy because kombu imports this package before Celery can be imported (see plugin.py).
lazy from celery_jobs import events
lazy from celery_jobs.attempt_errors import AttemptError
lazy from celery_jobs.errors import (
    ChordFailed,
    ConfigurationError,
    Contention,
    DecryptionError,
    JobNotFound,
    NotInJob,
    NotListable,
    PayloadTooLarge,
    QueueUnavailable,
    ResultDropped,
    StorageRefused,
    UnreadableMessage,
    WrongArguments,
)
lazy from celery_jobs.execution.context import JobContext, context
lazy from celery_jobs.execution.verdicts import Abort, JobResult, Release
lazy from celery_jobs.facade import (
    adispatch,
    batch,
    cancel,
    delete_failed,
    dispatch,
    dispatch_many,
    failed,
    flush_failed,
    get,
    get_batch,
    history,
    listen,
    pause,
    pending,
    pending_count,
    process,
    resume,
    retry_failed,
    run_now,
    runner,
    running,
)
lazy from celery_jobs.flow.batches import Batch, BatchStatus
lazy from celery_jobs.flow.concurrency import Concurrency
lazy from celery_jobs.flow.debounce import Debounce
lazy from celery_jobs.flow.throttle import Throttle
lazy from celery_jobs.flow.unique import Unique
lazy from celery_jobs.installer import install
lazy from celery_jobs.job import Job
lazy from celery_jobs.listener import Event
lazy from celery_jobs.queue import JobQueue
lazy from celery_jobs.queued_job import QueuedJob
lazy from celery_jobs.storage.base import Storage
lazy from celery_jobs.worker.pool.pool import Pool
lazy from celery_jobs.worker.runner import Runner

__all__ = [
    "Abort",
    "AttemptError",
    "Batch",
    "BatchStatus",
    "ChordFailed",
    "Concurrency",
    "ConfigurationError",
    "Contention",
    "Debounce",
    "DecryptionError",
    "Event",
    "Job",
    "JobContext",
    "JobNotFound",
    "JobQueue",
    "JobResult",
    "NotInJob",
    "NotListable",
    "PayloadTooLarge",
    "Pool",
    "QueueUnavailable",
    "QueuedJob",
    "Release",
    "ResultDropped",
    "Runner",
    "Storage",
    "StorageRefused",
    "Throttle",
    "Unique",
    "UnreadableMessage",
    "WrongArguments",
    "adispatch",
    "batch",
    "cancel",
    "context",
    "delete_failed",
    "dispatch",
    "dispatch_many",
    "events",
    "failed",
    "flush_failed",
    "get",
    "get_batch",
    "history",
    "install",
    "listen",
    "pause",
    "pending",
    "pending_count",
    "process",
    "resume",
    "retry_failed",
    "run_now",
    "runner",
    "running",
]
