"""Decrypts a message. In "require" mode, leaves in it only what a key holder has written."""

from functools import partial
from typing import Any

from celery_jobs import codec, parsing
from celery_jobs.encryption import headers as header_rules
from celery_jobs.encryption import serializer
from celery_jobs.encryption.formats import INERT
from celery_jobs.errors import DecryptionError, UnreadableMessage
from celery_jobs.execution.attempt import Attempt
from celery_jobs.message import usual_headers
from celery_jobs.runtime import Runtime


def is_required(runtime: Runtime) -> bool:
    """Eager mode stores its failures as they are."""
    return runtime.encryption.requires and not runtime.is_eager


def decrypt(attempt: Attempt, id: str) -> None:
    """Swap in the inner message, whose serializer then has to pass `accept_content` as usual."""
    runtime, job, message = attempt.runtime, attempt.record, attempt.message
    body = message.body if isinstance(message.body, bytes) else bytes(message.body or "", "latin-1")
    expected = serializer.task_owner(attempt.name), id
    label, message.body = serializer.unwrap(body, runtime.settings.keyring, expected)
    message.content_type, message.content_encoding = label.content_type, label.content_encoding
    attempt.unsealed_headers = label.context is None
    # A bulk call goes by the stored name and id, and would seal a result for that id.
    stored_as = (attempt.name, id) if job is None else (job.name, job.id)
    if stored_as != (attempt.name, id) and parsing.is_label(message.headers["id"]):
        raise DecryptionError(f"The ciphertext was moved: it is that of {attempt.name}[{id}]")
    if not runtime.encryption.requires:
        return
    if label.context is None:
        message.headers = header_rules.disarmed(message.headers)
    else:
        sealed = usual_headers(id) | codec.from_json(label.context.encode())
        message.headers = header_rules.vouched_for(message.headers, sealed)


def restrict(message: Any, runtime: Runtime) -> None:
    """For a message in clear, before anything reads its body."""
    message.accept = runtime.encryption.in_clear(runtime.accept)
    if message.content_type in runtime.accept - message.accept:
        raise UnreadableMessage(
            'The message is not encrypted, and jobs_encryption is "require", under which a format '
            "that can run code, such as pickle, is read only from ciphertext; give its sender the "
            'key, and run it under jobs_encryption = "write"'
        )
    message.headers = header_rules.disarmed(message.headers)


def check_clear(attempt: Attempt, canvas: Any) -> None:
    """Only a task that is exempt may come in clear, and it may lead to no other kind."""
    runtime = attempt.runtime
    if runtime.encryption.covers(attempt.name):
        raise UnreadableMessage(
            'The message is not encrypted, and jobs_encryption is "require"; give its sender '
            'the key, and run it under jobs_encryption = "write"'
        )
    if secret := runtime.encryption.secret_step(canvas, runtime.tasks):
        raise UnreadableMessage(
            f"The message is not encrypted, and its canvas holds {secret!r:.300}, which has to be; "
            "encrypt both, or dispatch them separately"
        )


def guard_gossip(consumer: Any, runtime: Runtime) -> None:
    """Workers read each other's events, which anyone on the broker can send."""
    if not (runtime.encryption.requires and (gossip := getattr(consumer, "gossip", None))):
        return
    gossip.election_handlers.pop("task", None)  # It would send whichever task the event names.
    gossip.Receiver = partial(gossip.Receiver, accept=set(INERT))
