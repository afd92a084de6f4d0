"""Gates: a Job's dispatches wait, and then run together."""

from typing import Any

from celery_jobs import parsing
from celery_jobs.errors import ConfigurationError
from celery_jobs.flow.rule import Refusal, Rule, StartRequest
from celery_jobs.flow.transaction import Transaction
from celery_jobs.storage import Record

MAX_MINIMUM_COUNT = 10_000
#: How far down the wait queue to look for a job of the open run.
LOOK_AHEAD = 1000
KEEP_SECONDS = 30 * 24 * 3600


class Gate(Rule):
    """A run is every job that is due when the gate opens. Each queue has a gate of its own."""

    kind = "gate"
    has_wait_queue = True

    def __init__(self, owner: str, minimum_count: Any, update_interval: Any, max_wait: Any) -> None:
        self.minimum, self.interval, self.max_wait = 1, 0.0, None
        if minimum_count is not None:
            what = f"{owner}.minimum_count"
            self.minimum = parsing.integer(what, minimum_count, 1, MAX_MINIMUM_COUNT)
        if update_interval is not None:
            self.interval = parsing.seconds(f"{owner}.update_interval", update_interval, 0.001)
        if max_wait is not None:
            self.max_wait = parsing.seconds(f"{owner}.max_wait", max_wait, 0.001)
            if self.minimum == 1:
                raise ConfigurationError(
                    f"{owner}.max_wait ends the wait for minimum_count; set that above 1, or "
                    "remove max_wait"
                )

    @property
    def is_always_open(self) -> bool:
        """Such a gate only gives a bulk Job the wait queue from which its calls are filled."""
        return self.minimum == 1 and not self.interval

    def _state_name_for(self, request: StartRequest) -> str:
        return self.state_name(request.keys[self.kind], request.job.queue)

    def state_name(self, key: str, queue: str) -> str:
        return f"{key}:{queue}"

    def opened_at(self, transaction: Transaction, request: StartRequest) -> float:
        return float((transaction.peek(self._state_name_for(request)) or [0.0])[0])

    def check_group(
        self, transaction: Transaction, request: StartRequest, due: list[float]
    ) -> Refusal | None:
        """Open the gate if it may, or refuse. `due` is when each of the claimed jobs fell due."""
        job, key = request.job, self._state_name_for(request)
        if self.is_always_open or min(due) <= (opened := self.opened_at(transaction, request)):
            return None
        transaction.get(key)
        wait_queue = request.keys[self.kind]
        due = due + transaction.storage.peek_wait_queue(
            wait_queue, job.queue, max(self.minimum, LOOK_AHEAD)
        )
        if min(due) <= opened:
            # Admit this newer, higher-priority job, or it blocks the eligible jobs behind it.
            return None
        if (wait := self._opens_at(opened, due, bool(job.errors)) - transaction.now) <= 0:
            transaction.put(key, [transaction.now], self.interval + KEEP_SECONDS)
            return None
        # Change the state, so that of two jobs that arrive together, one counts again with both.
        transaction.put(key, [opened, job.token], self.interval + KEEP_SECONDS)
        return Refusal(None if wait == float("inf") else wait)

    def _opens_at(self, opened: float, due: list[float], is_retry: bool) -> float:
        """When the gate opens if no other job comes. A retry has been counted once already."""
        counted = 0.0
        if len(due) < self.minimum and not is_retry:
            counted = min(due) + self.max_wait if self.max_wait else float("inf")
        return max(opened + self.interval, counted)

    def room(self, transaction: Transaction, key: str, head: Record) -> int:
        if self.is_always_open:
            return 1
        opened: float = (transaction.peek(self.state_name(key, head.queue)) or [0.0])[0]
        due = transaction.storage.peek_wait_queue(key, head.queue, max(self.minimum, LOOK_AHEAD))
        if in_open_run := sum(since <= opened for since in due):
            return in_open_run
        return int(bool(due) and self._opens_at(opened, due, head.attempts > 0) <= transaction.now)
