"""Actions on queues and batches. For an operator, a typo is an error and not a quiet no-op."""

from celery_jobs import parsing
from celery_jobs.admin.selection import full_storage
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.fleet import Fleet
from celery_jobs.flow import batches
from celery_jobs.runtime import Runtime


def set_paused(runtime: Runtime, queue: str, paused: bool) -> str:
    """Pause or resume a known queue, given in any letter case. Return its exact name."""
    storage, name = full_storage(runtime), parsing.label("queue", queue)
    known = {*runtime.known_queues(), *storage.queues(), *storage.paused()}
    known.update(Fleet(storage).served_queues())
    if name not in known:
        known.update(group.queue for group in storage.failure_groups())
    alike = [name] if name in known else [one for one in known if one.lower() == name.lower()]
    if len(alike) != 1:
        names = ", ".join(sorted(known)[:20])
        raise ConfigurationError(f"There is no queue {name!r}; the queues are {names}")
    storage.set_paused(alike[0], paused)
    return alike[0]


def cancel_batch(runtime: Runtime, id: str) -> None:
    if (batch := batches.get_batch(runtime, parsing.label("id", id))) is None:
        raise JobNotFound(f"No batch has the id {id!r}")
    batch.cancel()
