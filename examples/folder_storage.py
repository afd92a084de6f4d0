"""A storage that keeps each job in a file, to show what the core interface takes.

    app = Celery("shop", broker="jobs://")
    celery_jobs.install(app, storage=FolderStorage("/srv/shop/jobs"))

It reads the whole folder for each call, so it suits a few hundred jobs, on Linux or macOS.
"""

import base64
import fcntl
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from celery_jobs.storage import Record, Storage, interleave


class FolderStorage(Storage):
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(0o770, parents=True, exist_ok=True)

    @contextmanager
    def _locked(self):
        """Yield all jobs by key, and keep other threads and processes out meanwhile."""
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            jobs = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
            yield {job["key"]: job for job in sorted(jobs, key=lambda job: job["key"])}
            os.fsync(folder)
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
            os.close(folder)

    def _save(self, job, **changes):
        job.update(changes)
        if isinstance(job["message"], bytes):
            job["message"] = base64.b64encode(job["message"]).decode()
        draft = self.folder / "draft"
        with draft.open("w") as file:
            json.dump(job, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / f"{job['key']}.json")

    def _delete(self, job):
        (self.folder / f"{job['key']}.json").unlink()

    def push(self, jobs):
        with self._locked() as stored:
            now = time.time()
            for key, new in enumerate(jobs, max(stored, default=0) + 1):
                self._save(
                    dict(new._asdict(), key=key, lost=0, started=False, cancelled=False),
                    token=None,
                    created_at=now,
                    available_at=now + new.delay,
                    failed_at=now if new.state == "failed" else None,
                )

    def claim(self, demand):
        with self._locked() as stored:
            now = time.time()
            due = {queue: [] for queue in demand.queues}
            for job in sorted(stored.values(), key=lambda job: -job["priority"]):
                if demand.reap and job["state"] == "running" and job["lease_until"] < now:
                    self._save(job, state="ready", token=None, lost=job["lost"] + 1)
                wanted = job["queue"] in due and job["priority"] >= demand.min_priority
                if wanted and _waits(job) and job["available_at"] <= now:
                    due[job["queue"]].append((job["priority"], job))
            chosen = interleave(due.values(), demand.limit)
            for job in chosen:
                token = os.urandom(8).hex()
                self._save(job, state="running", token=token, lease_until=now + demand.lease)
            return [_record(job) for job in chosen]

    def renew(self, claims, lease, *, started=False):
        with self._locked() as stored:
            for job in filter(None, (_held(stored, claim) for claim in claims)):
                self._save(job, lease_until=time.time() + lease, started=job["started"] or started)
            return [claim for claim in claims if not _held(stored, claim)]

    def finish(self, outcomes):
        with self._locked() as stored:
            for outcome in outcomes:
                if job := _held(stored, outcome.claim):
                    self._apply(job, outcome)

    def _apply(self, job, outcome):
        if outcome.action == "complete":
            self._delete(job)
            return
        job.update(token=None, prunable=outcome.prunable, error=outcome.error)
        if outcome.action != "release":
            job.update(attempts=outcome.attempts, errors=outcome.errors, started=False)
        if new := outcome.replacement:
            job.update(queue=new.queue, priority=new.priority, message=new.message)
        if outcome.action == "fail":
            self._save(job, state="failed", failed_at=time.time())
        else:
            state = "scheduled" if outcome.delay else "ready"
            self._save(job, state=state, available_at=time.time() + outcome.delay)

    def failed(self, *, queue=None, name=None, error=None, id=None):
        with self._locked() as stored:
            return map(_record, _failures(stored, queue=queue, name=name, error=error, id=id))

    def retry(self, jobs):
        retried = 0
        with self._locked() as stored:
            for job in jobs:
                for found in _failures(stored, key=job.key, failed_at=job.failed_at):
                    found.update(attempts=0, lost=0, failed_at=None)
                    self._save(found, state="ready", message=job.message)
                    retried += 1
        return retried

    def flush(self, *, id=None, keep=None):
        with self._locked() as stored:
            doomed = _failures(stored, id=id, prunable=None if keep is None else True)[keep:]
            for job in doomed:
                self._delete(job)
            return len(doomed)

    def count(self, queue=None):
        with self._locked() as stored:
            return sum(_waits(job) and queue in (None, job["queue"]) for job in stored.values())


def _waits(job):
    return job["state"] in ("ready", "scheduled")


def _held(stored, claim):
    job = stored.get(claim.key)
    return job if job and job["token"] == claim.token else None


def _failures(stored, **wanted):
    found = [
        job
        for job in stored.values()
        if job["state"] == "failed" and all(v in (None, job[k]) for k, v in wanted.items())
    ]
    return sorted(found, key=lambda job: (job["failed_at"], job["key"]), reverse=True)


def _record(job):
    fields = {**job, "message": base64.b64decode(job["message"])}
    return Record(*(fields[name] for name in Record._fields))
