"""`AsyncAct`, which follows the scripts of `shop.Act`, and mishaps for tests of whole processes."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from celery import signals

from tests.support import shop

APP = "tests.support.twins:app"


class AsyncAct(shop.Act):
    name = "async_act"

    async def handle(self, label, *script):
        app = self.app
        lines = shop.read(app.conf.shop_ledger) if len(script) > 1 else ()
        starts = sum(line["event"] == "start" and line["label"] == label for line in lines)
        shop.write(app, "start", label, retries=self.request.retries)
        try:
            for step in (script or ["ok"])[min(starts, len(script) - 1)].split():
                await follow(app, *step.partition(":")[::2])
        finally:
            shop.write(app, "cleanup", label)
        shop.write(app, "end", label)


async def follow(app, verb, argument):
    if verb == "sleep":
        await asyncio.sleep(float(argument))
    elif verb == "wait":
        while not Path(f"{app.conf.shop_ledger}.{argument}").exists():
            await asyncio.sleep(0.1)
    elif verb == "block":
        time.sleep(float(argument))
    elif verb == "thread":
        await asyncio.to_thread(lambda: (time.sleep(0.05), shop.MISHAPS[argument]("")))
    elif verb == "subtask":
        await asyncio.gather(follow(app, argument, ""))
    elif verb == "group":
        async with asyncio.TaskGroup() as group:
            for part in argument.split("+"):
                group.create_task(follow(app, part, ""))
    elif verb != "ok":
        shop.MISHAPS[verb]("it went wrong")


class Tidy(shop.Act):
    name = "tidy"

    def handle(self, label, *script):
        try:
            super().handle(label, *script)
        finally:
            shop.write(self.app, "cleanup", label)


sync_and_async = pytest.mark.parametrize("job", [Tidy, AsyncAct], ids=["sync", "async"])


def fork(leave):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        leave()


def use_process_pools(text):
    for _ in range(20):  # The signal comes before the new process has run a line.
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        process.start()
        process.terminate()
        process.join(5)
        assert process.exitcode == -signal.SIGTERM
    for method in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context(method)
        with ProcessPoolExecutor(1, context) as executor:
            assert executor.submit(abs, -1).result() == 1
        with context.Pool(1) as pool:
            assert pool.map(abs, [-2]) == [2]
            pool.apply_async(time.sleep, [60])  # Leaving the block has to terminate this.


def terminate_a_program(text):
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    assert program.wait(5) == -signal.SIGTERM


shop.MISHAPS |= {
    "hold-gil": lambda text: ctypes.PyDLL(None).sleep(6),
    "fork-and-exit": lambda text: fork(sys.exit),
    "process-pools": use_process_pools,
    "terminate-a-program": terminate_a_program,
    "leave-a-thread": lambda text: threading.Thread(
        target=time.sleep, args=[600], daemon=False
    ).start(),
    "flood-stdout": lambda text: print("x" * 200_000, file=sys.__stdout__, flush=True),
}


def __getattr__(name):
    if name != "app":
        raise AttributeError(name)

    def on_init(**_):
        shop.write(shop.app, "child", "up")
        time.sleep(shop.app.conf.get("shop_init_seconds", 0))

    def on_shutdown(**_):
        shop.write(shop.app, "child", "down")

    def on_receipt(**_):
        time.sleep(shop.app.conf.shop_receipt_seconds)

    if "shop_receipt_seconds" in shop.app.conf:
        signals.task_received.connect(on_receipt, weak=False, dispatch_uid="twins")
    signals.worker_process_init.connect(on_init, weak=False, dispatch_uid="twins")
    signals.worker_process_shutdown.connect(on_shutdown, weak=False, dispatch_uid="twins")
    return shop.app
