"""Defining a Job: its options, its class form, and Celery's own options on it."""

import subprocess
import sys
import time
from datetime import timedelta
from itertools import count

import pytest
from celery import Celery, Task, chord, shared_task
from celery.contrib.django.task import DjangoTask
from celery.exceptions import MaxRetriesExceededError

import celery_jobs
from celery_jobs import ConfigurationError, Job, dispatch
from tests.support.shop import Act
from tests.support.site import ROOT

numbers = count()


def fail(self, *args, **kwargs):
    raise ValueError("no")


def define(base=Job, **options):
    return type(f"Defined{next(numbers)}", (base,), {"handle": fail, **options})


def run_out(site, signature):
    """Run a job to its end without waiting. Return its attempts and the waits between them."""
    result, waits, storage = dispatch(signature), [], site.jobs.storage
    while site.jobs.process(1) and (record := storage.get(result.id)) and not record.failed_at:
        job = site.jobs.get(result.id)
        waits.append(round((job.available_at - job.errors[-1].time).total_seconds()))
        storage._database.write(
            lambda db: db.execute("UPDATE celery_jobs SET deadline = 0 * deadline"), durable=False
        )
    return site.jobs.get(result.id).attempts, waits


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, [30, 60]),
        ({"max_attempts": 4, "retry_delay": 10}, [10, 20, 30]),
        ({"max_attempts": " 2\n", "retry_delay": "7"}, [7]),
        ({"retry_delay": timedelta(minutes=1)}, [60, 120]),
        ({"max_attempts": 5, "retry_delay": [1, timedelta(seconds=9)]}, [1, 9, 9, 9]),
        ({"backoff": lambda self, attempt, exc: 100 * attempt + len(str(exc))}, [102, 202]),
        ({"backoff": lambda self, attempt, exc: 1 / 0}, [30, 60]),
        ({"max_retries": 1}, [30]),
        ({"max_retries": 1, "max_attempts": 2}, [30]),
        ({"max_attempts": 5, "retry_backoff": 3, "retry_jitter": False}, [3, 6, 12, 24]),
        ({"max_retries": 20}, [30, 60]),
        ({"max_retries": None}, [30, 60]),
        ({"retry_kwargs": {"max_retries": 20}}, [30, 60]),
        ({"max_retries": 3, "autoretry_for": (ValueError,)}, [30, 60, 90]),
        ({"max_retries": 3, "max_attempts": 4}, [30, 60, 90]),
        ({"max_retries": 20, "max_exceptions": 4}, [30, 60, 90]),
        ({"retry_backoff": 8, "retry_backoff_max": 10, "retry_jitter": False}, [8, 10]),
        ({"default_retry_delay": 5}, [5, 5]),
        (
            {"autoretry_for": [Exception], "retry_kwargs": {"max_retries": 3, "countdown": 2}},
            [2, 2, 2],
        ),
        ({"autoretry_for": (KeyError,)}, []),
        ({"autoretry_for": (ValueError,)}, [30, 60]),
        ({"dont_autoretry_for": (ValueError,)}, []),
        ({"throws": (ValueError,), "dont_autoretry_for": (OSError,)}, []),
    ],
)
@pytest.mark.parametrize("form", ["class", "decorator"])
def test_attempts_and_waits(site, options, waits, form):
    if form == "class":
        task = define(**options)
    else:
        task = site.app.task(base=Job, bind=True, shared=False, **options)(fail)
    assert run_out(site, task.s()) == (len(waits) + 1, waits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_attempts": 0}, "max_attempts is 0; use a whole number, 1 or more"),
        ({"max_attempts": 2.5}, "max_attempts is 2.5"),
        ({"max_attempts": True}, "max_attempts is True"),
        ({"retry_delay": -1}, "retry_delay is -1"),
        ({"retry_delay": []}, r"retry_delay is \[\]"),
        ({"retry_delay": [1, "soon"]}, "retry_delay is 'soon'"),
        ({"retry_delay": float("nan")}, "retry_delay is nan"),
        ({"max_attempts": 3, "max_retries": 3}, "max_attempts=3 and max_retries=3, which contra"),
        ({"retry_delay": 3, "retry_backoff": True}, "contradict"),
        ({"retry_delay": 3, "default_retry_delay": 3}, "contradict"),
        ({"autoretry_for": (KeyError,), "throws": (KeyError,)}, "contradict"),
        ({"autoretry_for": KeyError}, "use a tuple of exception classes"),
        ({"acks_late": False}, "acks_late=False"),
        ({"priority": 101}, "priority is 101"),
        ({"max_attemps": 5}, "did you mean max_attempts"),
    ],
)
def test_bad_options_raise_at_definition(site, options, message):
    with pytest.raises(ConfigurationError, match=message):
        define(**options)
    with pytest.raises(ConfigurationError, match=message):
        site.app.task(base=Job, shared=False, lazy=False, **options)(fail)


def test_a_subclass_overrides_its_parent_in_either_spelling(site):
    parent = define(max_attempts=5, retry_backoff=True, abstract=True)
    child = define(parent, max_retries=1, retry_delay=4)
    assert run_out(site, child.s()) == (2, [4])
    assert [name for name in site.app.tasks if name.endswith(parent.__name__)] == []


def test_annotations_set_job_options(site):
    job = define()
    site.configure(task_annotations={job.name: {"max_attempts": 2, "retry_delay": 1}})
    assert run_out(site, job.s()) == (2, [1])


def test_a_limit_given_to_retry_holds_for_that_job_only(site):
    def handle(self, limit=None):
        raise self.retry(max_retries=limit) if limit is not None else ValueError

    job = define(handle=handle)
    assert [run_out(site, job.s(limit))[0] for limit in (5, None, 0, None)] == [6, 3, 1, 3]
    assert next(site.jobs.failed()).errors[-1].type == "ValueError"
    with pytest.raises(MaxRetriesExceededError):
        site.app.AsyncResult(list(site.jobs.failed())[1].id).get(timeout=1)


def test_retry_can_change_arguments_and_queue(site):
    def handle(self, step):
        self.retry(kwargs={"step": f"{step} again"}, queue="slow", countdown=0)

    result = dispatch(define(handle=handle).s(step="hush"), priority=4)
    assert site.jobs.process(1) == 1
    [job] = site.jobs.pending()
    assert (job.id, job.queue, job.priority, job.attempts) == (result.id, "slow", 4, 1)
    assert job.kwargs == {"step": "hush again"}
    assert b"hush" not in site.stored_bytes()


def test_a_retry_gets_the_arguments_as_they_were_dispatched(site):
    def handle(self, items):
        raise ValueError(items.pop())

    result = dispatch(define(handle=handle, retry_delay=0).s([1, 2, 3]))
    assert site.jobs.process() == 3
    assert [error.message for error in site.failure(result).errors] == ["3"] * 3


def test_the_class_stands_in_for_its_task(site):
    class Greet(Job):
        def handle(self, name, mark="!"):
            return f"Hello, {name}{mark}"

    class Shout(Greet):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async([args[0].upper()], kwargs, **options)

    assert (Greet.name, Shout.name) == (f"{__name__}.Greet", f"{__name__}.Shout")
    assert isinstance(site.app.tasks[Greet.name], Task)
    assert Greet() is site.app.tasks[Greet.name]
    assert (Greet()("you"), Greet.apply(["you", "?"]).get()) == ("Hello, you!", "Hello, you?")
    results = [Greet.delay("a"), Shout.delay("b"), (Greet.si("c") | Shout.s()).apply_async()]
    site.jobs.process()
    assert [r.get(timeout=1) for r in results] == ["Hello, a!", "Hello, B!", "Hello, HELLO, C!!"]
    with pytest.raises(TypeError, match="name"):
        Greet.delay()


def test_a_job_runs_inside_the_apps_own_base_class(site):
    calls = []

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            calls.append(self.name)
            result = self.run(*args, **kwargs)
            if len(calls) == 1:
                raise ConnectionError("the commit failed")
            return result

    app = Celery("own", task_cls=InContext)
    app.conf.update(site.settings)
    jobs = celery_jobs.install(app)

    @app.task(base=Job, name="function", retry_delay=0, shared=False)
    def function(): ...

    dispatch(function.s())
    dispatch(Act.s("job"))
    assert (jobs.process(), calls, list(jobs.failed())) == (3, ["function"] * 2 + ["act"], [])


def test_a_job_on_an_app_without_the_library_is_an_error():
    with Celery("bare", broker="memory://"), pytest.raises(ConfigurationError, match="install"):
        Act.delay("job")


def test_shared_task_takes_base_job(site):
    task = shared_task(base=Job, name="shared job", bind=True, max_attempts=2)(fail)
    assert run_out(site, task.s()) == (2, [30])


TYPED = """
from celery_jobs import Job, dispatch

class Welcome(Job):
    max_attempts = 5
    retry_delay = [1, 2.5]

    def handle(self, email: str, *, tries: int = 0) -> None: ...

dispatch(Welcome.s("a@example.com", tries=1), priority=1, delay=2.5)
Welcome.s(5)  # wrong
Welcome.si("a@example.com", trys=1)  # wrong
Welcome.s()  # wrong
"""


@pytest.mark.slow
def test_mypy_checks_signatures_against_handle(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "typed.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    flagged = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    wrong = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, output


def test_max_retries_still_counts_the_retries_that_the_job_asks_for(site):
    def ask(self):
        self.retry()

    job = define(max_retries=5, retry_delay=1, handle=ask)
    assert run_out(site, job.s())[0] == 6


def test_nor_does_it_outrank_a_base_class_s_max_attempts_for_a_bug(site):
    job = define(define(max_attempts=1, abstract=True), max_retries=20)
    assert run_out(site, job.s())[0] == 1


def test_max_retries_does_not_repeat_a_crash_either(site):
    def crash(self):
        raise MemoryError

    job = define(max_retries=None, handle=crash)
    assert run_out(site, job.s())[0] == 3


def test_a_job_that_expires_after_a_failed_attempt_is_among_the_failed_jobs(site):
    never_ran = dispatch(Act.s("late"), expires=0.01)
    time.sleep(0.02)
    result = dispatch(Act.s("job", "raise", "retry:0.6", "ok"), expires=0.7)
    site.until(lambda: site.jobs.process() is None or not site.jobs.pending_count())
    [job] = site.jobs.failed()
    assert (job.id, site.jobs.get(never_ran.id)) == (result.id, None)
    assert job.errors[0].type == "ValueError"
    assert "expired" in job.fail_reason
    site.jobs.retry_failed(job.id)
    site.until(lambda: site.jobs.process() is None or not site.jobs.pending_count())
    assert site.order("end") == ["job"]


def test_task_cls_converts_every_task_at_once(site):
    class Base(Job, DjangoTask):
        pass

    app = Celery("all", task_cls=Base)
    jobs = celery_jobs.install(app)
    app.conf.update(site.settings)
    site.apps.append(app)

    @app.task(shared=False)
    def double(n: int):
        return n * 2

    @app.task(base=Task, shared=False)
    def exempt(values):
        return values

    result = chord([double.s(1), double.s("a")], exempt.s()).delay()
    jobs.process()
    assert result.get(timeout=5) == [2, "aa"]
    assert [isinstance(app.tasks[one.name], Job) for one in (double, exempt)] == [True, False]
    assert callable(double.delay_on_commit)


def test_autoretry_for_of_a_class_behind_job_still_narrows_what_is_retried(site):
    own = type("Own", (Task,), {"autoretry_for": (OSError,), "max_retries": 20})
    base = type("Base", (Job, own), {"abstract": True})
    assert run_out(site, site.app.task(base=base, bind=True, shared=False)(fail).s())[0] == 1
