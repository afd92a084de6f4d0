import subprocess
import sys

import pytest

from tests.support.site import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "verdict"), [("lose", "lost"), ("repeat", "repeated"), ("leak", "stuck")]
)
def test_the_checker_notices_a_broken_library(sabotage, verdict):
    options = f"sqlite --jobs 1000 --faults 0 --sabotage {sabotage}".split()
    done = subprocess.run(
        [sys.executable, "-m", "tests.faults", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, f"'{verdict}': " in done.stdout) == (1, True), (
        done.stdout + done.stderr
    )
