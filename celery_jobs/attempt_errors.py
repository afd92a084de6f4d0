"""The errors of a job's attempts, stored as one line of JSON each."""

import json
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from celery_jobs import codec, parsing
from celery_jobs.encryption import envelope
from celery_jobs.encryption.keys import Keyring
from celery_jobs.encryption.redaction import HIDDEN
from celery_jobs.errors import DecryptionError

#: How much is done, and of how much.
Progress = tuple[int | float, int | float | None]
MAX_ERRORS = 100
MAX_MESSAGE_CHARACTERS = 4_000
MAX_TRACEBACK_CHARACTERS = 16_000
_DAMAGE = (ValueError, LookupError, TypeError, OverflowError, OSError, RecursionError)
_NO_TEXT = {"message": "", "traceback": "", "logs": ""}


@dataclass(frozen=True)
class AttemptError:
    type: str
    message: str
    traceback: str
    time: datetime
    #: Of the attempt that it ended, where they are known.
    worker: str | None = None
    started_at: datetime | None = None
    logs: str = ""
    #: The ids of the tasks that the attempt sent.
    children: tuple[str, ...] = ()
    progress: Progress | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Run(NamedTuple):
    """Where and when an attempt ran, by the storage's clock, and what it did."""

    worker: str
    #: 0 if it never started.
    started_at: float
    finished_at: float
    children: list[str]
    progress: Progress | None
    logs: str


def entry(
    exc: BaseException,
    job_id: str,
    keyring: Keyring | None,
    trace: str | None = None,
    *,
    unhandled: bool = False,
    run: Run | None = None,
) -> str:
    """The line for one error. With a keyring, its message, traceback and logs are encrypted."""
    try:
        message = str(exc)
    except Exception:
        message = "<str() of this exception raised>"
    if trace is None:
        trace = "".join(traceback.format_exception(exc))
    text = {
        "message": shorten(message, MAX_MESSAGE_CHARACTERS),
        "traceback": shorten(trace, MAX_TRACEBACK_CHARACTERS),
    }
    if run and run.logs:
        text["logs"] = run.logs
    if keyring:
        label = envelope.Label("error", job_id if job_id.isprintable() else ascii(job_id))
        text = {"sealed": envelope.seal_text(keyring, label, json.dumps(text).encode())}
    facts = {"type": type(exc).__name__, "time": time.time(), "unhandled": unhandled}
    if run:
        known = {"worker": run.worker, "started_at": run.started_at, "children": run.children}
        known |= {"progress": run.progress}
        facts |= {"time": run.finished_at} | {name: one for name, one in known.items() if one}
    return json.dumps(facts | text) + "\n"


def without_text(errors: str) -> str:
    """An error's text may quote the arguments."""
    lines = []
    for line in errors.splitlines():
        with suppress(ValueError, TypeError, RecursionError):
            lines.append(json.dumps(json.loads(line) | _NO_TEXT) + "\n")
    return "".join(lines)


def count_unhandled(errors: str, attempts: int) -> int:
    """Among the last `attempts` errors: older ones are from before a retry by hand."""
    return sum('"unhandled": true' in line[:400] for line in errors.splitlines()[::-1][:attempts])


def last(errors: str) -> str:
    return errors.removesuffix("\n").rpartition("\n")[2]


def type_of(line: str) -> str:
    kind = json.loads(line)["type"] if line else ""
    return kind if parsing.is_label(kind) else ""


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[-limit // 2 :]}"


def extend(errors: str, line: str, max_bytes: int | None = None) -> str:
    """Add a line, and drop the oldest ones past the limits."""
    lines = (errors + line).splitlines(keepends=True)[-MAX_ERRORS:]
    while max_bytes and sum(map(len, lines)) > max_bytes:
        del lines[0]
    return "".join(lines)


def read(errors: str, job_id: str, keyring: Keyring) -> Iterator[AttemptError]:
    for line in errors.splitlines():
        try:
            fields = _fields(line, job_id, keyring)
            when, progress = datetime.fromtimestamp(fields["time"], UTC), fields.get("progress")
            kind, message, trace = (str(fields[n]) for n in ("type", "message", "traceback"))
            worker, started = fields.get("worker"), fields.get("started_at")
            yield AttemptError(
                *(kind, message, trace, when),
                worker=str(worker) if worker else None,
                started_at=datetime.fromtimestamp(started, UTC) if started else None,
                logs=str(fields.get("logs", "")),
                children=tuple(map(str, fields.get("children", ()))),
                progress=msgspec.convert(progress, Progress) if progress else None,
            )
        except _DAMAGE:
            epoch = datetime.fromtimestamp(0, UTC)
            yield AttemptError("UnreadableMessage", "This error's record is damaged", "", epoch)


def texts(errors: str, job_id: str, keyring: Keyring) -> Iterator[tuple[str, bool]]:
    """For a search: each error's type, message and traceback, and whether all could be read."""
    for line in filter(None, errors.split("\n")):
        try:
            fields = _fields(line, job_id, keyring)
            yield "{type}: {message}\n{traceback}".format_map(fields), fields["message"] != HIDDEN
        except _DAMAGE:
            yield "", False


def _fields(line: str, job_id: str, keyring: Keyring) -> dict[str, Any]:
    fields: dict[str, Any] = codec.from_json(line.encode())
    return fields | _unseal(fields["sealed"], job_id, keyring) if "sealed" in fields else fields


def _unseal(sealed: str, job_id: str, keyring: Keyring) -> dict[str, str]:
    try:
        return dict(codec.from_json(envelope.unseal_text(keyring, sealed, ("error", job_id))[1]))
    except DecryptionError:
        return {"message": HIDDEN, "traceback": HIDDEN}
