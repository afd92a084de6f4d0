"""Makes Celery's `current_task` follow a job into its coroutine, its subtasks and their threads.

Celery keeps a stack of tasks for each thread or greenlet. While an attempt runs, that stack goes by
a key of the attempt's, which all code that shares its context can find.
"""

from celery._state import _task_stack
from celery.utils.threads import get_ident

from celery_jobs.execution.attempt import current_attempt


def current_key() -> object:
    attempt = current_attempt.get()
    return (attempt and attempt.stack_key) or get_ident()


def follow_attempts() -> None:
    _task_stack.__ident_func__ = current_key
