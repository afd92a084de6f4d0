"""The project as a newcomer gets it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import servers
from tests.support.site import KEY_A, KEY_B, ROOT

PROGRAM = """
import subprocess, sys, celery, celery_jobs
from importlib.resources import files
app = celery.Celery("new", broker="jobs+sqlite:///jobs.db", backend="jobs")
celery_jobs.install(app)

@app.task(base=celery_jobs.Job, name="add")
def add(a, b):
    return a + b

if __name__ == "__main__":
    assert celery_jobs.__file__.startswith(sys.prefix), celery_jobs.__file__
    for name in ("py.typed", "admin/web/templates/base.html", "storage/sql/jobs.sql"):
        assert files("celery_jobs").joinpath(name).is_file(), name
    result = celery_jobs.dispatch(add.s(2, 3))
    worker = subprocess.Popen([sys.executable, "-m", "celery", "-q", "-A", "new", "worker", "-c", "1"])
    try:
        print("result:", result.get(timeout=60))
    finally:
        worker.terminate()
        worker.wait()
"""


USES_AN_EXTRA = """
import os, subprocess, sys, time, urllib.request, celery, celery_jobs
app = celery.Celery("new", broker=os.environ["BROKER"], backend=os.environ["BACKEND"])
jobs = celery_jobs.install(app)

@app.task(base=celery_jobs.Job, name="add")
def add(a, b):
    return a + b

@app.task(name="plain")
def plain():
    return 1

def test_the_fixture(job_queue):
    celery_jobs.dispatch(add.s(2, 3), delay=60)
    job_queue.advance(61)
    assert job_queue.run() == 1

def fetch(path):
    url = f"http://127.0.0.1:{os.environ['PORT']}{path}"
    headers = {"Authorization": "Bearer " + os.environ["JOBS_DASHBOARD_TOKEN"]}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            return opener.open(urllib.request.Request(url, headers=headers)).read()
        except OSError:
            time.sleep(0.1)

if __name__ == "__main__":
    command = [sys.executable, "-m", "celery", "-A", "new"]
    started = [subprocess.Popen([*command, "worker", "-c", "1"])]
    try:
        print("result:", add.delay(2, 3).get(timeout=60) + plain.delay().get(timeout=60))
        for name in ("status", "doctor"):
            subprocess.run([*command, "jobs", name], check=True)
        if sys.argv[1] == "web":
            started += [subprocess.Popen([*command, "jobs", "dashboard", "--port", os.environ["PORT"]])]
            assert b"<html" in fetch("/") and b"celery_jobs_jobs" in fetch("/metrics")
            from celery_jobs.web import django_urls, mount_fastapi, mount_flask
        if sys.argv[1] == "testing":
            subprocess.run([sys.executable, "-m", "pytest", "-p", "celery_jobs.testing", "new.py"], check=True)
    finally:
        for process in started:
            process.terminate()
            process.wait()
"""


def run(*command, cwd, **variables):
    environment = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONPATH": "", **variables}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    copy = folder / "copy"
    shutil.copytree(ROOT / "celery_jobs", copy / "celery_jobs")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_alone(target, folder):
    """Return the Python of a new environment that has nothing else, not even pip."""
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", target, cwd=folder)
    return python


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("extra", ["", "redis", "postgres", "web", "testing"])
def test_each_extra_works_alone(extra, tmp_path, request):
    python = install_alone(f"{copy_project(tmp_path)}{extra and f'[{extra}]'}", tmp_path)
    (tmp_path / "new.py").write_text(USES_AN_EXTRA)
    backends = {f"jobs+sqlite:///{tmp_path}/jobs.db": "jobs"}
    if extra == "redis":
        url = request.getfixturevalue("start")(servers.Redis).url
        backends = {url: url, f"jobs+{url}": "jobs"}
    elif extra == "postgres":
        backends = {f"jobs+{request.getfixturevalue('postgres_url')}": "jobs"}
    variables = {
        "QUEUE_KEY": KEY_A,
        "JOBS_DASHBOARD_TOKEN": KEY_B,
        "PORT": str(servers.free_port()),
    }
    for broker, backend in backends.items():
        variables |= {"BROKER": broker, "BACKEND": backend}
        assert "result: 6" in run(python, "new.py", extra, cwd=tmp_path, **variables)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_job(source, tmp_path):
    copy = copy_project(tmp_path)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, copy, cwd=tmp_path)
        [target] = tmp_path.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=x -c user.email=x@example.com commit -m x"):
            run("git", *step.split(), cwd=copy)
        target = f"git+{copy.as_uri()}"
    python = install_alone(target, tmp_path)
    shutil.rmtree(copy)
    (tmp_path / "new.py").write_text(PROGRAM)
    assert "result: 5" in run(python, "new.py", cwd=tmp_path)
    assert len(run(python, "-m", "celery", "jobs", "keygen", cwd=tmp_path).strip()) == 64


@pytest.mark.slow
def test_the_demo_shows_order_delay_failure_and_retry(tmp_path):
    output = run(sys.executable, ROOT / "examples/demo.py", cwd=tmp_path)
    story = ["priority 10", "priority 0", "priority -10", "attempt 1 of 3", "attempt 3 of 3"]
    story += ["failed jobs: ", "readable in jobs.db: none", "result: 'paid'; failed jobs left: 0"]
    places = [output.index(text) for text in story]
    assert places == sorted(places)
    [reminder] = [line for line in output.splitlines() if "Reminder" in line]
    assert float(reminder.split()[0]) >= 3
