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
from celery_jobs.worker.request import Request, is_prepared, prepare

_CELERYS_FIELDS = {
    *usual_headers(""),
    *("task", "origin", "ignore_result", "args", "kwargs", "hostname"),
    *("properties", "reply_to", "correlation_id", "delivery_info"),
}


class InPlace:
    def __init__(self, hostname: str, consumer: Any = None) -> None:
        """`consumer` is Celery's, where there is a worker. It is the sender of `task_received`."""
        self._hostname, self._consumer = hostname, consumer
        #: Celery's event dispatcher, while task events are on.
        self.eventer: Any = None

    def is_announced(self, attempt: Attempt) -> bool:
        return self._follows_request(attempt) or bool(self._consumer and announce.has_receivers())

    def receive(self, attempt: Attempt) -> None:
        """Tell Celery's log, signal and events that a decoded attempt has arrived, once."""
        if attempt.celery_request is None and self.is_announced(attempt):
            attempt.celery_request = self.request_for(attempt)
            if self._consumer:
                announce.receipt(self._consumer, self.eventer, attempt.celery_request)

    def run(self, attempt: Attempt, after_running: Callable[[], None] | None = None) -> Report:
        """Run a decoded attempt, and finish it. `after_running` is called in between.

        A `SystemExit` or `KeyboardInterrupt` counts as the job's crash, and is raised again.
        """
        holder, escaped = attempt.holder, None
        assert holder
        try:
            self.receive(attempt)
        except Exception as error:
            refuse(attempt, error)
            return Report()
        request, attempt.celery_request = attempt.celery_request, None
        is_followed = request and self._follows_request(attempt)
        if is_followed:
            if request.revoked():
                return Report()
            request.on_accepted(os.getpid(), time.monotonic())
        else:
            holder.before_start(attempt)
            if not attempt.stop:
                holder.note_start(attempt)
        fields = request.request_dict if request else _fields_of(attempt)
        if attempt.is_job and fields.keys() <= _CELERYS_FIELDS:
            fields["headers"] = NO_HEADERS
        try:
            report = execute(attempt, fields)
        except BaseException as error:
            report, escaped = Report(crash=ExceptionInfo()), error
        if after_running:
            after_running()
        if is_followed or not report.traced or report.traced[0]:
            (request or self.request_for(attempt)).finish(report)
        else:  # A success, of which Celery's request would have nobody to tell.
            attempt.finish(report.outcomes)
        if isinstance(escaped, SystemExit | KeyboardInterrupt):
            raise escaped
        return report

    def _follows_request(self, attempt: Attempt) -> bool:
        """Whether anything depends on Celery's request being told of the start and the success.
        The request takes a fifth of a quick job's time, so it is made only to be used."""
        return bool(
            self.eventer
            or attempt.task.Request is not Request
            or attempt.record is None
            or "task" not in attempt.message.headers
        )

    def request_for(self, attempt: Attempt) -> Request:
        message = attempt.message
        if not is_prepared(attempt.task):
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
    return {
        **headers,
        "eta": attempt.eta,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {**message.delivery_info, "priority": properties.get("priority")},
    }
