"""Encrypts what is stored again with the first key, so that the others can go."""

import base64
import json
import re
from collections import Counter
from itertools import batched, chain

from celery_jobs import entries
from celery_jobs.admin.selection import STATES, Progress, full_storage, pages
from celery_jobs.encryption import envelope
from celery_jobs.errors import ConfigurationError, DecryptionError, UnreadableMessage
from celery_jobs.flow import membership, names
from celery_jobs.message import Message
from celery_jobs.plugin import CONTENT_TYPE
from celery_jobs.runtime import Runtime
from celery_jobs.storage import Change, Record

#: A job can move from one listing to another during a pass, so the last pass has to find nothing.
MAX_PASSES = 4
HISTORY_ROWS = 200
#: An envelope in base64. A new one is as long as the old, so it fits wherever that one stood.
_SEALED = re.compile(base64.b64encode(envelope.PREFIX) + rb"[A-Za-z0-9+/]{64,}={0,2}")


def rekey(runtime: Runtime, progress: Progress = int) -> dict[str, int]:
    """Encrypt jobs, history, results and batch callbacks with the first key, and count them.

    `busy` items kept running or changing; `unreadable` ones need a key that is not set.
    """
    if not runtime.settings.keyring:
        raise ConfigurationError("No key is set; set QUEUE_KEY to the new key, a comma and the old")
    rewritten = 0
    for _ in range(MAX_PASSES):
        one = _Pass(runtime)
        one.jobs(progress)
        one.history(progress)
        one.values()
        rewritten += one.counts["rewritten"]
        if not (one.counts["rewritten"] or one.counts["busy"]):
            break
    return {"rewritten": rewritten, **{name: one.counts[name] for name in ("busy", "unreadable")}}


class _Pass:
    """One sweep over everything that is stored encrypted."""

    def __init__(self, runtime: Runtime) -> None:
        self._storage, self._keyring = full_storage(runtime), runtime.settings.keyring
        self.counts: Counter[str] = Counter()

    def jobs(self, progress: Progress) -> None:
        everything = chain(self._storage.pending(None, STATES), self._storage.failed())
        for page in pages(everything, progress):
            pairs = [(job, new) for job in page if (new := self._job(job)) != job]
            changed = self._storage.rewrite(pairs) if pairs else 0
            self.counts.update(rewritten=changed, busy=len(pairs) - changed)

    def history(self, progress: Progress) -> None:
        """An entry that has been deleted meanwhile needs no key."""
        for page in batched(self._storage.history(), HISTORY_ROWS, strict=False):
            changed = [
                one._replace(data=new) for one in page if (new := self._entry(one.data)) != one.data
            ]
            self.counts["rewritten"] += self._storage.rewrite_history(changed) if changed else 0
            progress(len(page))

    def _entry(self, data: bytes) -> bytes:
        if (entry := entries.read(data)) is None:
            return data
        entry.errors = self._text(entry.errors.encode()).decode()
        if entry.is_sealed and entry.contents:
            entry.contents = self._envelope(entry.contents)
        return entries.encode(entry)

    def values(self) -> None:
        storage = self._storage
        if storage.get_values([names.SALT_NAME])[0]:
            names.load_salt(storage, self._keyring)  # Loading encrypts it under every key.
        for prefix, reseal in (("celery-task", self._text), ("batch-callbacks:", self._callbacks)):
            for name, value, ttl in self._storage.scan_values(prefix):
                if (new := reseal(value)) != value:
                    done = storage.commit(Change({name: value}, values={name: (new, ttl)}))
                    self.counts["rewritten" if done else "busy"] += 1

    def _job(self, job: Record) -> Record:
        errors = self._text(job.errors.encode()).decode()
        return job._replace(message=self._message(job.message), errors=errors)

    def _envelope(self, sealed: bytes) -> bytes:
        if envelope.key_id(sealed) == self._keyring.first.id:
            return sealed
        try:
            return envelope.seal(self._keyring, *envelope.unseal(self._keyring, sealed, None))
        except DecryptionError:
            self.counts["unreadable"] += 1
            return sealed

    def _text(self, text: bytes) -> bytes:
        def replace(match: re.Match[bytes]) -> bytes:
            if len(match[0]) % 4:
                return match[0]
            return base64.b64encode(self._envelope(base64.b64decode(match[0])))

        return _SEALED.sub(replace, text)

    def _message(self, message: bytes) -> bytes:
        try:
            unpacked = Message.unpack(message)
        except UnreadableMessage:
            return message
        if unpacked.content_type != CONTENT_TYPE:
            return message
        return message.removesuffix(unpacked.body) + self._envelope(unpacked.body)

    def _callbacks(self, value: bytes) -> bytes:
        jobs = {when: membership.unpack(fields) for when, fields in json.loads(value).items()}
        new = {when: job._replace(message=self._message(job.message)) for when, job in jobs.items()}
        packed = {when: membership.pack(job) for when, job in new.items()}
        return value if new == jobs else json.dumps(packed).encode()
