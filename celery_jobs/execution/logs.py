"""Keeps what a running job logs."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache

from celery_jobs import entries, interruption

MAX_CHARACTERS = 16_000
#: Celery's own lines about a task say what its entry or its error says already.
_NOT_THE_JOBS = ("celery.app.", "celery.worker.")

_formatter = logging.Formatter("%(asctime)sZ %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_formatter.converter = time.gmtime


class Log:
    """One attempt's lines. Past the limit, the middle is cut, and takes no memory."""

    def __init__(self, text: str = "") -> None:
        #: How many characters have been added.
        self.size = len(text)
        self._parts, self._cut = [text], 0
        self._lock = threading.RLock()

    def add(self, line: str) -> None:
        with self._lock:
            self._parts.append(f"{line}\n")
            self.size += len(line) + 1
            if self.size - self._cut > 2 * MAX_CHARACTERS:
                self._parts = ["".join(self._ends(MAX_CHARACTERS))]
                self._cut = self.size - MAX_CHARACTERS

    def _ends(self, limit: int) -> tuple[str, str]:
        text = "".join(self._parts)
        return text[: limit // 2], text[-(limit // 2) :]

    def text(self, limit: int = MAX_CHARACTERS) -> str:
        with self._lock:
            if self.size <= limit:
                return entries.storable("".join(self._parts))
            head, tail = self._ends(limit)
            cut = self.size - len(head) - len(tail)
        return entries.storable(f"{head}\n[{cut} characters cut]\n{tail}")


@cache
def capture(current_log: Callable[[], Log | None]) -> None:
    """Add each line that this process logs from now on to the log that the function gives.

    A handler would miss the loggers that do not propagate, and would change what `basicConfig` and
    Celery's set-up do. This comes after the handlers, so it sees what their filters have masked.
    """
    call_handlers = logging.Logger.callHandlers

    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        try:
            if not self.name.startswith(_NOT_THE_JOBS) and (log := current_log()):
                log.add(_formatter.format(record))
        except Exception as error:  # Such as arguments that do not fit the message.
            interruption.reraise(error)

    logging.Logger.callHandlers = call_and_keep  # type: ignore[method-assign]
