"""The task ids that the caller of one dispatch has chosen, and that other jobs may have had."""

from collections import defaultdict
from itertools import batched

from celery_jobs.backend.store import ResultStore
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.publish.buffer import CHUNK_JOBS
from celery_jobs.runtime import Runtime


class ChosenIds:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        #: By id: whether a unique Job has it.
        self._is_unique: dict[str, bool] = {}
        self._by_backend = defaultdict[ResultStore, list[str]](list)

    def add(self, id: str, name: str) -> None:
        task = self._runtime.tasks.get(name)
        is_unique = bool(getattr(task, "unique", False))
        if id in self._is_unique and (is_unique or self._is_unique[id]):
            raise ConfigurationError(
                f"Two of the jobs have the task id {id!r}, and one is unique, so their results "
                "could not tell which is the duplicate; give each its own id"
            )
        self._is_unique[id] = is_unique
        if task and not task.ignore_result and isinstance(task.backend, ResultStore):
            self._by_backend[task.backend].append(id)

    def forget_failures(self) -> None:
        """Or a new job would read as cancelled or failed, as the last one of its id was."""
        for backend, ids in self._by_backend.items():
            try:
                for some in batched(ids, CHUNK_JOBS, strict=False):
                    backend.forget_failures(some)
            except QueueUnavailable as error:
                error.id = ids[0]
                raise
