"""Where jobs wait. Nothing here imports Celery or decides what happens to a job."""

from celery_jobs.storage.base import Storage, Watcher, interleave
from celery_jobs.storage.full import CONTROL_TOPIC, FullStorage, require_full
from celery_jobs.storage.records import (
    Change,
    Claim,
    ClaimRequest,
    HistoryEntry,
    NewJob,
    Outcome,
    Record,
    Retention,
    Value,
    Wake,
)
from celery_jobs.storage.url import open_storage

__all__ = [
    "CONTROL_TOPIC",
    "Change",
    "Claim",
    "ClaimRequest",
    "FullStorage",
    "HistoryEntry",
    "NewJob",
    "Outcome",
    "Record",
    "Retention",
    "Storage",
    "Value",
    "Wake",
    "Watcher",
    "interleave",
    "open_storage",
    "require_full",
]
