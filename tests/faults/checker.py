"""Compares the log with the guarantees."""

from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import NamedTuple

LEASE = 3
#: An outcome waits briefly to share a write, so a fault can undo a job that had already ended.
UNSTORED_SECONDS = 2
RECOVERY_SECONDS = LEASE + 5
DISABLING = ("kill_worker", "freeze_worker", "jump_clock")
#: What may be added between the middle third of a soak and the last. The storage rightly keeps
#: failed jobs, finished batches and statistics.
GROWTH = {"worker MiB": 4, "open files and connections": 4, "storage MiB": 4}


class Run(NamedTuple):
    attempt: int
    worker: int
    time: float


class RunLog:
    def __init__(self, path):
        self.sent, self.starts, self.ends = set(), defaultdict(list), defaultdict(list)
        for line in path.read_text().split("\n")[:-1]:
            event, label, attempt, worker, when = line.split()
            if event == "sent":
                self.sent.add(label)
            else:
                runs = self.starts if event == "start" else self.ends
                runs[label].append(Run(int(attempt), int(worker), float(when)))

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
        setbacks = [f for f in faults if f.worker is None or f.kind in DISABLING]
        for label, first, second in self.repeats():
            death = deaths.get(first.worker, 0)
            # One that had long ended was not that worker's any more. A broker has sent it twice.
            ends = self.ends.get(label, ())
            was_over = any(first.time <= end.time < death - UNSTORED_SECONDS for end in ends)
            if first.time < death < second.time and not was_over:
                yield label, second.time - max(f.ended for f in setbacks if f.began < second.time)


def violations(log, faults, failed, leftovers):
    """`failed` are the labels among the failed jobs, and `leftovers` what the storage still holds."""
    for label in log.sent - log.ends.keys() - failed:
        yield "lost", label
    for label in failed:
        if not label.startswith("doomed") and not (label.startswith("once") and faults):
            yield "failed", label
    for thing in leftovers:
        yield "stuck", thing
    for label, first, second in log.repeats():
        if label.startswith("once"):
            yield "started twice", label
        elif not _is_explained(log, label, first, second, faults):
            yield "repeated", f"{label} {first} {second}"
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


def _is_explained(log, label, first, second, faults):
    if label.endswith(">next") and len(log.starts[label.removesuffix(">next")]) > 1:
        return True
    # After a fault of the storage or the broker, a write that it had not answered may be repeated.
    return any(
        fault.worker in (None, first.worker, second.worker)
        and fault.began - UNSTORED_SECONDS < second.time
        and fault.ended + (LEASE if fault.worker else 60) > first.time
        for fault in faults
    )
