"""Shares the progress and the log of running jobs, from a thread, so that the jobs never wait."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from celery_jobs import entries, fleet
from celery_jobs.errors import QueueUnavailable
from celery_jobs.execution.attempt import Attempt, current_attempt
from celery_jobs.execution.logs import Log
from celery_jobs.storage import Change, Claim, FullStorage
from celery_jobs.ticker import Ticker

TICK_SECONDS = 0.25
#: A job that ends sooner than this has its log stored only with its outcome.
LOG_AFTER_SECONDS = 0.5
#: What has been shared expires, unless it is written again at this interval.
KEEP_SECONDS, REWRITE_SECONDS = 90.0, 30.0
#: The most of its time that the process spends on this.
TIME_SHARE = 0.05

_watched: dict[Claim, Attempt] = {}


def watch(attempt: Attempt) -> None:
    """Share what it reports from now on."""
    if attempt.record and attempt.is_running and attempt.claim not in _watched:
        _watched[attempt.claim] = attempt
        _ticker.start(TICK_SECONDS)


def forget(attempt: Attempt) -> None:
    _watched.pop(attempt.claim, None)


def current_log() -> Log | None:
    """That of the running job, if its lines are kept."""
    attempt = current_attempt.get()
    if attempt is None or not (attempt.is_running and attempt.keeps_contents):
        return None
    if attempt.log is None:
        attempt.log = Log()
        watch(attempt)
    return attempt.log


def _share() -> float:
    now = time.monotonic()
    changes: defaultdict[Any, Change] = defaultdict(Change)
    for attempt in _watched.copy().values():
        log = attempt.log if now - attempt.began > LOG_AFTER_SECONDS else None
        news = attempt.progress, log and log.size, now // REWRITE_SECONDS
        if (log or attempt.progress) and news != attempt.shared:
            attempt.shared = news
            value = _live(attempt, log), KEEP_SECONDS
            changes[attempt.runtime.storage].values[fleet.live_name(attempt.claim)] = value
    for storage, change in changes.items():
        with suppress(QueueUnavailable):
            if isinstance(storage, FullStorage):
                storage.commit(change)
    return max(TICK_SECONDS, (time.monotonic() - now) / TIME_SHARE)


def _live(attempt: Attempt, log: Log | None) -> bytes:
    keyring, contents = attempt.keyring, b""
    if log:
        contents = entries.pack_contents(entries.Contents(logs=log.text()), attempt.id, keyring)
    return entries.encode(fleet.Live(attempt.progress, bool(keyring), contents))


def _start_afresh() -> None:
    global _ticker
    _watched.clear()
    _ticker = Ticker("jobs-live", _share, lambda: bool(_watched))


_ticker: Ticker
_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
