"""Random sequences of operations, on each storage and on a list in memory."""

import itertools
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from celery_jobs.storage import Change, Claim, ClaimRequest, NewJob, Outcome, Wake

QUEUES = st.sampled_from("ab")
PICK = st.integers(0, 20)
HOUR = 3600


@dataclass
class Row:
    id: str
    queue: str
    priority: int
    state: str
    line: str | None
    attempts: int = 0
    cancelled: bool = False
    claim: Claim | None = None


class Model(RuleBasedStateMachine):
    rounds = itertools.count()

    def __init__(self, storage):
        super().__init__()
        self.storage, self.prefix = storage, f"r{next(self.rounds)}"
        self.rows, self.old_claims, self.paused, self.value = [], [], set(), None
        self.ids = (f"{self.prefix}-{n}" for n in itertools.count())

    def where(self, *states, queue=None):
        """In queue order: the sort is stable, and the rows are in the order of their pushes."""
        rows = [row for row in self.rows if row.state in states and queue in (None, row.queue)]
        return sorted(rows, key=lambda row: -row.priority)

    def pick(self, n, *states):
        return (rows := self.where(*states)) and rows[n % len(rows)]

    def wake_rows(self, queue, jobs):
        for row in [row for row in self.where("ready", "blocked", queue=queue) if row.line][:jobs]:
            row.state = "ready"

    @rule(
        queue=QUEUES,
        priority=st.sampled_from([-100, 0, 0, 7]),
        state=st.sampled_from(["ready", "ready", "scheduled", "blocked"]),
    )
    def push(self, queue, priority, state):
        row = Row(
            next(self.ids),
            self.prefix + queue,
            priority,
            state,
            self.prefix if state == "blocked" else None,
        )
        self.storage.push(
            [
                NewJob(
                    row.id,
                    "job",
                    row.queue,
                    priority,
                    b"\0",
                    state,
                    HOUR * (state == "scheduled"),
                    line=row.line,
                )
            ]
        )
        self.rows.append(row)
        self.wake_rows(row.queue, state == "blocked")

    @rule(queue=QUEUES, limit=st.integers(1, 3))
    def claim(self, queue, limit):
        queue = self.prefix + queue
        expected = [] if queue in self.paused else self.where("ready", queue=queue)[:limit]
        claimed = self.storage.claim(ClaimRequest([queue], limit, HOUR, reap=True))
        assert [(job.id, job.attempts, job.cancelled) for job in claimed] == [
            (r.id, r.attempts, r.cancelled) for r in expected
        ]
        for row, job in zip(expected, claimed, strict=True):
            row.state, row.claim = "running", job.claim

    @rule(
        n=PICK,
        action=st.sampled_from(["complete", "release", "requeue", "fail", "block"]),
        later=st.booleans(),
    )
    def finish(self, n, action, later):
        if row := self.pick(n, "running"):
            self.storage.finish(
                [
                    Outcome(
                        row.claim,
                        action,
                        row.attempts + 1,
                        delay=HOUR * later,
                        wait_queue=self.prefix,
                    )
                ]
            )
            self.old_claims.append(row.claim)
            row.attempts += action in ("requeue", "fail")
            waits = "blocked" if action == "block" else "scheduled" if later else "ready"
            row.state = {"complete": "gone", "fail": "failed"}.get(
                action, "ready" if row.cancelled else waits
            )
            row.line = self.prefix if action == "block" else row.line

    @rule(n=PICK, action=st.sampled_from(["complete", "release", "fail"]))
    def use_an_old_claim(self, n, action):
        if self.old_claims:
            claim = self.old_claims[n % len(self.old_claims)]
            self.storage.finish([Outcome(claim, action)])
            assert self.storage.renew([claim], HOUR) == [claim]
            assert not self.storage.commit(
                Change(claims=[claim], values={self.prefix: (b"stale", None)})
            )

    @rule(n=PICK, retry=st.booleans())
    def retry_or_delete(self, n, retry):
        if row := self.pick(n, "failed"):
            [job] = self.storage.failed(id=row.id)
            act = (
                (lambda: self.storage.retry([job]))
                if retry
                else (lambda: self.storage.flush(id=row.id))
            )
            assert (act(), act()) == (1, 0)
            row.state, row.attempts, row.cancelled = "ready" if retry else "gone", 0, False

    @rule(n=PICK)
    def cancel(self, n):
        if row := self.pick(n, "ready", "scheduled", "blocked", "running"):
            self.storage.cancel([self.storage.get(row.id).key])
            row.cancelled, row.state = True, "running" if row.state == "running" else "ready"

    @rule(queue=QUEUES, paused=st.booleans())
    def pause(self, queue, paused):
        self.storage.set_paused(self.prefix + queue, paused)
        (self.paused.add if paused else self.paused.discard)(self.prefix + queue)

    @rule(
        queue=QUEUES,
        jobs=st.integers(1, 3),
        seen=st.sampled_from([None, b"1", b"2"]),
        new=st.sampled_from([None, b"1", b"2"]),
    )
    def swap_and_wake(self, queue, jobs, seen, new):
        wake = Wake(self.prefix, self.prefix + queue, jobs)
        done = self.storage.commit(
            Change({self.prefix: seen}, values={self.prefix: (new, None)}, wakes=[wake])
        )
        assert done == (seen == self.value)
        if done:
            self.value = new
            self.wake_rows(wake.queue, jobs)

    @invariant()
    def agrees(self):
        for queue in (self.prefix + "a", self.prefix + "b"):
            waiting = [
                row
                for row in self.where("ready", "scheduled", "blocked", queue=queue)
                if not row.cancelled
            ]
            assert [(job.id, job.state) for job in self.storage.pending(queue)] == [
                (row.id, row.state) for row in waiting
            ]
            assert self.storage.count(queue) == len(waiting)
            assert {job.id for job in self.storage.failed(queue=queue)} == {
                row.id for row in self.where("failed", queue=queue)
            }
        counted = [
            t.jobs
            for t in self.storage.queue_counts()
            if t.queue[:-1] == self.prefix and t.state != "running"
        ]
        assert sum(counted) == sum(
            not row.cancelled for row in self.where("ready", "scheduled", "blocked")
        )
        assert self.storage.get_values([self.prefix]) == [self.value]


def test_the_storage_behaves_like_the_model(each_storage):
    limits = settings(settings.default, max_examples=15, stateful_step_count=40)
    run_state_machine_as_test(lambda: Model(each_storage.jobs.storage), settings=limits)
