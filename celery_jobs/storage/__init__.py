"""Where jobs wait. Nothing here imports Celery or decides what happens to a job."""

from celery_jobs.storage.base import (
    Coordinator,
    Inspectable,
    Listable,
    Noticeboard,
    Storage,
    Transactional,
    ValueStore,
    Watchable,
    Watcher,
    interleave,
)
from celery_jobs.storage.records import (
    Change,
    Claim,
    ClaimRequest,
    NewJob,
    Outcome,
    Record,
    Retention,
    Wake,
)
from celery_jobs.storage.url import open_storage

__all__ = [
    "Change",
    "Claim",
    "ClaimRequest",
    "Coordinator",
    "Inspectable",
    "Listable",
    "NewJob",
    "Noticeboard",
    "Outcome",
    "Record",
    "Retention",
    "Storage",
    "Transactional",
    "ValueStore",
    "Wake",
    "Watchable",
    "Watcher",
    "interleave",
    "open_storage",
]
