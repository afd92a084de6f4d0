"""Takes back the jobs whose lease has ended, unless their worker may only be held up.

When the storage stalls, or this whole machine pauses or has its clock set, every worker is late
with its renewals. They then get a full lease to catch up.
"""

import time

from celery_jobs.storage import FullStorage, Storage

#: How long a live worker may take to renew, once the storage is seen to take writes.
GRACE_SECONDS = 0.3
_PROBE = "reaper-probe"


class Reaper:
    def __init__(self, storage: Storage, lease: float) -> None:
        self._storage, self._lease = storage, lease
        self._last_contact = time.monotonic()
        self._clock_offset = time.time() - self._last_contact
        self._not_before = 0.0

    def reap(self) -> None:
        try:
            self._reap()
        except BaseException:
            self._hold_off()
            raise

    def _reap(self) -> None:
        storage = self._storage
        if not isinstance(storage, FullStorage):
            if self._may_reap():
                storage.reap()
            return
        instant = storage.when_a_lease_has_ended()
        if not self._may_reap() or instant is None:
            return
        # Reads can go on while writes, and so all renewals, are stuck.
        began = time.monotonic()
        storage.set_value(_PROBE, b"", self._lease)
        if time.monotonic() - began > self._lease / 4:
            self._hold_off()
            return
        time.sleep(GRACE_SECONDS)
        if self._may_reap():
            storage.reap_before(instant)

    def _may_reap(self) -> bool:
        """Call it after each contact with the storage, so that it sees the gaps between them."""
        now = time.monotonic()
        offset = time.time() - now  # It moves when the clock is set, and in a suspend.
        if now - self._last_contact + abs(offset - self._clock_offset) > self._lease / 2:
            self._hold_off()
        self._last_contact, self._clock_offset = now, offset
        return now >= self._not_before

    def _hold_off(self) -> None:
        self._not_before = time.monotonic() + self._lease
