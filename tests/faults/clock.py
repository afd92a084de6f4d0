"""Loaded into senders and workers: makes their clocks jump when a file says so."""

import json
import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import time_machine


def follow_the_clock(log, state={"error": 0.0}):  # noqa: B006
    """A file that is named after the worker, or for all, holds the clock's error."""
    for who in (os.getpgid(0), "all"):
        with suppress(FileNotFoundError):
            error = float(Path(f"{log}.clock.{who}").read_text())
            if "clock" not in state:
                state["clock"] = time_machine.travel(time.time()).start()
            if error != state["error"]:
                state["clock"].shift(error - state["error"])
                state["error"] = error


def keep_following(log):
    def follow():
        while True:
            time.sleep(0.1)
            follow_the_clock(log)

    follow_the_clock(log)
    threading.Thread(target=follow, daemon=True).start()


if "SHOP_SETTINGS" in os.environ:
    begin = partial(keep_following, json.loads(os.environ["SHOP_SETTINGS"])["shop_ledger"])
    begin()
    os.register_at_fork(after_in_child=begin)
