"""Starting, waiting for and ending processes."""

import os
import signal
import subprocess
import time
from contextlib import suppress


def until(condition, seconds=30, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return result


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log, environment=None, **options):
        self.command, self.log, self.environment, self.options = command, log, environment, options
        self.start()

    def start(self):
        with self.log.open("a") as output:
            self.popen = subprocess.Popen(
                self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **self.options,
            )
        self.pid = self.popen.pid

    @property
    def alive(self):
        return self.popen.poll() is None

    def logs(self):
        return self.log.read_text(errors="replace")

    def send(self, number):
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.popen.wait()

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(30)
