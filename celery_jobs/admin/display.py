"""Jobs as plain data for people to look at. What is encrypted stays hidden unless asked for."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from celery_jobs import attempt_errors
from celery_jobs.encryption.keys import Keyring
from celery_jobs.entries import Entry
from celery_jobs.listing import Listing
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Record

CANNOT_STOP = (
    "A job cannot be stopped under the solo or threads pool, process() or the runner, during a "
    "shutdown, or as a member of another job's bulk call"
)
_NO_KEYS = Keyring([])
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_FATES = {
    "retried": "retried",
    "deleted": "deleted",
    "cancelled": "cancelled",
    "due": "made due",
    "stopping": "being stopped",
    "running": "already running, which will go on but not be retried",
    "skipped": "skipped, as members of a chord that has failed",
    "gone": "left alone, having ended or changed in the meantime",
}


def summary(source: Record | Entry, listing: Listing, reveal: bool = False) -> dict[str, Any]:
    job, start = listing.view(source), listing.start_of(source)
    fields = "key", "id", "name", "queue", "priority", "state", "attempts", "max_attempts"
    last = attempt_errors.last(source.errors)
    error = next(attempt_errors.read(last, job.id, keyring(listing.runtime, reveal)), None)
    # Asking the job itself would decrypt each of its errors.
    attempt = error if error and not (start or isinstance(source, Entry)) else job
    has_times = source.key and source.created_at  # A stock broker keeps none.
    return {
        **{name: getattr(job, name) for name in fields},
        **{name: iso(getattr(job, name)) if has_times else None for name in _DISPATCH_TIMES},
        "failed_at": iso(job.failed_at),
        "started_at": iso(attempt.started_at),
        "finished_at": iso(job.finished_at),
        **_durations(source, start.started_at if start else None, listing),
        "worker": attempt.worker,
        "progress": attempt.progress,
        "batch_id": job.batch_id,
        "error": error and str(error),
        "is_cancelled": isinstance(source, Record) and bool(source.cancelled and start),
        "can_stop": bool(start and start.stop_name),
    }


_DISPATCH_TIMES = ("created_at", "available_at")


def _durations(job: Record | Entry, started: float | None, listing: Listing) -> dict[str, Any]:
    ended = listing.runtime.storage.now()
    if isinstance(job, Entry):
        started, ended = job.started_at, job.finished_at
    waited = max(0.0, started - job.available_at) if started and job.key else None
    ran = max(0.0, ended - started) if started else None
    return {"wait_seconds": waited and round(waited, 4), "run_seconds": ran and round(ran, 4)}


def keyring(runtime: Runtime, reveal: bool) -> Keyring:
    return runtime.settings.keyring if reveal else _NO_KEYS


def report(counts: Mapping[str, int]) -> str:
    return "; ".join(
        f"{counts[fate]:,} {words}" for fate, words in _FATES.items() if fate in counts
    )


def iso(instant: datetime | float | None) -> str | None:
    if isinstance(instant, int | float):
        instant = datetime.fromtimestamp(instant, UTC)
    return instant.isoformat(timespec="milliseconds") if instant else None


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f} ms"
    size, unit = next((pair for pair in _UNITS if seconds >= 2 * pair[0]), _UNITS[-1])
    return f"{round(seconds / size, int(seconds < 10)):g} {unit}"


def relative(instant: str | None, now: float) -> str:
    """Turns a time as `iso` gives it into words such as "5 min ago" or "in 2 h"."""
    if not instant:
        return ""
    seconds = int(now - datetime.fromisoformat(instant).timestamp())
    return f"in {duration(-seconds)}" if seconds < 0 else f"{duration(seconds)} ago"


def progress(pair: tuple[float, float | None] | None) -> str:
    return " of ".join(f"{round(n, 2):,}" for n in pair if n is not None) if pair else ""


def unread(jobs: int) -> str:
    return (
        f"{jobs:,} job(s) could be searched only in part: their arguments or errors are damaged, "
        "pickled or too large for history, or need a key that is not set"
    )
