import subprocess
import sys

import pytest

from tests.faults import checker
from tests.faults.checker import Fault
from tests.support.site import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "verdict"),
    [
        ("lose", "lost"),
        ("repeat", "repeated"),
        ("leak", "stuck"),
        ("double", "stored twice"),
        ("strand", "stuck"),
    ],
)
def test_the_checker_notices_a_broken_library(sabotage, verdict):
    faults = "--faults 1 --only drop_wake_ups" if sabotage == "strand" else "--faults 0"
    options = f"sqlite --jobs 1000 {faults} --sabotage {sabotage}".split()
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


def line(event, label, time=11, worker=1, copy="a"):
    return f"{event} {label} 0 {worker} {time} {copy}\n"


def findings(lines, fault=None, failed=()):
    """The fault hits worker 1, and lasts from 10 to 12."""
    log, faults = checker.RunLog("".join(lines)), [Fault(fault, 1, 10, 12)] * bool(fault)
    return [kind for kind, _ in checker.violations(log, faults, set(failed), [])]


@pytest.mark.parametrize(
    ("label", "second_copy", "fault", "expected"),
    [
        ("simple-1", "a", None, ["repeated"]),
        ("simple-1", "a", "kill_worker", []),
        ("simple-1", "a", "cut_connections", []),
        ("simple-1", "a", "freeze_server", ["repeated"]),
        ("simple-1", "a", "stall_server", ["repeated"]),
        ("simple-1", "a", "fill_redis", ["repeated"]),
        ("simple-1", "a", "roll_back", ["repeated"]),
        ("simple-1", "a", "refuse_writes", ["repeated"]),
        ("once-1", "a", "kill_worker", ["started twice"]),
        ("chain-1>once", "b", "crash_master", ["started twice"]),
        ("chain-1>next", "a", "kill_worker", []),
        ("chain-1>next", "b", "kill_worker", ["stored twice"]),
        ("chain-1>next", "b", "crash_master", []),
        ("linked-1>callback", "b", "cut_connections", ["stored twice"]),
        ("chord-1>body", "b", "kill_child", ["stored twice"]),
        ("batch-1>then", "b", "freeze_worker", ["stored twice"]),
    ],
)
def test_only_some_faults_explain_a_second_start(label, second_copy, fault, expected):
    lines = [line("start", label), line("start", label, 13, worker=2, copy=second_copy)]
    assert findings(lines, fault) == expected


def test_a_step_that_ran_twice_does_not_explain_a_second_next_step():
    lines = [line("start", "chain-1"), line("start", "chain-1", 13, worker=2)]
    assert findings(lines, "kill_worker") == []
    lines += [line("start", "chain-1>next", 14, worker=2, copy=copy) for copy in "ab"]
    assert findings(lines, "kill_worker") == ["stored twice"]


@pytest.mark.parametrize(
    ("label", "fault", "expected"),
    [
        ("simple-1", "kill_worker", ["failed"]),
        ("chain-1>once", "kill_worker", []),
        ("chain-1>once", "stall_server", ["failed"]),
        ("chord-1>body", "kill_worker", ["failed"]),
        ("chord-1>body", "fill_redis", []),
        ("refused-result-1", "refuse_writes", []),
    ],
)
def test_only_some_faults_explain_a_failure(label, fault, expected):
    assert findings([line("sent", label)], fault, [label]) == expected


@pytest.mark.parametrize(
    ("lines", "fault", "expected"),
    [
        ([line("sent", "reused-1")], "reuse_ids", ["lost"]),
        ([line("withdrawn", "cancelled-1")], "reuse_ids", []),
        ([line("withdrawn", "x-1"), line("start", "x-1")], "roll_back", ["not withdrawn"]),
        ([line("sent", "refused-1"), line("end", "refused-1")], "refuse_writes", ["not failed"]),
        ([line("sent", "filler-1"), line("end", "filler-1")], "fill_redis", []),
        ([line("sent", "filler-1"), line("end", "filler-1", 13)], "fill_redis", ["not drained"]),
    ],
)
def test_the_checker_notices_a_job_that_ends_wrongly(lines, fault, expected):
    assert findings(lines, fault) == expected
