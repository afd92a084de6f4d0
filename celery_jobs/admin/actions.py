"""`JobQueue` methods as an operator needs them: a typo is an error, not a quiet no-op."""

from celery_jobs import parsing
from celery_jobs.admin.selection import full_storage
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import require_full
from celery_jobs.worker import heartbeat


def cancel_one(runtime: Runtime, id: str) -> None:
    if not JobQueue.of(runtime.app).cancel(id):
        later = runtime.broker is Broker.OTHER
        raise JobNotFound(
            f"No unfinished job in the storage has the id {id.strip()!r}"
            + "; if it is still in the broker, it is cancelled on arrival" * later
        )


def set_paused(runtime: Runtime, queue: str, paused: bool) -> str:
    """Return the queue's name as it is spelled."""
    storage, name = require_full(runtime.storage, "pause()"), parsing.label("queue", queue)
    known = {*runtime.known_queues(), *full_storage(runtime).queues(), *storage.paused()}
    known.update(one for worker in heartbeat.workers(storage) for one in worker["queues"])
    if name not in known:
        known.update(group.queue for group in full_storage(runtime).failure_groups())
    alike = [name] if name in known else [one for one in known if one.lower() == name.lower()]
    if len(alike) != 1:
        names = ", ".join(sorted(known)[:20])
        raise ConfigurationError(f"There is no queue {name!r}; the queues are {names}")
    storage.set_paused(alike[0], paused)
    return alike[0]
