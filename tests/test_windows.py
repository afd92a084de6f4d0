"""Not Windows itself: a Python that has lost what Windows lacks, after Celery has loaded."""

PROGRAM = """
import os, select, signal, socket, sys
import asyncio, subprocess, tempfile, multiprocessing.connection, concurrent.futures.thread
import celery.app.base, celery.worker.consumer, celery.concurrency.prefork, celery.backends.base
import cryptography.hazmat.primitives.ciphers.aead, msgspec, uuid, sqlite3, pytest, time_machine

for name in "fcntl grp pwd resource termios".split():
    sys.modules[name] = None
LACKING = {
    os: "fork register_at_fork mkfifo pread pwrite chown getuid geteuid getpgid killpg waitid O_NONBLOCK O_NOFOLLOW WNOHANG",
    select: "PIPE_BUF poll POLLIN POLLOUT",
    signal: "SIGALRM SIGHUP SIGKILL SIGQUIT SIGUSR1 SIGUSR2 setitimer ITIMER_REAL pthread_sigmask",
}
for module, names in LACKING.items():
    for name in names.split():
        delattr(module, name)

import celery_jobs, celery_jobs.testing
from celery_jobs import *
app = celery.Celery(broker=f"jobs+sqlite:///{os.getcwd()}/jobs.db", backend="jobs")
app.conf.jobs_key = "k" * 32
install(app)

class Sync(Job):
    timeout = 5
    def handle(self): return 1

class Async(Sync):
    unique = True
    async def handle(self): return 2

results = [dispatch(Sync.s()), dispatch(Async.s())]
print(process(), *(result.get(timeout=5) for result in results))
with runner():
    print(dispatch(Sync.s()).get(timeout=10))
"""


def test_importing_dispatching_and_process_need_nothing_of_unix(site):
    (site.folder / "program.py").write_text(PROGRAM)
    program = site.spawn("program.py")
    assert program.popen.wait(60) == 0, program.logs()
    assert program.logs().splitlines()[-2:] == ["2 1 2", "1"]
    assert "The time limit of" in program.logs()
