import subprocess
import sys

import pytest

from tests.faults import checker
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


@pytest.mark.parametrize("leaking", [None, *checker.GROWTH])
def test_the_checker_notices_growth_but_not_a_warm_up(leaking):
    samples = [
        {what: n if what == leaking else min(n, 15) for what in checker.GROWTH} for n in range(60)
    ]
    found = [text.partition(":")[0] for _, text in checker.growth(samples)]
    assert found == [leaking] * bool(leaking)
