"""`result_backend = "jobs"`: results, groups and chords in the job storage."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from celery import states
from celery.backends.base import KeyValueStoreBackend
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import allow_join_result
from kombu.utils.encoding import ensure_bytes

from celery_jobs.errors import ConfigurationError
from celery_jobs.lifecycle.attempt import current_attempt, outlast_outage
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Change, Coordinator, ValueStore

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: Celery's own default, half a second, would be most of the wait for a short job.
POLL_SECONDS = 0.02
#: How much longer than a result an unfinished chord is kept: its members may wait that long.
CHORD_SECONDS = 366 * 24 * 3600


class StorageBackend(KeyValueStoreBackend):  # type: ignore[misc]
    key_t = str
    supports_autoexpire = True
    supports_native_join = True
    supports_result_compression = True

    def _use(self, operation: Callable[[ValueStore], T]) -> T:
        storage = runtime_of(self.app).storage
        if not isinstance(storage, ValueStore):
            raise ConfigurationError(
                f'result_backend = "jobs" needs a ValueStore, which {type(storage).__name__} is '
                "not; choose another result backend"
            )
        attempt = current_attempt.get()
        if attempt and not attempt.eager:
            return outlast_outage(lambda: operation(storage))
        return operation(storage)

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._use(lambda store: store.get_values(keys))

    def set(self, key: str, value: str | bytes) -> None:
        self._use(lambda store: store.set_value(key, ensure_bytes(value), self.expires or None))

    def delete(self, key: str) -> None:
        self._use(lambda store: store.delete_value(key))

    def forget_failures(self, task_ids: Sequence[str]) -> None:
        """Delete the results that are not successes, in one write."""
        keys = [self.get_key_for_task(task_id) for task_id in task_ids]
        found = zip(keys, self.mget(keys), strict=True)
        failed = [
            k
            for k, value in found
            if value and self.decode(value)["status"] in states.EXCEPTION_STATES
        ]
        if isinstance(storage := runtime_of(self.app).storage, Coordinator) and failed:
            storage.commit(Change(values=dict.fromkeys(failed, (None, None))))
        else:
            for key in failed:
                self.delete(key)

    def wait_for(self, task_id: str, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        return super().wait_for(task_id, timeout, min(interval or 1, POLL_SECONDS), **kw)

    def get_many(self, task_ids: Any, timeout: Any = None, interval: Any = None, **kw: Any) -> Any:
        # Each poll asks for every result that is still missing.
        pause = max(POLL_SECONDS, len(task_ids) / 10_000)
        return super().get_many(task_ids, timeout, min(interval or 1, pause), **kw)

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        header = self.app.GroupResult(*header_result_args)
        self._keep(self.get_key_for_group(header.id), self.encode({"result": header.as_tuple()}))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._keep(self.get_key_for_chord(group_id, ".size"), str(chord_size))

    def _keep(self, key: str, value: str | bytes) -> None:
        """Until its chord has ended."""
        ttl = self.expires + CHORD_SECONDS if self.expires else None
        self._use(lambda store: store.set_value(key, ensure_bytes(value), ttl))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        """Members are counted by id, so one that runs twice cannot start the body early."""
        group = request.group
        if not group:
            return
        members, size, done = (self.get_key_for_chord(group, k) for k in ("", ".size", ".done"))
        ended = self._use(lambda store: store.add_member(members, request.id, self.expires or None))
        expected, called = self.mget([size, done])
        if not called and ended >= int(expected or request.chord.get("chord_size") or ended + 1):
            self._call_body(group, maybe_signature(request.chord, app=self.app))
            # Only now: after a crash in between, the member's next run calls the body.
            self.set(done, "1")
            kept = [size, self.get_key_for_group(group)]
            for key, value in zip(kept, self.mget(kept), strict=True):
                if value:
                    self.set(key, value)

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
