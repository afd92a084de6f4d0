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
#: For each job name. Each has its figures, with their quantiles.
_BY_NAME = {
    "attempts": ("Attempts that ended", {"attempts": ""}),
    "failure_ratio": ("The share of attempts that failed", {"failure_rate": ""}),
    "run_seconds": ("How long attempts ran", {"run_median": "0.5", "run_p95": "0.95"}),
    "wait_seconds": ("How long they had been due", {"wait_median": "0.5", "wait_p95": "0.95"}),
}


class _Collector:
    def __init__(self, runtime: Runtime) -> None:
        self._queues, self._totals = overview.queues(runtime), overview.totals(runtime)
        _, self._names = overview.by_name(runtime, 1)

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
        yield from self._by_name()

    def _by_name(self) -> Iterator[Metric]:
        for name, (text, figures) in _BY_NAME.items():
            labels = ["name", "quantile"] if len(figures) > 1 else ["name"]
            gauge = GaugeMetricFamily(
                f"celery_jobs_recent_{name}", f"{text}, in this hour and the last.", labels=labels
            )
            for row in self._names:
                for figure, quantile in figures.items():
                    if row[figure] is not None:
                        gauge.add_metric([row["name"], quantile][: len(labels)], row[figure])
            yield gauge


def render(runtime: Runtime) -> bytes:
    return generate_latest(_Collector(runtime))
