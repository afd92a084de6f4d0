"""A plain task from a stock broker. Celery acknowledges it; only how it ended is stored."""

from collections.abc import Sequence
from typing import Any, Protocol

from celery_jobs.execution.attempt import Attempt
from celery_jobs.message import Message
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Outcome


class OutcomeStore(Protocol):
    def introduce(self, attempt: Attempt) -> None: ...

    def add_outcome(self, attempt: Attempt, outcome: Outcome) -> None: ...


class PlainTaskHolder:
    def __init__(self, message: Any, store: OutcomeStore | None) -> None:
        """`store` is None where the app has no storage."""
        self._store = store
        self._arrived = message.content_type, message.content_encoding, message.body

    def as_it_arrived(self, message: Any) -> Message:
        """Decoding has replaced the ciphertext in the kombu message."""
        content_type, encoding, body = self._arrived
        return Message.of(message, body)._replace(
            content_type=content_type, content_encoding=encoding
        )

    def before_start(self, attempt: Attempt) -> None:
        """Celery's request checks whether it has been revoked."""

    def note_start(self, attempt: Attempt) -> None:
        """Celery's request acknowledges it, if that is to be done early."""

    def recover_reports(self, attempt: Attempt) -> None:
        """It shares none."""

    def finish(self, attempt: Attempt, outcomes: Sequence[Outcome]) -> None:
        if self._store:
            self._store.add_outcome(attempt, outcomes[0])


def plain_attempt(message: Any, runtime: Runtime, store: OutcomeStore | None) -> Attempt:
    headers = message.headers if isinstance(message.headers, dict) else {}
    holder = PlainTaskHolder(message, store)
    attempt = Attempt(headers.get("id"), headers.get("task"), None, "", runtime, holder, message)
    if store:
        store.introduce(attempt)
    return attempt
