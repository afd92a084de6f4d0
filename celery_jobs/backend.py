"""The failed-job result backend: a layer over whichever backend the app has, or none.

It notes the exception that ends a task, also under `ignore_result`, for the finishing step to store
with the task's message. And it encrypts what the backend beneath it keeps.
"""

import copy
import sys
from functools import cache
from typing import Any

from celery import states
from celery.backends.base import Backend, DisabledBackend

from celery_jobs.encryption import results
from celery_jobs.errors import DecryptionError
from celery_jobs.lifecycle import eager
from celery_jobs.lifecycle.attempt import current_attempt
from celery_jobs.runtime import runtime_of


def protect(backend: Any) -> Any:
    """Add the layer to a backend object."""
    if isinstance(backend, Backend) and not isinstance(backend, FailedJobBackend):
        cls: Any = type(backend)
        backend.__class__ = _layered(cls)
    return backend


@cache
def _layered(cls: Any) -> type:
    return type(cls.__name__, (FailedJobBackend, cls), {"__module__": cls.__module__, "base": cls})


def _restore(rebuild: Any, *args: Any) -> Any:
    return protect(rebuild(*args))


class FailedJobBackend(Backend):  # type: ignore[misc]
    base: type

    def mark_as_failure(
        self,
        task_id: str,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Celery calls this while handling the exception, but passes a stand-in for one that it
        # cannot pickle.
        raised = sys.exc_info()[1] or exc
        if getattr(request, "is_eager", False):
            eager.keep_failure(runtime_of(self.app), request, raised)
        elif (attempt := current_attempt.get()) and attempt.id == task_id:
            attempt.error, attempt.retry_in = raised, None
        return super().mark_as_failure(task_id, exc, traceback, request, *args, **kwargs)

    def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        if not self._encrypts(request):
            return super().store_result(task_id, result, state, traceback, request, **kwargs)
        if request and self.app.conf.result_extended:
            request = copy.copy(request)
            for field in ("args", "kwargs"):
                setattr(request, field, self._seal(task_id, getattr(request, field, None)))
        traceback = traceback and self._seal(task_id, traceback)
        sealed = self._seal_result(task_id, result, state)
        super().store_result(task_id, sealed, state, traceback, request, **kwargs)
        return result

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> Any:
        if self._encrypts(request):  # Redis keeps a second copy of each member's result.
            result = self._seal_result(request.id, result, state)
        return super().on_chord_part_return(request, state, result, **kwargs)

    def _unpack_chord_result(self, member: Any, decode: Any, **kwargs: Any) -> Any:
        head, task_id, state, result = decode(member)
        opened = head, task_id, state, self._open(task_id, result)
        return super()._unpack_chord_result(opened, tuple, **kwargs)

    def meta_from_decoded(self, meta: dict[str, Any]) -> Any:
        for field in ("result", "traceback", "args", "kwargs"):
            if field in meta:
                try:
                    meta[field] = self._open(meta.get("task_id"), meta[field])
                except DecryptionError as error:
                    if meta["status"] not in states.EXCEPTION_STATES:
                        raise
                    meta[field] = error if field == "result" else None
        return super().meta_from_decoded(meta)

    def _encrypts(self, request: Any) -> bool:
        policy = runtime_of(self.app).encryption
        if not policy.keyring or isinstance(self, DisabledBackend):
            return False
        if (attempt := current_attempt.get()) and attempt.secret:
            return True
        name = getattr(request, "task", None)
        return policy.writes and (not isinstance(name, str) or policy.covers(name))

    def _seal(self, task_id: str, value: Any) -> str:
        keyring = runtime_of(self.app).settings.keyring
        return results.seal_value(keyring, task_id, value, self.serializer)

    def _seal_result(self, task_id: str, result: Any, state: str) -> Any:
        sealed = self._seal(task_id, self.encode_result(result, state))
        return results.EncryptedError(sealed) if state in states.EXCEPTION_STATES else sealed

    def _open(self, task_id: str | None, value: Any) -> Any:
        keyring = runtime_of(self.app).settings.keyring
        return results.open_value(keyring, task_id, value, self.accept)

    def __reduce__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        rebuild, (_, *rest) = super().__reduce__(*args, **kwargs)
        return _restore, (rebuild, self.base, *rest)
