"""Where jobs wait. Nothing here imports Celery or decides what happens to a job."""

from celery_jobs.storage.base import (
    Listable,
    Noticeboard,
    Storage,
    ValueStore,
    Watchable,
    Watcher,
    interleave,
)
from celery_jobs.storage.records import Claim, Demand, NewJob, Outcome, Record
from celery_jobs.storage.url import open_storage

__all__ = [
    "Claim",
    "Demand",
    "Listable",
    "NewJob",
    "Noticeboard",
    "Outcome",
    "Record",
    "Storage",
    "ValueStore",
    "Watchable",
    "Watcher",
    "interleave",
    "open_storage",
]
