"""The checks between a message's arrival and its request, for every way of running jobs."""

from collections import deque
from collections.abc import Container
from typing import Any

from celery_jobs.execution import decode
from celery_jobs.storage import Record
from celery_jobs.worker.delivery import Delivery, StoredDelivery
from celery_jobs.worker.gather import gather
from celery_jobs.worker.quarantine import Quarantine


class Reception:
    def __init__(self, known: Container[str], quarantine: Quarantine | None = None) -> None:
        self._known, self._quarantine = known, quarantine or Quarantine()

    def clears(
        self, message: Any, delivery: Delivery, nearby: deque[Record], limit: int | None = None
    ) -> bool:
        """Whether it is to run now. Raises the reason if it can never run as it is."""
        decode.admit(message, delivery, self._known)
        if not isinstance(delivery, StoredDelivery):
            return True
        if delivery.job.lost > 1 and not self._quarantine.admit(delivery):
            return False
        if not (delivery.rules and delivery.rules.bulk_size):
            return True
        return gather(delivery, message, nearby, limit)
