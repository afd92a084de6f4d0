"""The layer of the result backend that encrypts results, and believes only encrypted ones."""

import copy
import pickle
from typing import Any

from celery import states
from celery.backends.base import Backend, DisabledBackend, decompress_payload

from celery_jobs.encryption import formats, results
from celery_jobs.encryption.policy import Policy
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.encryption.results import Place
from celery_jobs.errors import DecryptionError
from celery_jobs.execution.attempt import current_attempt
from celery_jobs.runtime import runtime_of

_SECRET_FIELDS = ("result", "traceback", "args", "kwargs")


class _Opened(dict[str, Any]):
    """A record that has been decrypted and checked. Celery passes some through twice."""


def not_encrypted(what: str) -> DecryptionError:
    return DecryptionError(
        f'{what} is not encrypted, and jobs_encryption is "require"; if it is from before the key '
        'was set, read it under jobs_encryption = "write"'
    )


class SealedResults(Backend):  # type: ignore[misc]
    # Writing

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
                value = getattr(request, field, None)
                setattr(request, field, self._seal(task_id, Place(field, state), value))
        traceback = traceback and self._seal(task_id, Place("traceback", state), traceback)
        sealed = self._seal_result(task_id, Place("result", state), result)
        super().store_result(task_id, sealed, state, traceback, request, **kwargs)
        return result

    @property
    def _encryption(self) -> Policy:
        return runtime_of(self.app).encryption

    def _encrypts(self, request: Any) -> bool:
        policy = self._encryption
        if not policy.keyring or isinstance(self, DisabledBackend):
            return False
        if (attempt := current_attempt.get()) and attempt.secret:
            return True
        name = getattr(request, "task", None)
        return policy.writes and (not isinstance(name, str) or policy.covers(name))

    def _seal(self, id: str, place: Place, value: Any) -> str:
        return results.seal_value(self._encryption.keyring, id, place, value, self.serializer)

    def _seal_result(self, task_id: str, place: Place, result: Any) -> Any:
        sealed = self._seal(task_id, place, self.encode_result(result, place.state))
        return results.EncryptedError(sealed) if place.state in states.EXCEPTION_STATES else sealed

    # Reading

    def _trusts_plaintext(self) -> bool:
        """A result does not name its task, so if `jobs_encrypt_tasks` exempts any task, every
        unencrypted result has to be accepted."""
        return not self._encryption.requires or self._encryption.has_exceptions

    def _unseal(self, id: Any, place: Place, text: str) -> tuple[Any, Place | None]:
        return results.open_value(self._encryption.keyring, id, place, text, self.accept)

    def decode(self, payload: Any) -> Any:
        if not (payload and self.content_type == formats.PICKLE and self._encryption.requires):
            return super().decode(payload)
        try:
            return formats.unpickle_record(decompress_payload(payload))
        except pickle.UnpicklingError as error:
            raise not_encrypted("This pickled result") from error

    def meta_from_decoded(self, meta: dict[str, Any]) -> Any:
        if isinstance(meta, _Opened):
            return meta
        opened, status = _Opened(meta), meta["status"]
        if not self._trusts_plaintext():
            _drop_plaintext(opened)
        for field in _SECRET_FIELDS:
            if (text := results.sealed_text(opened.get(field))) is not None:
                try:
                    opened[field] = self._unseal(meta.get("task_id"), Place(field, status), text)[0]
                except DecryptionError as error:
                    if status not in states.EXCEPTION_STATES:
                        raise
                    opened[field] = error if field == "result" else None
        return super().meta_from_decoded(opened)

    # A ciphertext is bound to the id in its record. These bind the record to the id asked for.

    def _get_task_meta_for(self, task_id: str) -> Any:
        return self._belonging_to(task_id, super()._get_task_meta_for(task_id))

    def _mget_to_results(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = super()._mget_to_results(*args, **kwargs)
        return {task_id: self._belonging_to(task_id, meta) for task_id, meta in found.items()}

    def _set_cache_by_message(self, task_id: str, message: Any) -> Any:
        meta = self._belonging_to(task_id, super()._set_cache_by_message(task_id, message))
        self._cache[task_id] = meta
        return meta

    def _belonging_to(self, task_id: Any, meta: dict[str, Any]) -> dict[str, Any]:
        owner = meta.get("task_id", task_id)
        if str(owner) == str(task_id) or not self._encryption.requires:
            return meta
        return _failure(task_id, DecryptionError(f"The result was moved: it is that of {owner!r}"))


def _drop_plaintext(meta: _Opened) -> None:
    """A record that no key holder wrote reads as a failure: whoever waits for it learns why, and
    the task's real result can still take its place, as it could not take that of a success."""
    unknown = meta["status"] == states.PENDING and meta.get("result") is None
    if not unknown and results.sealed_text(meta.get("result")) is None:
        failure = _failure(meta.get("task_id"), not_encrypted("The result"))
        meta.clear()
        meta.update(failure)
    for field in _SECRET_FIELDS[1:]:
        if meta.get(field) not in (None, HIDDEN) and results.sealed_text(meta[field]) is None:
            meta[field] = None


def _failure(task_id: Any, error: DecryptionError) -> _Opened:
    return _Opened(task_id=task_id, status=states.FAILURE, result=error, traceback=None)
