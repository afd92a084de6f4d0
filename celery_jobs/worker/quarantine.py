"""Keeps a job that kills workers from using up the attempts of one that only ran beside it."""

from typing import IO
lazy import fcntl  # Only the fast pool shares a lock, and Windows has neither.

from celery_jobs.execution.attempt import Attempt


class Quarantine:
    """Jobs that were running when a worker died come back together, and would die together again.

    So a job that has been through two deaths makes its last attempt apart from others that have.
    """

    def __init__(self, shared: IO[bytes] | None = None) -> None:
        """Processes that would die together keep such jobs apart by locking the file `shared`."""
        self._shared = shared
        #: Each with whether it is its job's last attempt.
        self._running: list[tuple[Attempt, bool]] = []

    def admit(self, attempt: Attempt) -> bool:
        """Whether a job that has been through two deaths may start now."""
        record = attempt.record
        if not (record and record.attempts and attempt.is_job) or record.started:
            return True
        is_last = not attempt.task.retry_rule.allows_after(record.attempts + 1)
        self.release_finished()
        if any(is_last or other_is_last for _, other_is_last in self._running):
            return False
        if not self._lock(alone=is_last):
            return False
        self._running.append((attempt, is_last))
        return True

    def release_finished(self) -> None:
        if self._running:
            self._running = [pair for pair in self._running if not pair[0].is_finished]
            if self._shared and not self._running:
                fcntl.lockf(self._shared, fcntl.LOCK_UN)

    def _lock(self, alone: bool) -> bool:
        try:
            if self._shared:
                kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
                fcntl.lockf(self._shared, kind | fcntl.LOCK_NB)
        except OSError:
            return False
        return True
