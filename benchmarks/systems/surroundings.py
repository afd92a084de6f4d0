"""What projects have around Celery. It is set up alike with this library and without it."""

import os

from celery import signals

from benchmarks.work import SETUP

SIGNALS = ("before_task_publish", "task_received", "task_prerun", "task_postrun")


def receiver(**_):
    pass


def everyday():
    for name in SIGNALS:
        getattr(signals, name).connect(receiver)


def django():
    """Celery's fix-up then looks after the database's connections around each task."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.systems.django_settings"


def sentry():
    """It traces a tenth of the jobs, and sends nothing."""
    import sentry_sdk
    from sentry_sdk.transport import Transport

    class Nowhere(Transport):
        def capture_envelope(self, envelope):
            envelope.serialize()

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere, traces_sample_rate=0.1)


def opentelemetry():
    """It traces every job, and sends nothing."""
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Nowhere(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Nowhere()))
    CeleryInstrumentor().instrument(tracer_provider=provider)


def set_up():
    for name in SETUP.get("around", ()):
        globals()[name]()
