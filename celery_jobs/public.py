"""The public names. `celery_jobs` loads this module when the first of them is used."""

from celery_jobs import events
from celery_jobs.attempt_errors import AttemptError
from celery_jobs.errors import (
    ChordFailed,
    ConfigurationError,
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
from celery_jobs.execution.context import JobContext, context
from celery_jobs.execution.verdicts import Abort, JobResult, Release
from celery_jobs.facade import (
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
    listen,
    pause,
    pending,
    pending_count,
    process,
    resume,
    retry_failed,
    runner,
)
from celery_jobs.flow.batches import Batch, BatchStatus
from celery_jobs.flow.concurrency import Concurrency
from celery_jobs.flow.debounce import Debounce
from celery_jobs.flow.throttle import Throttle
from celery_jobs.flow.unique import Unique
from celery_jobs.installer import install
from celery_jobs.job import Job
from celery_jobs.listener import Event
from celery_jobs.queue import JobQueue
from celery_jobs.queued_job import QueuedJob
from celery_jobs.storage.base import Storage
from celery_jobs.worker.pool.pool import Pool
from celery_jobs.worker.runner import Runner

__all__ = [
    "Abort",
    "AttemptError",
    "Batch",
    "BatchStatus",
    "ChordFailed",
    "Concurrency",
    "ConfigurationError",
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
    "install",
    "listen",
    "pause",
    "pending",
    "pending_count",
    "process",
    "resume",
    "retry_failed",
    "runner",
]
