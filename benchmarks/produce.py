"""Sends jobs from a process of its own, and prints how long that took."""

import json
import sys
import time
from importlib import import_module

from benchmarks import work

if __name__ == "__main__":
    system = import_module(f"benchmarks.systems.{work.SETUP['module']}")
    how, shape, options = json.loads(sys.argv[1])
    send = getattr(system, how)
    send(work.items(0), **options)  # Connecting is no part of it.
    began = time.perf_counter()
    send(work.items(**shape), **options)
    print(time.perf_counter() - began)
