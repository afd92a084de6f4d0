"""Wakes the blocked jobs that may start, so that no job depends on a single wake-up."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery_jobs.flow.names import state_key
from celery_jobs.flow.rule import KINDS, UNLIMITED, Rule
from celery_jobs.flow.rules import Rules
from celery_jobs.flow.transaction import Transaction
from celery_jobs.runtime import runtime_of
from celery_jobs.storage import Change, FullStorage, Record, Storage, Wake

#: How many wait queues one call looks at.
PAGE_WAIT_QUEUES = 200
#: The most jobs that one call wakes in a wait queue. Each of them wakes others as it starts.
MAX_WOKEN_JOBS = 100

#: Rules, each with the key of the state that it keeps for one job.
Limits = list[tuple[Rule, str]]


class WaitQueueCheck:
    """Checks the first job of each wait queue against the present rules and their state.

    It takes no lock and changes no rule's state. A woken job still has to be admitted.
    """

    def __init__(self, storage: Storage, tasks: Mapping[str, Any]) -> None:
        self._storage, self._tasks = storage, tasks
        self._cursor: str | None = None

    def run(self) -> int:
        """Check the next page of wait queues, and return how many of them were woken."""
        storage = self._storage
        if not isinstance(storage, FullStorage):
            return 0
        self._cursor, heads = storage.blocked_heads(self._cursor, PAGE_WAIT_QUEUES)
        wakes = self._wakes(storage, heads) if heads else {}
        if not wakes:
            return 0
        storage.commit(Change(wakes=list(wakes.values())))
        # A wake-up passes over a job that an open transaction has locked. If that counted, the
        # caller would spin until the transaction ended.
        found = storage.find([head.id for head in heads if head.key in wakes])
        return len(wakes.keys() - {job.key for job in found if job.state == "blocked"})

    def _wakes(self, storage: FullStorage, heads: Sequence[Record]) -> dict[int, Wake]:
        """By the key of each head that has room, the wake-up for its wait queue."""
        limits = {head.key: self._limits(head) for head in heads}
        keys = {head.wait_queue or "" for head in heads}
        for head in heads:
            keys.update(rule.state_name(key, head.queue) for rule, key in limits[head.key])
        transaction = Transaction(storage, list(keys), ())
        for kind, rule_class in KINDS.items():
            rule_class.prefetch(transaction, [key for key in keys if _kind_of(key) == kind])
        wakes = {}
        for head in heads:
            if jobs := self._room(transaction, head, limits[head.key]):
                wakes[head.key] = Wake(head.wait_queue or "", head.queue, min(jobs, MAX_WOKEN_JOBS))
        return wakes

    def _limits(self, head: Record) -> Limits:
        """The rules that keep this job in its wait queue. None do if they have changed since."""
        task, wait_queue = self._tasks.get(head.name), head.wait_queue or ""
        rules: Rules | None = getattr(task, "flow_rules", None)
        if rules is None:
            return []
        limits = []
        for rule in rules.rules:
            is_owner = rule.kind == _kind_of(wait_queue)
            if is_owner and (rule.key or rule is rules.gate):
                limits.append((rule, wait_queue))
            elif rule.has_wait_queue and (is_owner or rules.bulk_size) and rule is not rules.gate:
                # A bulk Job's dispatches stay in the gate's wait queue, whichever rule refuses.
                salt = runtime_of(task.app).flow_salt  # type: ignore[union-attr]
                limits.append((rule, state_key(rule.kind, rule.name or head.name, None, salt)))
        return limits if any(key == wait_queue for _, key in limits) else []

    def _room(self, transaction: Transaction, head: Record, limits: Limits) -> int:
        if head.name in self._tasks:
            rooms = (rule.room(transaction, key, head) for rule, key in limits)
            return max(0, min(rooms, default=UNLIMITED))
        # The task may be another service's, whose limit is not known here.
        wait_queue = head.wait_queue or ""
        rule_class = KINDS.get(_kind_of(wait_queue))
        return int(rule_class is not None and rule_class.is_unused(transaction, wait_queue))


def _kind_of(key: str) -> str:
    return key.partition(":")[0]
