"""Ends a process that a job has forked, once it leaves the job's code.

It would otherwise go on as a second copy of the worker, and decide the job's outcome.
"""

import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn


def exit_process(error: BaseException | None) -> NoReturn:
    """Exit as Python would after that error, but with no `atexit`, and waiting for no thread."""
    status = error.code or 0 if isinstance(error, SystemExit) else error or 0
    try:
        if isinstance(status, BaseException):
            traceback.print_tb(status.__traceback__)  # Its text may quote an argument.
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status if isinstance(status, int) else 1)
