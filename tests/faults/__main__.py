"""Runs a mixed load under faults, and checks that no guarantee was broken."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from celery_jobs import QueueUnavailable
from tests.faults import checker, kinds
from tests.faults.fleet import Fleet
from tests.faults.load import label_of
from tests.faults.patches import SABOTAGES
from tests.support.deployments import DEPLOYMENTS, WITH_OWN_POOL

SETTLE_SECONDS = 60


def leftovers(fleet):
    jobs, storage = fleet.site.jobs, fleet.site.jobs.storage
    yield from (f"{t.jobs} {t.state} job(s)" for t in storage.queue_counts())
    if waiting := jobs.pending_count():
        yield f"{waiting} waiting"
    yield from (name for name, _, _ in storage.scan_values("unique:"))
    yield from (
        name for name, state, _ in storage.scan_values("batch:") if b"finished_at" not in state
    )
    # Dropping wake-ups leaves ended claims on record as holders, where they do no harm.
    if not any(fault.kind == "drop_wake_ups" for fault in fleet.faults):
        held = storage.scan_values("concurrency:")
        yield from (name for name, state, _ in held if json.loads(state)["holders"])


def settle(fleet, patience):
    """Wait for as long as jobs are being run."""
    size, since, left = 0, time.monotonic(), ["the storage is down"]
    while time.monotonic() - since < (patience if left else 2):
        time.sleep(0.5)
        if size != (size := fleet.site.ledger.stat().st_size):
            since = time.monotonic()
        with suppress(QueueUnavailable):
            left = list(leftovers(fleet))
    return left


def inject_faults(fleet, options, rng):
    if not fleet.disk.can_fill:
        print("  The disk will not be filled: a tmpfs cannot be mounted, which takes root")
    chosen, upcoming = kinds.applicable(fleet), []
    if options.only:
        chosen = [kind for kind in dict.fromkeys(chosen) if kind.__name__ in options.only]
    while chosen and len(fleet.faults) < options.faults and not fleet.dead_processes():
        time.sleep(rng.uniform(0.2, 1))
        upcoming = upcoming or rng.sample(chosen, len(chosen))
        fleet.inject(upcoming.pop())
    while fleet.site.ledger.read_bytes().count(b"sent ") < options.jobs:
        if fleet.dead_processes():
            break
        time.sleep(1)


def soak(fleet, minutes, count=60):
    samples = []
    while len(samples) < count and not fleet.dead_processes():
        time.sleep(minutes * 60 / count)
        samples.append(fleet.footprint())
    return samples


def run(deployment, options, folder):
    rng, began = random.Random(f"{options.seed}{deployment}"), time.monotonic()
    with ExitStack() as stack:
        # Results that were kept for a day would be growth in a soak.
        settings = {"result_expires": 60} if options.soak else {}
        fleet = Fleet(deployment, folder, stack, rng, options.rate, **settings)
        site = fleet.site
        samples = soak(fleet, options.soak) if options.soak else inject_faults(fleet, options, rng)
        found = [("died", one.logs()[-3000:]) for one in fleet.dead_processes()]
        found += [("hung", logs) for logs in fleet.hung]
        fleet.sender.kill()
        left = settle(fleet, 5 if options.sabotage else SETTLE_SECONDS)
        failed = set(map(label_of, site.jobs.failed()))
    log = checker.RunLog(site.ledger.read_text())
    found += checker.violations(log, fleet.faults, failed, left)
    found += checker.growth(samples) if samples else ()
    recoveries = [seconds for _, seconds in log.recoveries(fleet.faults)]
    recovery = f"{max(recoveries):.1f} s" if recoveries else "not seen"
    print(
        f"{deployment}: {len(log.sent):,} jobs, {len(fleet.faults)} faults, "
        f"{len(list(log.repeats()))} repeats, slowest recovery {recovery}, "
        f"{time.monotonic() - began:.0f} s: {dict(Counter(kind for kind, _ in found)) or 'ok'}",
        flush=True,
    )
    for what in samples[0] if samples else ():
        print(f"  {what}, by thirds:", *(f"{n:.1f}" for n in checker.thirds(samples, what)))
    for line in [*found[:10], *(fleet.faults if found else ())]:
        print(" ", *line)
    return not found


def main():
    parser = argparse.ArgumentParser("./run faults", description=__doc__)
    everywhere = DEPLOYMENTS + WITH_OWN_POOL
    parser.add_argument("deployments", nargs="*", help=", ".join(everywhere))
    parser.add_argument("--jobs", type=int, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--only", action="append", metavar="FAULT", help="a function of kinds.py")
    parser.add_argument("--rate", type=int, default=400, help="jobs a second")
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="run this long, unharmed")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="break the library on purpose")
    options, passed = parser.parse_args(), True
    if unknown := set(options.deployments).difference(everywhere):
        parser.error(f"no deployment {', '.join(unknown)}")
    if unknown := [name for name in options.only or () if not hasattr(kinds, name)]:
        parser.error(f"no fault {', '.join(unknown)}")
    os.environ["SABOTAGE"] = options.sabotage or ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for deployment in options.deployments or everywhere:
        folder = Path(tempfile.mkdtemp(prefix="jobs-faults-"))
        if not (ok := run(deployment, options, folder)) and not options.sabotage:
            print(f"  The logs are in {folder}")
        else:
            shutil.rmtree(folder)
        passed &= ok
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
