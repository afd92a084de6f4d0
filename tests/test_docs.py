"""Each page's Python samples run, in order, as one program."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.site import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: What the quick start has set up, and the other pages take for granted.
SETTING = """
import celery, celery_jobs
from celery_jobs import Job, dispatch
app = celery.Celery("shop", broker="jobs+sqlite:///jobs.db", backend="jobs")
jobs = celery_jobs.install(app)
"""


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    program = "\n".join([SETTING, *samples(page)])
    (tmp_path / "shop.py").write_text(program)
    runner = ["-m", "pytest", "-q"] if "def test_" in program else []
    done = subprocess.run(
        [sys.executable, *runner, "shop.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
