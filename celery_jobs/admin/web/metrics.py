"""Prometheus metrics. They are the whole fleet's, so one scrape target is enough."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from celery_jobs.admin import overview
from celery_jobs.admin.selection import STATES
from celery_jobs.runtime import Runtime

CONTENT_TYPE = CONTENT_TYPE_LATEST
_GAUGES = {
    "oldest_seconds": "How long the oldest due job has waited.",
    "workers": "Workers that serve the queue.",
    "paused": "1 while the queue is paused.",
}
_COUNTERS = {
    "completed": "Jobs that completed.",
    "retried": "Attempts that failed and were retried.",
    "failed": "Jobs that failed for good.",
    "claimed": "Times that a worker claimed a job.",
    "waited_seconds": "Time that claimed jobs had been due for.",
}


class _Collector:
    def __init__(self, runtime: Runtime) -> None:
        self._queues, self._totals = overview.queues(runtime), overview.totals(runtime)

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("celery_jobs_jobs", "Stored jobs.", labels=["queue", "state"])
        for row in self._queues:
            for state in (*STATES, "failed"):
                jobs.add_metric([row["queue"], state], row[state])
        yield jobs
        for name, text in _GAUGES.items():
            gauge = GaugeMetricFamily(f"celery_jobs_{name}", text, labels=["queue"])
            for row in self._queues:
                gauge.add_metric([row["queue"]], row[name] or 0)
            yield gauge
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"celery_jobs_{name}", text, labels=["queue"])
            for queue in sorted({*self._totals, *(row["queue"] for row in self._queues)}):
                counter.add_metric([queue], self._totals.get(queue, {}).get(name, 0))
            yield counter


def render(runtime: Runtime) -> bytes:
    return generate_latest(_Collector(runtime))
