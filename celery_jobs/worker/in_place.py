"""Runs an attempt on the calling thread, for the fast pool, `process()` and the runner."""

import os
import time
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.worker.strategy import hybrid_to_proto2

from celery_jobs.execution.attempt import Attempt
from celery_jobs.execution.decode import refuse
from celery_jobs.execution.executor import Report, execute
from celery_jobs.execution.request_stack import NO_HEADERS
from celery_jobs.message import usual_headers
from celery_jobs.worker import announce
from celery_jobs.worker.request import Request, prepare

_CELERYS_HEADERS = {*usual_headers(""), "task", "origin", "ignore_result"}


class InPlace:
    def __init__(self, hostname: str, consumer: Any = None) -> None:
        """`consumer` is Celery's, where there is a worker. It is the sender of `task_received`."""
        self._hostname, self._consumer = hostname, consumer
        #: Celery's event dispatcher, while task events are on.
        self.eventer: Any = None

    def run(self, attempt: Attempt, after_running: Callable[[], None] | None = None) -> Report:
        """Run a decoded attempt, and finish it. `after_running` is called in between.

        A `SystemExit` or `KeyboardInterrupt` counts as the job's crash, and is raised again.
        """
        holder, request, escaped = attempt.holder, None, None
        assert holder
        holder.before_start(attempt)
        if self._needs_request(attempt):
            try:
                request = self.request_for(attempt)
            except Exception as error:
                refuse(attempt, error)
                return Report()
            if self._consumer:
                announce.receipt(self._consumer, self.eventer, request)
            if request.revoked():
                return Report()
            request.on_accepted(os.getpid(), time.monotonic())
        elif not attempt.stop:
            holder.note_start(attempt)
        try:
            report = execute(attempt, request.request_dict if request else _fields_of(attempt))
        except BaseException as error:
            report, escaped = Report(crash=ExceptionInfo()), error
        if after_running:
            after_running()
        if request or not report.traced or report.traced[0]:
            (request or self.request_for(attempt)).finish(report)
        else:  # A success, of which Celery's request would have nobody to tell.
            attempt.finish(report.outcomes)
        if isinstance(escaped, SystemExit | KeyboardInterrupt):
            raise escaped
        return report

    def _needs_request(self, attempt: Attempt) -> bool:
        """Celery's request takes a fifth of a quick job's time, so it is made only to be used."""
        return bool(
            self.eventer
            or attempt.task.Request is not Request
            or attempt.record is None
            or "task" not in attempt.message.headers
            or (self._consumer and announce.has_receivers())
        )

    def request_for(self, attempt: Attempt) -> Request:
        message = attempt.message
        prepare(attempt.task, attempt.runtime)
        options = {"on_ack": message.ack_log_error, "on_reject": message.reject_log_error}
        if isinstance(message.payload, dict):  # Celery's protocol 1.
            converted = hybrid_to_proto2(message, message.payload)
            options |= zip(("body", "headers", "decoded", "utc"), converted, strict=True)
        message.attempt = attempt
        request: Request = attempt.task.Request(
            message,
            app=attempt.runtime.app,
            hostname=self._hostname,
            eventer=self.eventer,
            **options,
        )
        return request


def _fields_of(attempt: Attempt) -> dict[str, Any]:
    """What Celery's request would pass to the tracer."""
    message = attempt.message
    headers, properties = message.headers, message.properties
    fields = {
        **headers,
        "eta": attempt.eta,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {**message.delivery_info, "priority": properties.get("priority")},
    }
    if attempt.is_job and headers.keys() <= _CELERYS_HEADERS:
        fields["headers"] = NO_HEADERS
    return fields
