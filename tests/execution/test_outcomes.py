"""Each outcome against its callbacks, hook, events, attempts and final state."""

import socket

import pytest

import celery_jobs
from celery_jobs import NotInJob, dispatch, events
from tests.support import life
from tests.support.life import Single, Stubborn, Timed, Touchy, Watched
from tests.support.site import KEY_B

APP = "tests.support.life:app"
TEMPORARY, FAILURE, SUCCESS = (
    ["temporary", "ValueError"],
    ["failure", "ValueError"],
    ["success", None],
)

#: label: task, script; callbacks; events (done, retry, failed); attempts among the failed jobs
OUTCOMES = {
    "value": (Watched, "ok", [SUCCESS], "d", None),
    "SUCCESS": (Watched, "SUCCESS", [SUCCESS], "d", None),
    "FAILED": (Watched, "FAILED", [["temporary", None]] * 2 + [["failure", None]], "rrf", 3),
    "FAILED once": (Watched, "FAILED ok", [["temporary", None], SUCCESS], "rd", None),
    "ABORT": (Watched, "ABORT", [["failure", None]], "f", 1),
    "EXPIRED": (Watched, "EXPIRED", [], "", None),
    "exception": (Watched, "raise", [TEMPORARY, TEMPORARY, FAILURE], "rrf", 3),
    "Abort": (Watched, "abort", [["failure", "Abort"]], "f", 1),
    "Release": (Single, "release release release ok", [SUCCESS], "d", None),
    "Release, fail": (Single, "release raise", [FAILURE], "f", 1),
    "max_exceptions": (
        Touchy,
        "raise FAILED FAILED raise",
        [TEMPORARY, ["temporary", None], ["temporary", None], FAILURE],
        "rrrf",
        4,
    ),
    "cleared": (Watched, "ok", [], "d", None),
    "bad-callback": (Watched, "raise ok", [TEMPORARY, SUCCESS], "rd", None),
}


def check_outcomes(site):
    results = {
        label: dispatch(task.s(label, *script.split()))
        for label, (task, script, *_) in OUTCOMES.items()
    }

    def told(label):
        lines = [line for line in life.shop.read(site.ledger) if line["label"] == results[label].id]
        marks = {
            "job_completed": lambda _: "d",
            "job_failed": lambda line: "fr"[line["will_retry"]],
        }
        lines = sorted(lines, key=lambda line: line.get("attempts", 99))
        return "".join(marks[line["event"]](line) for line in lines if line["event"] in marks)

    site.gone(*(results[label] for label, row in OUTCOMES.items() if row[4] is None))
    for label, (_, _, callbacks, heard, attempts) in OUTCOMES.items():
        if attempts:
            assert site.failure(results[label]).attempts == attempts, label
        site.until(lambda: told(label) == heard, 5)  # noqa: B023
        assert [line["what"] for line in site.lines("callback", label)] == callbacks, label
        hooks = [line["what"][1:] for line in site.lines("hook", label)]
        assert hooks == ([[attempts, "failed"]] if attempts else []), label
        assert len(site.lines("job_processing", results[label].id)) == len(site.starts(label))
    assert {(line["same"], line["state"]) for line in site.lines("callback")} == {(True, "running")}
    assert (results["SUCCESS"].get(timeout=5), results["EXPIRED"].state) == (None, "REVOKED")
    site.until(lambda: site.lines("queue_empty"))


def test_outcomes_under_a_worker(anywhere, pool):
    anywhere.configure(shop_events=True).worker(pool=pool, app=APP)
    check_outcomes(anywhere)


@pytest.fixture
def receivers():
    life.record_events()
    yield
    for name in ("job_processing", "job_completed", "job_failed", "queue_empty"):
        getattr(events, name).disconnect(life.record)


def test_outcomes_under_the_runner(anywhere, receivers):
    with anywhere.configure(shop_events=True).jobs.runner(poll_interval=0.2):
        check_outcomes(anywhere)


@pytest.mark.parametrize(
    "label", ["value", "FAILED", "ABORT", "EXPIRED", "exception", "max_exceptions"]
)
def test_outcomes_in_eager_mode(site, label):
    site.configure(task_always_eager=True)
    task, script, callbacks, _, attempts = OUTCOMES[label]
    dispatch(task.s(label, *script.split()))
    assert [line["what"] for line in site.lines("callback")] == callbacks
    assert [line["what"][1] for line in site.lines("hook")] == [attempts] * bool(attempts)
    assert [(job.attempts, len(job.errors)) for job in site.jobs.failed()] == [
        (attempts,) * 2
    ] * bool(attempts)


def test_a_timeout_is_a_failed_attempt(anywhere):
    anywhere.worker(app=APP)
    soft, hard = dispatch(Timed.s("soft", "sleep:30")), dispatch(Stubborn.s("hard"))
    assert [error.type for error in anywhere.failure(soft).errors] == ["SoftTimeLimitExceeded"] * 2
    assert [error.type for error in anywhere.failure(hard).errors] == ["TimeLimitExceeded"]
    assert anywhere.lines("hook", "hard")[0]["what"] == ["TimeLimitExceeded", 1, "failed"]


@pytest.mark.parametrize(("name", "warns"), [("solo", False), ("threads", True)])
def test_a_pool_that_cannot_enforce_a_timeout_says_so(site, name, warns):
    logs = site.worker(pool=name, app=APP).ready().logs()
    assert ("cannot enforce the timeout of stubborn, timed;" in logs) == warns


def test_the_failed_hook_runs_whatever_the_cause(anywhere):
    anywhere.configure(shop_events=True)
    whole = dispatch(Single.s("whole worker", "kill-worker"))
    anywhere.worker(app=APP).popen.wait(30)
    anywhere.worker(app=APP, worker_lost_wait=0.1)
    child = dispatch(Watched.s("child", "kill"))
    unreadable = anywhere.other_app(jobs_key=KEY_B).send_task("watched", ["x", "ok"])
    anywhere.until(lambda: len(anywhere.lines("job_failed")) == 5)
    assert {line["label"]: line["what"] for line in anywhere.lines("hook")} == {
        "whole worker": ["WorkerLostError", 1, "failed"],
        "child": ["WorkerLostError", 3, "failed"],
        unreadable.id: ["DecryptionError", 0, "failed"],
    }
    assert {job.id for job in anywhere.jobs.failed()} == {whole.id, child.id, unreadable.id}


def test_the_context_describes_the_attempt(site):
    seen = []

    class Curious(celery_jobs.Job):
        retry_delay = 0

        def handle(self, value):
            seen.append(celery_jobs.context())
            assert self.context is seen[-1]
            return celery_jobs.JobResult.FAILED if len(seen) == 1 else None

    result = dispatch(Curious.s([1]), queue="mail", priority=2)
    site.jobs.process()
    context = seen[1]
    assert (context.attempt, context.max_attempts, context.queue) == (2, 3, "mail")
    assert (context.task.name, context.storage) == (Curious.name, site.jobs.storage)
    assert (context.job.id, context.job.args, context.job.priority) == (result.id, ([1],), 2)
    assert (
        [error.type for error in context.job.errors],
        socket.gethostname() in context.worker,
    ) == (["JobFailed"], True)
    with pytest.raises(NotInJob):
        celery_jobs.context()


def test_middleware_wraps_from_the_outside_in_and_can_decide(site):
    def layer(context, call_next):
        life.tell("layer", "job")
        if context.job.args == ("skip",):
            return celery_jobs.JobResult.EXPIRED
        return f"<{call_next()}>"

    class Wrapped(celery_jobs.Job):
        middleware = [layer]

        def handle(self, text):
            life.tell("layer", "handler")
            return text

    site.configure(jobs_middleware=["tests.support.life.outer"])
    result = dispatch(Wrapped.s("x"))
    dispatch(Wrapped.s("skip"))
    site.jobs.process()
    assert (result.get(timeout=1), site.order("layer")) == (
        "<x>",
        ["app", "job", "handler", "app", "job"],
    )
