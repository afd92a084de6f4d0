"""What stands in for an encrypted task's arguments, result and exception text."""

from typing import Any

from celery import exceptions

#: Not empty: Celery's log records fall back to the real arguments when their repr is.
HIDDEN = "<encrypted>"


def redact_event(fields: dict[str, Any]) -> dict[str, Any]:
    hidden: dict[str, str] = {name: HIDDEN for name in ("result", "traceback") if name in fields}
    if "exception" in fields:
        kind = str(fields["exception"]).partition("(")[0]
        # An exception's own __repr__ may start with anything.
        known = kind.isidentifier() and kind.endswith(("Error", "Exception", "Exceeded"))
        hidden["exception"] = f"{kind if known else 'Exception'}({HIDDEN!r})"
    return {**fields, **hidden}


class MaxRetriesExceededError(exceptions.MaxRetriesExceededError):  # type: ignore[misc]
    """Celery's message for this lists the task's arguments, and ends up in the log."""

    def __init__(self, message: str = "", **details: Any) -> None:
        super().__init__(message.partition(" args:")[0], **details)
