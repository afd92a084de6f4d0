"""Picks the fast pool where the user has chosen none, and it can do all that the app needs."""

from collections.abc import Iterator
from typing import Any

import billiard
import click
from celery.concurrency import prefork
from celery.utils.sysinfo import cpu_budget, is_auto_concurrency
from celery.worker.request import Request as CeleryRequest
from click.core import ParameterSource
from kombu.utils.imports import symbol_by_name

from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import Broker, Runtime, spellings
from celery_jobs.storage import FullStorage
from celery_jobs.worker.pool.pool import Pool, rate_limited
from celery_jobs.worker.request import Request

NAME = "celery_jobs:Pool"
DEFAULT_STRATEGY = "celery.worker.strategy:default"


def choose(worker: Any, runtime: Runtime) -> str | None:
    """Set the worker's pool, and return what its banner should say of it."""
    if issubclass(worker.pool_cls, Pool) and _is_named_on_command_line():
        worker.pool_cls = prefork.TaskPool  # Celery lets the setting replace `-P prefork`.
    elif issubclass(worker.pool_cls, Pool):
        if obstacle := next(_obstacles(worker, runtime), None):
            raise ConfigurationError(f"{NAME} cannot work with {obstacle}; use the prefork pool")
        if is_auto_concurrency(
            worker.app.either("worker_concurrency", worker.options.get("concurrency"))
        ):
            worker.concurrency = cpu_budget(use_cgroup_quota=True).count
        return NAME
    elif runtime.broker is Broker.STORAGE and not _is_chosen(worker):
        if obstacle := next(_obstacles(worker, runtime), None) or _own_handover(worker.app):
            return f"prefork, as {NAME} cannot work with {obstacle}"
        worker.pool_cls = Pool
        return f"{NAME} (-P prefork picks Celery's own)"
    return None


def _is_named_on_command_line() -> bool:
    command = click.get_current_context(silent=True)
    source = command and command.get_parameter_source("pool")
    return source not in (None, ParameterSource.DEFAULT)


def _is_chosen(worker: Any) -> bool:
    """Celery's command and its settings both say "prefork" when the user has said nothing."""
    conf, command = worker.app.conf, click.get_current_context(silent=True)
    if command and "pool" in command.params:
        is_passed = _is_named_on_command_line()
    else:
        is_passed = bool(worker.options.get("pool") or worker.options.get("pool_cls"))
    names = {*spellings(conf, "worker_pool"), "CELERYD_POOL"}
    is_set = any(layer.get(name) for layer in conf.maps[:-1] for name in names)
    return is_passed or is_set or worker.pool_cls is not prefork.TaskPool


def _obstacles(worker: Any, runtime: Runtime) -> Iterator[str]:
    app = worker.app
    if runtime.broker is not Broker.STORAGE:
        yield "a stock broker, as its children claim straight from the storage"
    if not isinstance(runtime.lasting_storage, FullStorage):
        yield "a storage that has only the core interface"
    if "spawn" in (worker.pool_start_method, billiard.get_start_method()):
        yield "the spawn start method, which is the default on macOS and Windows"
    if not worker.use_eventloop:
        yield "gevent or eventlet, which take the place of Celery's event loop"
    if names := [task.name for task in app.tasks.values() if task.Strategy != DEFAULT_STRATEGY]:
        yield f"the Strategy of {', '.join(names)}"
    if not worker.disable_rate_limits and (names := rate_limited(app)):
        yield (
            "task_default_rate_limit"
            if app.conf.task_default_rate_limit
            else f"the rate_limit of {', '.join(names)}"
        )
    queues = app.amqp.queues.consume_from.values()
    if fanouts := [
        q for q in queues if q.exchange and q.exchange.type == "fanout" and q.auto_delete
    ]:
        yield f"the broadcast queue {', '.join(q.alias or q.name for q in fanouts)}"


def _own_handover(app: Any) -> str | None:
    """Name a task that overrides `execute_using_pool`, which the fast pool never calls."""
    usual = (CeleryRequest.execute_using_pool, Request.execute_using_pool)
    for task in app.tasks.values():
        if symbol_by_name(task.Request).execute_using_pool not in usual:
            return f"the execute_using_pool of {task.name}'s Request"
    return None
