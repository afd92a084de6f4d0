"""Checks a deployment for what could lose jobs, or leave them unrun."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Literal, NamedTuple

from celery_jobs.admin import overview
from celery_jobs.admin.selection import full_storage
from celery_jobs.encryption import envelope
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import Runtime

#: How many waiting and how many failed jobs are looked at for keys that are not set.
SAMPLE_JOBS = 1000


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "error"]
    detail: str


def examine(runtime: Runtime) -> Iterator[Finding]:
    """Yield the findings of each check, and stop at the first that cannot be carried out."""
    for check in (_settings, _storage, _keys, _queues):
        try:
            yield from check(runtime)
        except (ConfigurationError, QueueUnavailable) as error:
            yield Finding(check.__name__[1:], "error", str(error))
            return


def _settings(runtime: Runtime) -> Iterator[Finding]:
    yield Finding("settings", "ok", f"the lease is {runtime.settings.lease:g} s")


def _storage(runtime: Runtime) -> Iterator[Finding]:
    runtime.storage.check()
    kind = type(runtime.storage).__name__
    yield Finding("storage", "ok", f"{kind} answers, and has a known schema")
    if path := runtime.storage_file:
        yield Finding("storage", "ok", f"the file is {path}")
    storage = full_storage(runtime)
    for warning in (*storage.warnings(), *storage.slowdowns()):
        yield Finding("storage", "warning", warning)


def _keys(runtime: Runtime) -> Iterator[Finding]:
    keyring, mode = runtime.settings.keyring, runtime.settings.encryption
    listings = full_storage(runtime).pending(), runtime.storage.failed()
    bodies = (
        job.message.partition(b"\n")[2]
        for job in chain.from_iterable(islice(jobs, SAMPLE_JOBS) for jobs in listings)
    )
    used = set(filter(None, map(envelope.key_id, bodies)))
    if missing := sorted(key.hex() for key in used.difference(keyring.ids)):
        fix = "add it to QUEUE_KEY"
        yield Finding("keys", "error", f"stored jobs need the key {', '.join(missing)}; {fix}")
    elif not keyring:
        yield Finding("keys", "warning", "payloads are stored in clear; set QUEUE_KEY")
    elif mode != "require":
        yield Finding("keys", "warning", f"jobs_encryption is {mode!r}; end the rollout")
    else:
        yield Finding("keys", "ok", f"{len(keyring.ids)} set; {keyring.first.id.hex()} encrypts")


def _queues(runtime: Runtime) -> Iterator[Finding]:
    for row in overview.queues(runtime):
        name = row["queue"]
        if row["paused"]:
            yield Finding("queues", "warning", f"{name} is paused")
        elif row["workers"]:
            yield Finding("queues", "ok", f"{name} has {row['workers']} worker(s)")
        else:
            stuck = overview.NO_WORKER in row["waiting_because"]
            fix = f"no worker serves {name}; start one with -Q {name}"
            yield Finding("queues", "error" if stuck else "warning", fix)
