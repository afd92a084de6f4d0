"""Makes Celery's `revoke` and `purge` reach the jobs that wait in storage."""

from typing import Any

from celery.app.control import Control
from celery.utils.functional import maybe_list
from kombu.serialization import prepare_accept_content

from celery_jobs import codec, parsing
from celery_jobs.encryption.formats import INERT
from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import Broker, runtime_of
from celery_jobs.storage import Change, FullStorage

#: Longer than a worker remembers a revoked id.
APPLIED_SECONDS = 7 * 24 * 3600


def applied_revoke(id: str) -> str:
    """A value that tells workers that the last revoke of this id has found its jobs.

    Workers remember a revoked id, and would otherwise drop a later job that has the same one.
    """
    return f"revoked:{id}"


def _revoke(storage: FullStorage, ids: list[str]) -> None:
    jobs = [job for job in storage.find(ids) if job.state != "failed"]
    change = Change(cancel=[job.key for job in jobs])
    change.values |= {applied_revoke(id): (None, None) for id in ids}
    change.values |= {applied_revoke(job.id): (b"1", APPLIED_SECONDS) for job in jobs}
    storage.commit(change)


class DurableRevoke(Control):  # type: ignore[misc]
    def __init__(self, app: Any = None) -> None:
        super().__init__(app)
        if (runtime := runtime_of(app)).encryption.requires:
            # Commands are not encrypted, and Celery would let them be pickles if tasks can be.
            self.mailbox.accept = {*runtime.encryption.in_clear(runtime.accept), codec.JSON}
            if not prepare_accept_content([self.mailbox.serializer]) <= INERT:
                self.mailbox.serializer = "json"

    def broadcast(self, command: str, arguments: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Workers forget a revocation after three hours or a restart; a delayed job waits longer.
        try:
            if command in ("revoke", "terminate") and (storage := self._full_storage()):
                ids = map(str, maybe_list((arguments or {}).get("task_id")) or ())
                _revoke(storage, list(filter(parsing.is_label, ids)))
        finally:
            replies = super().broadcast(command, arguments, *args, **kwargs)
        return replies

    def purge(self, connection: Any = None) -> int:
        purged: int = super().purge(connection)
        beside = runtime_of(self.app).broker is not Broker.STORAGE
        if beside and (storage := self._full_storage()):
            purged += sum(map(storage.purge, self.app.amqp.queues.consume_from))
        return purged

    discard_all = purge

    def _full_storage(self) -> FullStorage | None:
        runtime = runtime_of(self.app)
        try:
            storage = runtime.storage
            storage.check()
        except ConfigurationError:  # Then it holds no jobs, and plain tasks must keep working.
            return None
        return storage if isinstance(storage, FullStorage) else None
