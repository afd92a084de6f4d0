"""Runs Celery's own integration tests on stock Celery, and with this library and a key.

    ./run upstream [pytest options]

It downloads the source of the installed Celery, and takes about 25 minutes. It fails if a test
that stock Celery passes fails with the library, unless DIFFERENCES gives the reason.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from xml.etree import ElementTree

import celery

from tests.support.processes import Process
from tests.support.servers import Redis

ROOT = Path(__file__).parents[2]
#: The other files, and this test, need Docker or name hosts that are not ours.
FILES = ["test_tasks.py", "test_canvas.py", "test_inspect.py"]
LEFT_OUT = "not test_report_with_multiserver_result_backend"
#: Celery runs this on RabbitMQ only, and tells Redis by a URL that starts with "redis".
LEFT_OUT += " and not test_chord_header_id_duplicated_on_rabbitmq_msg_duplication"
SETUPS = {"stock": None, "redis": "", "jobs+redis": "jobs+"}

#: By the end of a test's name: why it cannot pass. docs/adopting.md lists the same for users.
DIFFERENCES = {
    "test_trace_log_arguments.test_task_success": "logs show no argument",
    "test_trace_log_arguments.test_task_failed": "logs show no argument",
    "test_Inspect.test_active": "inspect shows no argument",
    "test_Inspect.test_scheduled": "inspect shows no argument",
    "test_Inspect.test_query_task": "inspect shows no argument",
    "test_chord.test_chord_on_error": "it reads results straight from Redis, where they are encrypted",
}


def download(folder):
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "celery"]
    subprocess.run([*pip, "-d", folder, f"celery=={celery.__version__}"], check=True)
    with tarfile.open(next(folder.glob("celery-*.tar.gz"))) as archive:
        # Only the tests, so that they import the installed Celery.
        wanted = [m for m in archive if m.name.split("/")[1:2] in (["t"], ["pyproject.toml"])]
        archive.extractall(folder, [member for member in wanted if member.isfile()], filter="data")
    return folder / f"celery-{celery.__version__}"


def start(setup, files, source, stack):
    redis = stack.enter_context(closing(Redis()))
    report = source / f"{setup}-{files[0]}.xml"
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "TEST_BROKER": f"{SETUPS[setup] or ''}{redis.url}",
        "TEST_BACKEND": redis.url,
        "REDIS_HOST": redis.host,
        "REDIS_PORT": str(redis.port),
        "WORKER_LOGLEVEL": "INFO",
    }
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", f"--junitxml={report}"]
    command += ["-p", "no:celery", "-p", "celery.contrib.pytest", "-k", LEFT_OUT]
    if SETUPS[setup] is not None:
        command += ["-p", "tests.upstream.plugin"]
        environment["QUEUE_KEY"] = "k" * 32
    command += [*(f"t/integration/{name}" for name in files), *sys.argv[1:]]
    process = Process(command, report.with_suffix(".log"), environment, cwd=source)
    stack.callback(process.kill)
    return setup, process, report


def outcomes(report):
    for case in ElementTree.parse(report).iter("testcase"):
        marks = {child.tag for child in case}
        outcome = (
            "failed"
            if marks & {"failure", "error"}
            else "skipped"
            if "skipped" in marks
            else "passed"
        )
        yield f"{case.get('classname')}.{case.get('name')}", outcome


def main():
    folder = Path(tempfile.mkdtemp(prefix="celery-upstream-"))
    print(f"The logs are in {folder}", flush=True)
    source, results = download(folder), {setup: {} for setup in SETUPS}
    with ExitStack() as stack:
        parts = [FILES[1:2], FILES[::2]]
        for setup, process, report in [start(s, p, source, stack) for s in SETUPS for p in parts]:
            process.popen.wait()
            results[setup].update(outcomes(report))
    unexplained = 0
    for setup, found in results.items():
        counts = {
            kind: list(found.values()).count(kind) for kind in ("passed", "failed", "skipped")
        }
        print(f"{setup}: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
        for name, outcome in results["stock"].items():
            if outcome == "passed" and found.get(name) != "passed":
                reason = next((why for end, why in DIFFERENCES.items() if name.endswith(end)), None)
                unexplained += reason is None
                print(f"  {name}: {reason or 'UNEXPLAINED'}")
    return 1 if unexplained or "passed" not in results["stock"].values() else 0


if __name__ == "__main__":
    sys.exit(main())
