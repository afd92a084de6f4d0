"""Celery signals for the life of a Job. Their sender is its task, and None for `queue_empty`.

`job_processing` is sent where the job runs. The others are sent once the storage has the outcome,
by the process that holds the claim: under the prefork pool, that is the worker's main process.
"""

from celery.utils.dispatch import Signal

job_processing = Signal(name="job_processing", providing_args={"id", "name", "queue", "attempt"})
job_completed = Signal(
    name="job_completed", providing_args={"id", "name", "queue", "duration_ms", "pending"}
)
job_failed = Signal(
    name="job_failed",
    providing_args={"id", "name", "queue", "error", "will_retry", "attempts", "pending"},
)
queue_empty = Signal(name="queue_empty", providing_args={"queue", "processed_count"})
