"""A task message as it is stored.

One line of JSON, `[version, content type, content encoding, headers, properties]`, then the body.

Most messages take a short form, whose line has the task's id as a sixth item. It leaves out the
places where the id stands, and each header that is as `usual_headers` has it.
"""

from collections.abc import Set
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json
from kombu.utils.encoding import ensure_bytes
from kombu.utils.uuid import uuid

from celery_jobs import codec, interruption, parsing, timing
from celery_jobs.compression import decompress
from celery_jobs.encryption import serializer
from celery_jobs.encryption.headers import UNSEALED
from celery_jobs.encryption.policy import Policy
from celery_jobs.errors import PayloadTooLarge, UnreadableMessage
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.storage import NewJob

VERSION = 1
MAX_HEAD_BYTES = 1024 * 1024
MAX_ATTEMPTS = 2**31 - 2

#: Carries a plain task's earlier errors from one message to the next.
ERRORS_HEADER = "jobs_errors"
#: The sender's `max_attempts`, for readers that do not have the Job's code.
MAX_ATTEMPTS_PROPERTY = "jobs_max_attempts"
#: A priority where Celery's own option cannot go: Celery clears that of a chord's body in a chain.
PRIORITY_PROPERTY = "jobs_priority"
#: Says that the sender knew the flow rules of the Job, and has applied them.
RULES_PROPERTY = "jobs_rules"
REDELIVERED_PROPERTY = "jobs_redelivered"
#: Set by `retry_failed(alone=True)`.
ALONE_PROPERTY = "jobs_alone"


_read_short = msgspec.json.Decoder(
    tuple[Literal[1], str, str, dict[str, Any], dict[str, Any], str]
).decode


def usual_headers(id: str) -> dict[str, Any]:
    """The headers that the short form leaves out. Changing them needs a new format version."""
    return {
        "lang": "py",
        "id": id,
        "root_id": id,
        "parent_id": None,
        "shadow": None,
        "eta": None,
        "expires": None,
        "group": None,
        "group_index": None,
        "retries": 0,
        "timelimit": [None, None],
        "argsrepr": "<encrypted>",
        "kwargsrepr": "<encrypted>",
        "replaced_task_nesting": 0,
        "stamped_headers": None,
        "stamps": {},
    }


_USUAL, _IDS = usual_headers(""), ("id", "root_id")


def unusual_headers(headers: dict[str, Any], id: str) -> dict[str, Any]:
    """The headers that differ from `usual_headers`."""
    return {
        name: value
        for name, value in headers.items()
        if value != (id if name in _IDS else _USUAL.get(name, _USUAL))
    }


def headers_to_seal(unusual: dict[str, Any], is_plain: bool = False) -> str:
    """As JSON, the copy of a message's unusual headers that goes inside its ciphertext."""
    if not UNSEALED.isdisjoint(unusual):
        unusual = {name: value for name, value in unusual.items() if name not in UNSEALED}
    try:
        return (codec.plain_json(unusual, is_plain) or codec.to_json(unusual).encode()).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise EncodeError(f"A header cannot be stored as JSON: {error}") from None


class Built(Protocol):
    """What a message needs to know of the draft that it was built from."""

    id: str
    is_plain: bool


class Message(NamedTuple):
    content_type: str | None
    content_encoding: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes

    def __repr__(self) -> str:
        return f"<Message of {len(self.body)} bytes>"

    def pack(self, encode: Any = codec.to_json) -> bytes:
        fields = [VERSION, self.content_type, self.content_encoding, self.headers, self.properties]
        try:
            head = codec.plain_json(fields) or encode(fields).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(f"A header or option cannot be stored as JSON: {error}") from None
        return b"%b\n%b" % (head, self.body)

    def pack_short(self, id: str, is_plain: bool = False) -> bytes:
        """For a message that has only its unusual headers. Where the short form cannot hold all
        of its values, it takes the long one."""
        kind, encoding, headers, properties, body = self
        head = codec.plain_json([VERSION, kind, encoding, headers, properties, id], is_plain)
        if head and "correlation_id" not in properties and (is_plain or b"__type__" not in head):
            return b"%b\n%b" % (head, body)
        headers, properties = usual_headers(id) | headers, {"correlation_id": id, **properties}
        return Message(kind, encoding, headers, properties, body).pack()

    @classmethod
    def unpack(cls, message: bytes) -> Message:
        head, _, body = message.partition(b"\n")
        if head.endswith(b'"]'):
            try:
                _, kind, encoding, heads, props, id = _read_short(head)
            except msgspec.DecodeError, UnicodeError, RecursionError:
                pass
            else:
                props["correlation_id"] = id
                return tuple.__new__(cls, (kind, encoding, usual_headers(id) | heads, props, body))
        try:
            version, *fields = codec.from_json(head)
        except Exception as error:
            interruption.reraise(error)
            version, fields = VERSION, []
        if version != VERSION:
            raise UnreadableMessage(
                f"The message has format version {version!r:.20}; upgrade celery-jobs"
            )
        match fields:
            case [str() | None, str() | None, dict(), dict()]:
                return cls._make([*fields, body])
        raise UnreadableMessage("The stored message is damaged: its headers cannot be read")

    @classmethod
    def of(cls, message: Any, body: Any) -> Message:
        """A broker's message as it arrived."""
        headers = dict(message.headers) if isinstance(message.headers, dict) else {}
        if not message.errors:
            headers.pop("compression", None)  # kombu has already undone it.
        properties = {k: v for k, v in message.properties.items() if k not in _BROKERS_OWN}
        route = message.delivery_info
        properties["delivery_info"] = {k: route.get(k) for k in ("exchange", "routing_key")}
        body = body or b""
        body = ensure_bytes(body) if isinstance(body, str) else bytes(body)
        return cls(message.content_type, message.content_encoding, headers, properties, body)

    def routed(self, exchange: str, key: str, properties: dict[str, Any], priority: int) -> Message:
        route = {"exchange": exchange, "routing_key": key}
        kept = {name: value for name, value in properties.items() if value is not None}
        return self._replace(properties={**kept, "priority": priority, "delivery_info": route})

    def redelivered(self) -> Message:
        return self._replace(properties={**self.properties, REDELIVERED_PROPERTY: True})

    def publish_options(self) -> dict[str, Any]:
        """The arguments of `Producer.publish` that send this body as it is."""
        names = "content_type", "content_encoding", "headers"
        return {name: getattr(self, name) for name in names}

    def job(
        self, queue: str, priority: int, app: Any, scope: str = "", draft: Built | None = None
    ) -> NewJob:
        """The job that stores this message. Callers that have a runtime use `builder.new_job`.

        A message that is being built from a `draft` raises where its sender has to fix it. Any
        other is taken however odd it is, for the worker to judge.
        """
        message, headers, errors, delay = self, self.headers, "", 0.0
        if ERRORS_HEADER in headers:
            message = self._replace(headers=dict(headers))
            errors = take_errors(message.headers)
        if eta := headers.get("eta"):
            try:
                delay = timing.seconds_until(eta, app)
            except ValueError:
                if draft:
                    raise
        if draft:
            id, name, data = draft.id, headers["task"], message.pack_short(draft.id, draft.is_plain)
            if len(data) - len(self.body) > MAX_HEAD_BYTES:
                raise PayloadTooLarge(f"The headers of {name} take over {MAX_HEAD_BYTES:,} bytes")
        else:
            id = headers["id"] if parsing.is_label(headers.get("id")) else uuid()
            name = headers["task"] if parsing.is_label(headers.get("task")) else "(unknown)"
            data = message.pack(_leniently)
        retries = headers.get("retries")
        attempts = retries if type(retries) is int and 0 < retries < MAX_ATTEMPTS else 0
        state: Literal["scheduled", "ready"] = "scheduled" if delay else "ready"
        job = NewJob(id, name, queue, priority, data, state, delay, attempts, errors)
        return job._replace(scope=scope) if scope else job

    def payload(self, policy: Policy, accept: Set[str]) -> tuple[Any, Any, dict[str, Any]]:
        """Its args, kwargs and canvas. Raises whatever its serializer does."""
        if self.content_type == CONTENT_TYPE:
            expected = (serializer.task_owner(self.headers.get("task")), self.headers.get("id", ""))
            decoded = serializer.decode(self.body, policy.keyring, accept, expected)
        else:
            method = self.headers.get("compression")
            body = decompress(self.body, method) if method else self.body
            decoded = codec.loads(
                body, self.content_type, self.content_encoding, policy.in_clear(accept)
            )
        return split_payload(decoded)


_BROKERS_OWN = {
    "application_headers",
    "body_encoding",
    "content_encoding",
    "content_type",
    "delivery_tag",
}


class _LenientEncoder(kombu_json.JSONEncoder):  # type: ignore[misc]
    def default(self, value: Any) -> Any:
        try:
            return super().default(value)
        except TypeError:
            return repr(value)


_leniently = _LenientEncoder(skipkeys=True).encode


def take_errors(headers: dict[str, Any]) -> str:
    errors = headers.pop(ERRORS_HEADER, "")
    return errors if isinstance(errors, str) and errors.isascii() and "\0" not in errors else ""


def split_payload(decoded: Any) -> tuple[Any, Any, dict[str, Any]]:
    match decoded:
        case [args, kwargs, embed] if (
            isinstance(args, (list, tuple))
            and isinstance(kwargs, dict)
            and (embed is None or isinstance(embed, dict))
        ):
            return args, kwargs, embed or {}
        case {"args": list() | tuple() as args} if isinstance(decoded.get("kwargs", {}), dict):
            return args, decoded.get("kwargs", {}), decoded  # Celery's protocol 1.
    raise UnreadableMessage("The body is not a Celery task: expected [args, kwargs, options]")
