"""Compares the ledger with the guarantees."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from tests.faults.fleet import LEASE

#: An outcome waits briefly to share a write, so a fault can undo a job that had already ended.
UNSTORED_SECONDS = 2
RECOVERY_SECONDS = LEASE + 5


class Run(NamedTuple):
    attempt: int
    worker: int
    time: float


class Ledger:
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
        """Seconds from a worker's death to the next start of each job that it had begun."""
        deaths = {fault.worker: fault.ended for fault in faults if fault.kind == "kill_worker"}
        for label, first, second in self.repeats():
            if (death := deaths.get(first.worker)) and first.time < death < second.time:
                # After another fault, nobody takes a job over for a further lease.
                others = [
                    f
                    for f in faults
                    if f.worker != 0 and f.ended != death and f.kind != "kill_child"
                ]
                if not any(
                    f.began < second.time and f.ended > death - LEASE * (not f.worker)
                    for f in others
                ):
                    yield label, second.time - death


def violations(ledger, faults, failed, leftovers):
    """`failed` are the labels among the failed jobs, and `leftovers` what the storage still holds."""
    for label in ledger.sent - ledger.ends.keys() - failed:
        yield "lost", label
    for label in failed:
        if not label.startswith("doomed") and not (label.startswith("once") and faults):
            yield "failed", label
    for thing in leftovers:
        yield "stuck", thing
    for label, first, second in ledger.repeats():
        if label.startswith("once"):
            yield "started twice", label
        elif not _is_explained(ledger, label, first, second, faults):
            yield "repeated", f"{label} {first} {second}"
    for label, seconds in ledger.recoveries(faults):
        if seconds > RECOVERY_SECONDS:
            yield "slow recovery", f"{label} after {seconds:.1f} s"


def _is_explained(ledger, label, first, second, faults):
    if label.endswith(">next") and len(ledger.starts[label.removesuffix(">next")]) > 1:
        return True
    # After a fault of the storage or the broker, a write that it had not answered may be repeated.
    return any(
        fault.worker in (None, first.worker, second.worker)
        and fault.began - UNSTORED_SECONDS < second.time
        and fault.ended + (LEASE if fault.worker else 60) > first.time
        for fault in faults
    )
