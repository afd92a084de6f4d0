"""Notes the moment at which a task has returned to Celery's tracer.

From then until its result is recorded, the tracer sends the task's callbacks and its chain's next
step. Celery has no hook for that moment, so the task's own function is wrapped.
"""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from celery.app import trace

from celery_jobs.execution.attempt import current_attempt
from celery_jobs.execution.forks import exit_process


def note_returns(task: Any) -> None:
    """Wrap whichever function of the task the tracer calls. A second call does nothing."""
    if vars(task).get("notes_returns"):
        return
    task.notes_returns = True
    if trace.task_has_custom(task, "__call__"):
        kind = type(task)
        kind.__call__ = _noting_return(task, kind.__call__)
    else:
        task.run = _noting_return(task, task.run)
        if task.__trace__:  # That tracer holds the function as it was.
            task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, app=task.app)


def _noting_return(task: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        attempt = current_attempt.get()
        if attempt is None or attempt.is_called or attempt.task is not task:
            return function(*args, **kwargs)
        attempt.is_called, attempt.children, pid = True, task.request.children, os.getpid()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if os.getpid() != pid:
                exit_process(error)
            raise
        if os.getpid() != pid:
            exit_process(None)
        attempt.is_ending, attempt.returned = True, result
        return result

    return call
