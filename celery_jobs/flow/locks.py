"""Reads the locks that are recorded on jobs, and finds jobs by them."""

from typing import Any

import msgspec

from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Record

#: By the kind of rule. The first item of each lock is the key of the rule's state.
Locks = dict[str, list[Any]]
_decode = msgspec.json.Decoder(Locks).decode


def parse_locks(text: str) -> Locks:
    """Locks of a kind that only a newer release knows are kept, and otherwise ignored."""
    return _decode(text) if text else {}


def has_lock(job: Record, key: str) -> bool:
    return any(lock[0] == key for lock in parse_locks(job.locks).values())


def jobs_with_lock(transaction: Transaction, id: str, key: str) -> list[Record]:
    """The stored jobs with this id and a lock on `key`, oldest first.

    A rule's state names its holder by id, because a job has no key before it is stored. Users
    repeat ids, so the holder is the last of these.
    """
    return [job for job in transaction.find(id) if has_lock(job, key)]


def has_successor(transaction: Transaction, job: Record, key: str) -> bool:
    """Whether a later job with the same id has taken over this job's lock."""
    return any(other.key > job.key for other in jobs_with_lock(transaction, job.id, key))
