"""A tour of the queue on a SQLite file, with a real `celery worker`. Run it with `./run demo`."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from celery import Celery

import celery_jobs
from celery_jobs import Job, dispatch

if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory(prefix="celery-jobs-demo-")
    os.environ.update(DEMO_FOLDER=scratch.name, QUEUE_KEY=secrets.token_hex(32))

FOLDER = Path(os.environ["DEMO_FOLDER"])
GATEWAY_IS_UP = FOLDER / "gateway-is-up"

app = Celery("demo", broker=f"jobs+sqlite:///{FOLDER}/jobs.db", backend="jobs")
jobs = celery_jobs.install(app)


def say(text):
    elapsed = time.time() - float(os.environ["DEMO_START"])
    print(f"{elapsed:4.1f} s  {text}", file=sys.__stdout__, flush=True)


class SendEmail(Job):
    def handle(self, to: str, subject: str) -> None:
        say(f"worker: sent {subject!r} to {to}")


class ChargeCard(Job):
    max_attempts = 3
    retry_delay = 1  # Waits 1 s, then 2 s, then joins the failed jobs.

    def handle(self, card: str, cents: int) -> str:
        if not GATEWAY_IS_UP.exists():
            say(f"worker: charge, attempt {self.request.retries + 1} of 3, failed")
            raise ConnectionError("the payment gateway is down")
        say(f"worker: charged {cents} cents")
        return "paid"


def tour():
    os.environ["DEMO_START"] = str(time.time())
    card = "4242-4242-4242-4242"
    dispatch(SendEmail.s("ada@example.com", "Newsletter, priority -10"), priority=-10)
    dispatch(SendEmail.s("ada@example.com", "Receipt, priority 0"))
    dispatch(SendEmail.s("ada@example.com", "Password reset, priority 10"), priority=10)
    dispatch(SendEmail.s("ada@example.com", "Reminder, delayed 3 s"), delay=3)
    charge = dispatch(ChargeCard.s(card, 1999), priority=-20)
    say(f"dispatched {jobs.pending_count()} jobs; starting `celery worker`")

    command = [sys.executable, "-m", "celery", "-q", "-A", "demo", "worker", "-c", "1"]
    command += ["--logfile", str(FOLDER / "worker.log")]
    environment = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
    worker = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment)
    try:
        while not (failed := list(jobs.failed())):
            if worker.poll() is not None:
                sys.exit("The worker has stopped.")
            time.sleep(0.05)
        job = failed[0]
        say(f"failed jobs: {job.name}{job.args}, {job.attempts} attempts, {job.fail_reason}")

        jobs.storage.close()  # Closing a file that SQLite has open would cancel its locks.
        on_disk = b"".join(path.read_bytes() for path in FOLDER.glob("jobs.db*") if path.is_file())
        readable = [text for text in (card, "ada@", "gateway is down") if text.encode() in on_disk]
        say(f"arguments or errors readable in jobs.db: {readable or 'none'}")

        GATEWAY_IS_UP.touch()
        say("the gateway is back; retrying the failed job")
        jobs.retry_failed(job.id)
        say(f"result: {charge.get(timeout=30)!r}; failed jobs left: {len(list(jobs.failed()))}")
    finally:
        worker.terminate()
        worker.wait()


if __name__ == "__main__":
    tour()
