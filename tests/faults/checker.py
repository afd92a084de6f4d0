"""Compares the log that senders and jobs have written with the guarantees.

A job is known by its label, whose first word is its kind: `chain-7.1`. A label with `>` belongs to
a job that a worker stores when others end: `chain-7.1>next`.
"""

from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import NamedTuple

LEASE = 3
#: An outcome waits briefly to share a write, so a fault can undo a job that had already ended.
UNSTORED_SECONDS = 2
RECOVERY_SECONDS = LEASE + 5
#: How long after a server's fault a process may still come upon a dead connection or a replica.
RECONNECT_SECONDS = 15
#: Faults that may repeat the jobs of the worker that they hit. No fault but these and the next
#: explains a repeat: not a stalled or full server, a deploy, or a user's transaction.
WORKER_CRASHES = ("kill_child", "kill_worker", "freeze_worker", "deploy_with_kill")
#: Faults after which a server may have lost its last writes.
DATA_LOSSES = ("fail_over", "crash_master", "fill_disk")
#: Faults that may lose a write or its reply, and so repeat a job of any worker.
SERVER_CRASHES = (*DATA_LOSSES, "restart_server", "cut_connections", "deploy_while_reconnecting")
#: Faults that rightly put off taking over a dead worker's jobs.
DELAYS = (
    *SERVER_CRASHES,
    "deploy_with_kill",
    *("kill_worker", "freeze_worker", "jump_clock", "freeze_server", "stall_server", "fill_redis"),
)
#: What may be added between the middle third of a soak and the last. The storage rightly keeps
#: failed jobs, finished batches and statistics.
GROWTH = {"worker MiB": 4, "open files and connections": 4, "storage MiB": 4}


class Fault(NamedTuple):
    kind: str
    #: The process id of the worker that was picked for it.
    worker: int
    began: float
    ended: float


class Run(NamedTuple):
    attempt: int
    worker: int
    time: float
    #: The stored job's key, which tells a second copy of it from a second start of one copy.
    copy: str


class RunLog:
    def __init__(self, text):
        #: The labels that must run, and those that were cancelled or rolled back and must not.
        self.sent, self.withdrawn = set(), set()
        self.starts, self.ends = defaultdict(list), defaultdict(list)
        for line in text.split("\n")[:-1]:
            event, label, attempt, worker, when, copy = line.split()
            if event in ("sent", "withdrawn"):
                getattr(self, event).add(label)
            else:
                runs = self.starts if event == "start" else self.ends
                runs[label].append(Run(int(attempt), int(worker), float(when), copy))

    def repeats(self):
        """Pairs of starts of one job, but for a retry after an error that the job raised."""
        for label, starts in self.starts.items():
            for first, second in pairwise(starts):
                raised = label.startswith("doomed") or (
                    label.startswith("retried") and not first.attempt
                )
                if not (raised and second.attempt > first.attempt):
                    yield label, first, second

    def recoveries(self, faults):
        """Seconds from a worker's death to the next start of each job that it had begun.

        After an outage nobody takes a job over for a further lease, so then they count from there.
        """
        deaths = {fault.worker: fault.ended for fault in faults if fault.kind == "kill_worker"}
        delays = [fault for fault in faults if fault.kind in DELAYS]
        for label, first, second in self.repeats():
            death = deaths.get(first.worker, 0)
            ends = self.ends.get(label, ())
            had_ended = any(first.time <= end.time < death - UNSTORED_SECONDS for end in ends)
            if first.time < death < second.time and not had_ended:
                yield label, second.time - max(f.ended for f in delays if f.began < second.time)


def violations(log, faults, failed, leftovers):
    """`failed` are the labels among the failed jobs, and `leftovers` what the storage still holds."""
    yield from _wrong_endings(log, faults, failed)
    yield from (("stuck", thing) for thing in leftovers)
    yield from _wrong_repeats(log, faults)
    yield from _harmed_by_deploys(log, faults)
    recoveries = list(log.recoveries(faults))
    if not recoveries and sum(fault.kind == "kill_worker" for fault in faults) >= 5:
        yield "no recovery", "No killed worker was running a job, so nothing was shown"
    for label, seconds in recoveries:
        if seconds > RECOVERY_SECONDS:
            yield "slow recovery", f"{label} after {seconds:.1f} s"


def thirds(samples, what):
    size = len(samples) // 3
    return [median(one[what] for one in samples[n * size :][:size]) for n in range(3)]


def growth(samples):
    for what, allowed in GROWTH.items():
        _, middle, last = thirds(samples, what)
        if last - middle > allowed:
            yield "growing", f"{what}: from {middle:.1f} to {last:.1f}"


def _has_one_attempt(label):
    return label.startswith("once") or label.endswith(">once")


def _wrong_endings(log, faults, failed):
    kinds = {fault.kind for fault in faults}
    for label in log.sent - log.ends.keys() - failed:
        yield "lost", label
    for label in log.withdrawn & log.starts.keys():
        yield "not withdrawn", label
    for label in failed:
        may_fail = (
            label.startswith(("doomed", "refused"))
            or (_has_one_attempt(label) and kinds & {*WORKER_CRASHES, *SERVER_CRASHES})
            # A full Redis drops results, without which a chord's body cannot run.
            or (label.endswith(">body") and "fill_redis" in kinds)
        )
        if not may_fail:
            yield "failed", label
    fills = [fault for fault in faults if fault.kind == "fill_redis"]
    for label in log.sent:
        if label.startswith("refused") and label not in failed:
            yield "not failed", label
        if label.startswith("filler") and (ends := log.ends.get(label)):
            fill = max((f for f in fills if f.began < ends[0].time), key=lambda f: f.began)
            if ends[0].time > fill.ended:
                yield "not drained", label


def _wrong_repeats(log, faults):
    losses = [fault for fault in faults if fault.kind in DATA_LOSSES]
    for label, first, second in log.repeats():
        if _has_one_attempt(label):
            yield "started twice", label
        elif ">" in label and first.copy != second.copy:
            if not any(_explains(fault, first, second) for fault in losses):
                yield "stored twice", f"{label} {first} {second}"
        elif not any(_explains(fault, first, second) for fault in faults):
            yield "repeated", f"{label} {first} {second}"


def _harmed_by_deploys(log, faults):
    """Where there were only deploys: none spends an attempt, or repeats a job that had time to end."""
    if faults and {fault.kind for fault in faults} <= {"deploy", "deploy_with_kill"}:
        for label, first, second in log.repeats():
            if second.attempt > first.attempt or not label.startswith("lasting"):
                yield "harmed by a deploy", f"{label} {first} {second}"


def _explains(fault, first, second):
    if fault.kind in SERVER_CRASHES:
        aftermath = RECONNECT_SECONDS
    elif fault.kind in WORKER_CRASHES and fault.worker in (first.worker, second.worker):
        aftermath = LEASE
    else:
        return False
    return fault.began - UNSTORED_SECONDS < second.time and first.time < fault.ended + aftermath
