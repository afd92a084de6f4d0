"""What real Celery projects do, with the library installed beside their Redis or RabbitMQ."""

import json
import textwrap

import pytest
from celery import chord
from celery.contrib.testing.worker import start_worker

import celery_jobs
from celery_jobs import ConfigurationError, dispatch
from tests.support import servers
from tests.support.deployments import dump_redis
from tests.support.shop import Act, Once, echo, plain, plain_retrying

PROJECT = """
import hashlib, hmac, json, os, pickle
from celery import Celery, Task, shared_task, signals
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import serialization
import celery_jobs
from celery_jobs import Job

def tell(event, label, **fields):
    with open(app.conf.shop_ledger, "a") as ledger:
        ledger.write(json.dumps({"event": event, "label": label, **fields}) + "\\n")

def sign(data):
    return hmac.digest(b"secret", data, "sha256")

def verified(data):
    assert hmac.compare_digest(data[:32], sign(data[32:]))
    return pickle.loads(data[32:])

serialization.register(
    "signed", lambda body: sign(data := pickle.dumps(body)) + data, verified, "application/x-signed", "binary"
)

@signals.before_task_publish.connect
def add_tenant(body, headers, **_):
    headers.setdefault("tenant", f"tenant of {body[0][0]}")

class OwnRequest(Request):
    def on_failure(self, *args, **kwargs):
        tell("request", self.args[0])
        return super().on_failure(*args, **kwargs)

class OwnConsumer(Consumer):
    def on_ready(self):
        tell("consumer", "ready")
        super().on_ready()

class Base(Task):
    Request = OwnRequest
    def __call__(self, *args, **kwargs):
        tell("call", args[0], tenant=self.request.get("tenant"))
        return self.run(*args, **kwargs)
    def apply_async(self, *args, **kwargs):
        super().apply_async(*args, **kwargs)
    def before_start(self, task_id, args, kwargs):
        if "wait" in args[0] and not self.request.retries:
            raise self.retry(countdown=0)
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        tell("failure", args[0])

def work(self, label, step=0):
    if "step" in label and step < 2:
        raise self.retry(kwargs={"step": step + 1}, countdown=0)
    if "fail" in label:
        raise (KeyError if "expected" in label else ValueError)(label)
    tell("end", label, step=step, pid=os.getpid())

options = dict(bind=True, throws=(KeyError,), autoretry_for=(ValueError,), retry_backoff=1, max_retries=2)
plain = shared_task(name="own plain", **options)(work)
job = shared_task(name="own job", base=Job, **options)(work)

class Settings:
    locals().update({f"CELERY_{k.upper()}": v for k, v in json.loads(os.environ["SHOP_SETTINGS"]).items()})
    CELERY_INCLUDE = []
    CELERY_TASK_SERIALIZER = "signed"
    CELERY_ACCEPT_CONTENT = ["signed", "json"]
    CELERY_WORKER_CONSUMER = "project:OwnConsumer"

def create_app(how=os.environ["BASE"]):
    app = Celery("project", task_cls={"class": Base, "dotted": "project:Base"}.get(how))
    celery_jobs.install(app)
    app.config_from_object(Settings, namespace="CELERY")
    if how == "late":
        app.Task = type("Task", (Base, app.Task), {})
    return app

app = create_app()
"""

SEND = """
import project
from celery_jobs import dispatch
for kind in ("plain", "job"):
    for what in ("ok", "wait", "step", "fail", "expected fail"):
        assert dispatch(getattr(project, kind).s(f"{kind} {what}"), queue=f"{project.app.conf.task_default_queue}-b").id
"""


@pytest.mark.parametrize(
    "base", ["dotted", *(pytest.param(one, marks=pytest.mark.slow) for one in ("class", "late"))]
)
def test_a_project_with_its_own_everything(beside, base, monkeypatch):
    site = beside
    monkeypatch.setenv("BASE", base)
    (site.folder / "project.py").write_text(PROJECT)
    options = {**site.settings.get("broker_transport_options", {}), "visibility_timeout": 86_400}
    site.configure(broker_transport_options=options)
    assert site.spawn("-c", SEND).popen.wait(30) == 0, site.logs()
    queues = f"{site.queue},{site.queue}-b"
    site.worker("-Q", queues, "--max-tasks-per-child", "1", app="project")
    site.ended(*(f"{kind} {what}" for kind in ("plain", "job") for what in ("ok", "wait", "step")))
    failed = site.until(lambda: len(found := list(site.jobs.failed())) == 4 and found, 50)
    assert sorted((job.name, job.attempts, job.errors[-1].type) for job in failed) == [
        (name, *row)
        for name in ("own job", "own plain")
        for row in ((1, "KeyError"), (3, "ValueError"))
    ]
    assert site.lines("end", "job step")[0]["step"] == 2
    assert len({line["pid"] for line in site.lines("end")}) == 6
    assert len(site.lines("failure")) == 4
    assert {"plain fail", "job fail"} <= set(site.order("request"))
    assert site.order("consumer") == ["ready"]
    for job in failed:
        site.jobs.retry_failed(job.id)
    site.until(
        lambda: (
            len(site.lines("call", "plain expected fail"))
            == len(site.lines("call", "job expected fail"))
            == 2
        )
    )
    assert all(line["tenant"] == f"tenant of {line['label']}" for line in site.lines("call"))


TRACED = {
    "sentry": """
        import sentry_sdk
        from sentry_sdk.integrations.celery import CeleryIntegration
        from sentry_sdk.transport import Transport

        class InMemory(Transport):
            def capture_envelope(self, envelope):
                for item in envelope.items:
                    data = item.payload.json or {}
                    if item.type == "event":
                        errors.append(data["exception"]["values"][-1]["type"])
                    elif item.type == "transaction":
                        spans.append((data["transaction"], data["contexts"]["trace"]["trace_id"]))
                    elif item.type == "span":
                        spans.extend((one["name"], one["trace_id"]) for one in data["items"])

        sentry_sdk.init(
            "http://key@127.0.0.1/1", transport=InMemory, traces_sample_rate=1.0,
            default_integrations=False, integrations=[CeleryIntegration()],
        )
        start = getattr(getattr(sentry_sdk, "traces", None), "start_span", None) or sentry_sdk.start_transaction
        request, finish = lambda: start(name="request"), sentry_sdk.flush
    """,
    "opentelemetry": """
        from opentelemetry.instrumentation.celery import CeleryInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        CeleryInstrumentor().instrument(tracer_provider=provider)
        request = lambda: provider.get_tracer("web").start_as_current_span("request")

        def finish():
            for span in exporter.get_finished_spans():
                spans.append((span.name.removeprefix("run/"), span.context.trace_id))
                errors.extend(e.attributes["exception.type"] for e in span.events if e.name == "exception")
    """,
}
TRACE_IT = """
from celery.contrib.testing.worker import start_worker
from celery_jobs import dispatch
from tests.support.shop import Once, app, decorated
with start_worker(app, perform_ping_check=False):
    with request():
        results = [dispatch(decorated.s("flaky", "raise", "ok")), Once.delay("bad", "raise")]
    for result in results:
        result.get(timeout=30, propagate=False)
finish()
print("RESULT", __import__("json").dumps([spans, errors]))
"""


@pytest.mark.parametrize("tool", TRACED)
def test_tracing_tools_see_each_attempt_and_the_final_error(site, tool):
    script = f"spans, errors = [], []\n{textwrap.dedent(TRACED[tool])}{TRACE_IT}"
    process = site.spawn("-c", script)
    assert process.popen.wait(60) == 0, process.logs()
    spans, errors = json.loads(process.logs().partition("RESULT")[2].splitlines()[0])
    traces = dict(spans)
    assert traces["decorated"] == traces["once"] == traces["request"]
    assert ([name for name, _ in spans].count("decorated") >= 2, errors) == (True, ["ValueError"])


def test_eager_mode_can_be_switched_on_in_a_test_and_needs_no_storage(site):
    site.configure(broker_url="amqp://127.0.0.1:1//", result_backend=None)
    with pytest.raises(ConfigurationError, match="set jobs_database_url"):
        Act.delay("job")
    site.app.conf.task_always_eager = True
    assert dispatch(Act.s("job", "raise", "ok", data=1), priority=5, delay=60).get() == 1
    result = plain.delay("plain", "raise", "ok")
    [job] = celery_jobs.failed()
    assert (job.id, job.args, celery_jobs.pending_count()) == (
        result.id,
        ("plain", "raise", "ok"),
        0,
    )
    celery_jobs.retry_failed(job.id)
    assert (celery_jobs.process(), site.order("end")) == (1, ["job", "plain"])
    site.app.conf.task_eager_propagates = True
    with pytest.raises(ValueError, match="always went wrong"):
        Act.delay("always", "raise")
    assert len(site.starts("always")) == 3


def test_memory_broker_with_celerys_in_process_worker(site, monkeypatch, caplog):
    # The worker makes its app the default, and sets the root logger's level.
    monkeypatch.setattr("celery._state.default_app", None)
    caplog.set_level("WARNING")
    site.configure(
        broker_url="memory://",
        result_backend="cache+memory://",
        task_default_queue=site.folder.name,
    )
    dispatch(Act.s("job"), priority=1), plain.delay("plain")
    assert [job.name for job in site.jobs.pending()] == ["act", "plain"]
    with start_worker(site.app, perform_ping_check=False):
        assert dispatch(Act.s("flaky", "raise", "ok", data=1) | echo.s()).get(timeout=30) == 1
        assert len(site.failure(plain_retrying.delay("plain", "raise")).errors) == 3


def test_a_job_can_be_the_first_message_on_a_sqlalchemy_broker(site):
    broker, storage = (f"sqlite:///{site.folder}/{name}.db" for name in ("broker", "jobs"))
    site.configure(broker_url=f"sqla+{broker}", jobs_database_url=storage)
    dispatch(Act.s("job"))
    assert (site.jobs.process(), site.order()) == (1, ["job"])


def test_any_other_transport_works_on_the_blocking_loop(site):
    folders = dict.fromkeys(("data_folder_in", "data_folder_out"), str(site.folder / "queue"))
    (site.folder / "queue").mkdir()
    site.configure(
        broker_url="filesystem://",
        broker_transport_options={**folders, "control_folder": str(site.folder / "control")},
        jobs_database_url=f"sqlite:///{site.folder}/jobs.db",
    )
    for label, priority in (("low", -1), ("usual", 0), ("high", 1)):
        dispatch(Act.s(label, "raise", "ok"), priority=priority)
    failing = plain.delay("plain", "raise")
    assert (site.jobs.pending_count(), site.jobs.storage.count()) == (4, 3)
    site.worker(concurrency=1)
    site.ended("low", "usual", "high")
    assert (site.order()[0], site.failure(failing).args) == ("high", ("plain", "raise"))


@pytest.mark.parametrize("backend", ["redis", "database", "rpc"])
@pytest.mark.slow
def test_the_projects_own_result_backend_holds_no_secret(rabbit, backend, start):
    site, url = (
        rabbit,
        {"database": f"db+sqlite:///{rabbit.folder}/jobs.db.results", "rpc": "rpc://"}.get(backend),
    )
    url = url or start(servers.Redis).url
    site.configure(result_backend=url, result_extended=True)
    site.worker()
    good, bad = dispatch(Act.s("job", data="hush")), dispatch(Once.s("job", "raise", data="hush"))
    assert good.get(timeout=30) == "hush"
    with pytest.raises(ValueError, match="hush"):
        bad.get(timeout=30)
    if backend != "rpc":
        joined = dispatch(chord([echo.s("hush"), Act.s("member", data="hush")], echo.s()))
        assert joined.get(timeout=30) == ["hush"] * 2
        dispatch(chord([echo.s("hush"), Act.s("waits", "wait:never")], echo.s()))
        site.started("waits")
        assert (site.app.AsyncResult(bad.id).kwargs, "hush" in bad.traceback) == (
            {"data": "hush"},
            True,
        )
    assert b"hush" not in site.stored_bytes() + (dump_redis(url, "") if backend == "redis" else b"")
