"""The project as a newcomer gets it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.site import ROOT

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
    for name in ("py.typed", "web/templates/base.html", "storage/sql/shared.sql"):
        assert files("celery_jobs").joinpath(name).is_file(), name
    result = celery_jobs.dispatch(add.s(2, 3))
    worker = subprocess.Popen([sys.executable, "-m", "celery", "-q", "-A", "new", "worker", "-c", "1"])
    try:
        print("result:", result.get(timeout=60))
    finally:
        worker.terminate()
        worker.wait()
"""


def run(*command, cwd):
    environment = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONPATH": ""}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_job(source, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "celery_jobs", copy / "celery_jobs")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, copy, cwd=tmp_path)
        [target] = tmp_path.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=x -c user.email=x@example.com commit -m x"):
            run("git", *step.split(), cwd=copy)
        target = f"git+{copy.as_uri()}"
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, "install", target, cwd=tmp_path)
    shutil.rmtree(copy)
    (tmp_path / "new.py").write_text(PROGRAM)
    assert "result: 5" in run(python, "new.py", cwd=tmp_path)
    assert len(run(python, "-m", "celery", "jobs", "keygen", cwd=tmp_path).strip()) == 64


def test_the_demo_shows_order_delay_failure_and_retry(tmp_path):
    output = run(sys.executable, ROOT / "examples/demo.py", cwd=tmp_path)
    story = ["priority 10", "priority 0", "priority -10", "attempt 1 of 3", "attempt 3 of 3"]
    story += ["failed jobs: ", "readable in jobs.db: none", "result: 'paid'; failed jobs left: 0"]
    places = [output.index(text) for text in story]
    assert places == sorted(places)
    [reminder] = [line for line in output.splitlines() if "Reminder" in line]
    assert float(reminder.split()[0]) >= 3
