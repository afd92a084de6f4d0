"""`result_backend = "jobs"`: results, groups and chords in the job storage."""

import hmac
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from celery import states
from celery.backends.base import KeyValueStoreBackend
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import allow_join_result
from kombu.utils.encoding import ensure_bytes

from celery_jobs.errors import ConfigurationError, QueueUnavailable, ResultDropped
from celery_jobs.execution.attempt import Attempt, current_attempt, outlast_outage
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Change, FullStorage, Value

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: Celery's own default, half a second, would be most of the wait for a short job.
POLL_SECONDS = 0.02
#: How much longer than a result an unfinished chord is kept: its members may wait that long.
CHORD_SECONDS = 366 * 24 * 3600

#: In place of a dropped result stands `dropped:<the task's last state>:<signature>`.
_DROPPED = "dropped:"
_DROPPED_STATES = {f"{_DROPPED}{state}".encode(): state for state in states.READY_STATES}
#: While a task's state is being stored: that state, and the chord that needs it, if there is one.
_storing: ContextVar[tuple[str | None, str | None]] = ContextVar(
    "celery_jobs.storing", default=(None, None)
)


class _DroppedMeta(dict[str, Any]):
    """Has the task's true state: `get()` on a later step of a chain would raise for a FAILURE."""

    def __bool__(self) -> bool:
        # Or `AsyncResult` would cache it, and `get()` would return the error, not raise it.
        return False


def _unless_dropped(meta: Any) -> Any:
    if isinstance(meta, _DroppedMeta):
        raise meta["result"]
    return meta


class StorageBackend(KeyValueStoreBackend):  # type: ignore[misc]
    key_t = str
    supports_autoexpire = True
    supports_native_join = True
    supports_result_compression = True

    def _use(self, operation: Callable[[FullStorage], T]) -> T:
        storage = runtime_of(self.app).storage
        if not isinstance(storage, FullStorage):
            raise ConfigurationError(
                f'result_backend = "jobs" needs a FullStorage, which {type(storage).__name__} is '
                "not; choose another result backend"
            )
        attempt = current_attempt.get()
        if attempt and not attempt.eager:
            return outlast_outage(lambda: operation(storage))
        return operation(storage)

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._checked, keys, self._use(lambda store: store.get_values(keys))))

    def _marker(self, key: str, state: str) -> str:
        salt = runtime_of(self.app).flow_salt
        signature = hmac.digest(salt, f"{state} {key}".encode(), "sha256")[:8].hex()
        return f"{_DROPPED}{state}:{signature}"

    def _checked(self, key: str, value: bytes | None) -> bytes | None:
        """A marker without its signature, or None for one that no key holder has written."""
        if not (value and value.startswith(_DROPPED.encode())):
            return value
        state = _DROPPED_STATES.get(head := value.rpartition(b":")[0], "")
        checks = runtime_of(self.app).encryption.requires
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

    def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        token = _storing.set((state, getattr(request, "chord", None) and request.group))
        try:
            return super().store_result(task_id, result, state, traceback, request, **kwargs)
        finally:
            _storing.reset(token)

    def set(self, key: str, value: str | bytes) -> None:
        state, group = _storing.get()
        if self._set_if_room(key, ensure_bytes(value), state, group):
            return
        if state is None and current_attempt.get() is None:  # Such as `GroupResult.save()`.
            raise QueueUnavailable(f"Redis has no room for {key}; raise maxmemory")
        logger.warning("Redis has no room for %s, which is dropped; raise maxmemory", key)

    def _set_if_room(
        self, key: str, value: bytes, state: str | None = None, group: str | None = None
    ) -> bool:
        def write(store: FullStorage) -> bool:
            if isinstance(store, FullStorage):
                pin = self.get_key_for_chord(group, ".open") if group else None
                marker = self._marker(key, str(state)) if state in states.READY_STATES else None
                return store.set_result(Value(key, value, self.expires or None, True, marker, pin))
            store.set_value(key, value, self.expires or None)
            return True

        return self._use(write)

    def delete(self, key: str) -> None:
        self._use(lambda store: store.delete_value(key))

    def forget_failures(self, task_ids: Sequence[str]) -> None:
        """Delete the results that are not successes, in one write."""
        keys = [self.get_key_for_task(task_id) for task_id in task_ids]
        found = zip(keys, self.mget(keys), strict=True)
        failed = [
            k for k, value in found if value and self._state_of(value) in states.EXCEPTION_STATES
        ]
        if failed:
            self._delete_all(failed)

    def _state_of(self, value: bytes) -> str:
        return _DROPPED_STATES.get(value) or str(self.decode(value)["status"])

    def _delete_all(self, keys: list[str]) -> None:
        def write(store: FullStorage) -> None:
            if isinstance(store, FullStorage):
                store.commit(Change(values=dict.fromkeys(keys, (None, None))))
            else:
                for key in keys:
                    store.delete_value(key)

        self._use(write)

    def wait_for(self, task_id: str, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        meta = super().wait_for(task_id, timeout, min(interval or 1, POLL_SECONDS), **kw)
        return _unless_dropped(meta)

    def get_many(self, task_ids: Any, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        # Each poll asks for every result that is still missing.
        pause = max(POLL_SECONDS, len(task_ids) / 10_000)
        for id, meta in super().get_many(task_ids, timeout, min(interval or 1, pause), **kw):
            yield id, _unless_dropped(meta)

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        header = self.app.GroupResult(*header_result_args)
        if isinstance(storage := runtime_of(self.app).storage, FullStorage):
            storage.check_room()  # Or each refused dispatch would leave its chord's state behind.
            self._keep(self.get_key_for_chord(header.id, ".open"), "1")
        self._keep(self.get_key_for_group(header.id), self.encode({"result": header.as_tuple()}))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._keep(self.get_key_for_chord(group_id, ".size"), str(chord_size))

    def _keep(self, key: str, value: str | bytes) -> None:
        """Until its chord has ended."""
        ttl = self.expires + CHORD_SECONDS if self.expires else None
        self._use(lambda store: store.set_value(key, ensure_bytes(value), _chord_ttl(store, ttl)))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        """Members are counted by id, so one that runs twice cannot start the body early."""
        group = request.group
        if not group:
            return
        members, size, done = (self.get_key_for_chord(group, k) for k in ("", ".size", ".done"))
        ended = self._use(
            lambda store: store.add_member(members, request.id, _chord_ttl(store, self.expires))
        )
        expected, called = self.mget([size, done])
        if called:  # A member has run again, after its chord had ended.
            self.delete(members)
        elif ended >= int(expected or request.chord.get("chord_size") or ended + 1):
            with _as_follow_up():
                self._call_body(group, maybe_signature(request.chord, app=self.app))
            # Only now: after a crash in between, the member's next run calls the body.
            self._set_if_room(done, b"1")
            if header := self.get(key := self.get_key_for_group(group)):
                self._set_if_room(key, header)  # From now on it lasts as long as a result.
            self._delete_all([members, size, self.get_key_for_chord(group, ".open")])

    def _call_body(self, group: str, body: Any) -> None:
        try:
            header = self.restore_group(group, cache=False)
            if header is None:
                raise ChordError(f"The results of group {group} have expired; raise result_expires")
            with allow_join_result():
                values = header.join_native(timeout=self.app.conf.result_chord_join_timeout)
            body.delay(values)
        except Exception as exc:
            logger.exception("Chord %s failed", group)
            error = ChordError(f"Dependency raised {exc!r}")
            error.__cause__ = exc
            self.chord_error_from_stack(body, error)


def _chord_ttl(store: FullStorage, seconds: float | None) -> float | None:
    """None where a value that expires can be evicted: its chord would then never end."""
    return None if isinstance(store, FullStorage) and store.evicts() else seconds or None


@contextmanager
def _as_follow_up() -> Iterator[None]:
    """A chord's last member may be a plain task, whose attempt does not note that it returned."""
    attempt = current_attempt.get() or Attempt("")
    returned, attempt.returned = attempt.returned, True
    try:
        yield
    finally:
        attempt.returned = returned
