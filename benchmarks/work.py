"""The job that every system runs, and the data that it is given."""

import json
import os
import struct
import time

SETUP = json.loads(os.environ.get("BENCH", "{}"))
RECORD = struct.Struct("d")
_output = os.open(SETUP["output"], os.O_WRONLY | os.O_APPEND | os.O_CREAT) if SETUP else -1
SLEEP = SETUP.get("sleep", 0)
#: How many jobs a process awaits at once, in the systems that have a setting for it.
AT_ONCE = 500


def finish(data):
    """Append eight bytes: the seconds since it was sent."""
    os.write(_output, RECORD.pack(time.time() - data["sent"]))


def items(count, size=0, pause=0.0):
    """`pause` is the time between two items."""
    padding, began = os.urandom(size // 2).hex(), time.monotonic()
    for n in range(count):
        if pause:
            time.sleep(max(0, began + n * pause - time.monotonic()))
        yield {"n": n, "user": "ada@example.com", "text": padding, "sent": time.time()}


def priority_of(data):
    return data["n"] * 7 % 10 if SETUP.get("mixed") else 0


def next_slice(seconds=0.25):
    """Wait for the next slice of time, and return whether it is an odd one."""
    time.sleep(seconds - time.time() % seconds)
    return round(time.time() / seconds) % 2
