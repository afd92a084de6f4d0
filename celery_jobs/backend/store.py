"""`result_backend = "jobs"`: results and groups in the job storage.

What Celery records as a claimed job ends is not written here. It is left on the attempt, and the
worker stores it in one write with the job's outcome.
"""

import hashlib
import hmac
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from celery import states
from celery.backends.base import KeyValueStoreBackend
from kombu.utils.encoding import bytes_to_str, ensure_bytes

from celery_jobs import codec
from celery_jobs.errors import QueueUnavailable, ResultDropped
from celery_jobs.execution.attempt import current_attempt, wait_if_running
from celery_jobs.runtime import Runtime, runtime_of
from celery_jobs.storage import Change, FullStorage, Value, require_full

logger = logging.getLogger(__name__)

#: Celery's own default, half a second, would be most of the wait for a short job.
POLL_SECONDS = 0.02

#: In place of a dropped result stands `dropped:<the task's last state>:<signature>`.
_DROPPED = "dropped:"
_DROPPED_STATES = {f"{_DROPPED}{state}".encode(): state for state in states.READY_STATES}


class Storing(NamedTuple):
    """How to write the task's state that Celery is storing."""

    state: str | None = None
    #: Whether it is left for the outcome's write.
    is_deferred: bool = False
    #: Whether Celery may do without reading the state that it replaces.
    skips_read: bool = False
    #: For a chord's member: how long its result lasts, and the name of a value. While that exists,
    #: Redis does not drop the result for lack of memory.
    ttl: float | None = None
    pin: str | None = None


class _DroppedMeta(dict[str, Any]):
    """Has the task's true state: `get()` on a later step of a chain would raise for a FAILURE."""

    def __bool__(self) -> bool:
        # Or `AsyncResult` would cache it, and `get()` would return the error, not raise it.
        return False


def _unless_dropped(meta: Any) -> Any:
    if isinstance(meta, _DroppedMeta):
        raise meta["result"]
    return meta


class ResultStore(KeyValueStoreBackend):  # type: ignore[misc]
    key_t = str
    supports_autoexpire = True
    supports_native_join = True
    supports_result_compression = True

    @cached_property
    def _runtime(self) -> Runtime:
        return runtime_of(self.app)

    @property
    def _storage(self) -> FullStorage:
        return require_full(self._runtime.storage, 'result_backend = "jobs"')

    def _use[T](self, operation: Callable[[FullStorage], T]) -> T:
        return wait_if_running(partial(operation, self._storage))

    # Reading

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        attempt = current_attempt.get()
        found = {key: value.data for key, value in attempt.values.items()} if attempt else {}
        if rest := [key for key in keys if key not in found]:
            found |= zip(rest, self._use(lambda storage: storage.get_values(rest)), strict=True)
        return [self._checked(key, found.get(key)) for key in keys]

    def _marker(self, key: str, state: str) -> str:
        salt = wait_if_running(lambda: self._runtime.flow_salt)
        signature = hashlib.blake2s(f"{state} {key}".encode(), digest_size=8, key=salt).hexdigest()
        return f"{_DROPPED}{state}:{signature}"

    def _checked(self, key: str, value: bytes | None) -> bytes | None:
        """A marker without its signature, or None for one that no key holder has written."""
        if not (value and value.startswith(_DROPPED.encode())):
            return value
        state = _DROPPED_STATES.get(head := value.rpartition(b":")[0], "")
        checks = self._runtime.encryption.requires
        genuine = not checks or hmac.compare_digest(value, self._marker(key, state).encode())
        return head if state and genuine else None

    def decode_result(self, payload: Any) -> Any:
        if (state := _DROPPED_STATES.get(payload)) is None:
            return super().decode_result(payload)
        error = ResultDropped(
            f"The task ended in {state}, but Redis had no room to keep its result; raise "
            "maxmemory, lower result_expires, or set ignore_result where nobody reads the results"
        )
        return _DroppedMeta(status=state, result=error, traceback=None)

    def wait_for(self, task_id: str, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        meta = super().wait_for(task_id, timeout, min(interval or 1, POLL_SECONDS), **kw)
        return _unless_dropped(meta)

    def get_many(self, task_ids: Any, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        # Each poll asks for every result that is still missing.
        pause = max(POLL_SECONDS, len(task_ids) / 10_000)
        for id, meta in super().get_many(task_ids, timeout, min(interval or 1, pause), **kw):
            yield id, _unless_dropped(meta)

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
        storing, result = (
            self._how_to_store(task_id, state, request),
            self.encode_result(result, state),
        )
        if storing.skips_read or self._get_task_meta_for(task_id)["status"] != states.SUCCESS:
            meta = self._get_result_meta(result, state, traceback, request)
            meta["task_id"] = bytes_to_str(task_id)
            self._put(self.get_key_for_task(task_id), self.encode(meta), storing)
        return result

    def _encode(self, data: Any) -> tuple[str, str, bytes]:
        return codec.dumps(data, self.serializer)

    def _how_to_store(self, task_id: str, state: str, request: Any) -> Storing:
        attempt = current_attempt.get()
        is_own = attempt is not None and attempt.id == task_id
        if not (attempt and attempt.takes_values):
            if attempt and is_own:
                attempt.has_stored_state = True
            return Storing(state)
        # Celery reads first so that a task that runs twice cannot replace its success. The claim
        # sees to that here, and a job that reuses an id must get a result of its own.
        return Storing(state, True, is_own and not attempt.has_stored_state)

    def set(self, key: str, value: str | bytes) -> None:
        self._put(key, value, Storing())

    def _put(self, key: str, value: str | bytes, storing: Storing) -> None:
        attempt = current_attempt.get()
        result = self._as_result(key, ensure_bytes(value), storing)
        if attempt and storing.is_deferred:
            attempt.values[key] = result
        elif not self._use(lambda storage: storage.set_result(result)):
            if storing.state is None and attempt is None:  # Such as `GroupResult.save()`.
                raise QueueUnavailable(f"Redis has no room for {key}; raise maxmemory")
            logger.warning("Redis has no room for %s, which is dropped; raise maxmemory", key)

    def _as_result(self, key: str, data: bytes, storing: Storing) -> Value:
        state, marker = storing.state, None
        if state in states.READY_STATES and self._storage.drops_results:
            marker = self._marker(key, str(state))
        ttl = storing.ttl if storing.pin else self.expires or None
        return Value(key, data, ttl, is_result=True, marker=marker, pin=storing.pin)

    def delete(self, key: str) -> None:
        if attempt := current_attempt.get():
            attempt.values.pop(key, None)
        self._use(lambda storage: storage.delete_value(key))

    def forget_failures(self, task_ids: Sequence[str]) -> None:
        """Delete the results that are not successes, in one write."""
        keys = [self.get_key_for_task(task_id) for task_id in task_ids]
        found = zip(keys, self.mget(keys), strict=True)
        failed = [key for key, value in found if value and self._has_failed(value)]
        if failed:
            change = Change(values=dict.fromkeys(failed, (None, None)))
            self._use(lambda storage: storage.commit(change))

    def _has_failed(self, value: bytes) -> bool:
        state = _DROPPED_STATES.get(value) or self.decode(value)["status"]
        return state in states.EXCEPTION_STATES
