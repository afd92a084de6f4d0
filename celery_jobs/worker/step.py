"""The bootstep that gives a worker this library's consumer."""

from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool
from kombu.utils.imports import symbol_by_name

from celery_jobs.backend import FailedJobBackend
from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import current_app, find_runtime, runtime_of
from celery_jobs.worker import prefork, request, startup
from celery_jobs.worker.consumer import Consumer
from celery_jobs.worker.pool import choice
from celery_jobs.worker.pool.pool import Pool


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _prepare_child(**_: Any) -> None:
    """A pool's children start before the consumer does, and may share no memory with it."""
    if runtime := find_runtime(current_app()):
        for task in runtime.tasks.values():
            request.prepare(task, runtime)


@signals.worker_ready.connect  # type: ignore[untyped-decorator]
def _warn_of_storage(sender: Any, **_: Any) -> None:
    if isinstance(sender, Consumer):
        startup.warn_of_storage(sender.runtime, sender)


def _soft_shutdown(worker: Any) -> None:
    """While the main process waits, the fast pool's children would go on claiming."""
    worker.pool.close()
    type(worker).wait_for_soft_shutdown(worker)


class JobsStep(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        runtime = runtime_of(worker.app)
        runtime.settings  # noqa: B018  (a bad setting stops the worker here, not at its first job)
        if not isinstance(worker.app.backend, FailedJobBackend):
            raise ConfigurationError(
                "app.backend_cls was replaced after install(app); call install(app) last"
            )
        for task in runtime.tasks.values():  # Before the pool forks, and builds its tracers.
            request.prepare(task, runtime)
        pool = choice.choose(worker, runtime)
        if issubclass(worker.pool_cls, TaskPool):
            worker.pool_cls = prefork.extended(worker.pool_cls)
        if issubclass(worker.pool_cls, Pool):
            worker.wait_for_soft_shutdown = partial(_soft_shutdown, worker)
        if banner := getattr(worker, "startup_info", None):  # An embedded worker has none.
            worker.startup_info = lambda *args, **kwargs: startup.add_to_banner(
                runtime, pool, banner(*args, **kwargs)
            )
        # Steps are made before the consumer is, and this keeps a project's own worker_consumer.
        base = symbol_by_name(worker.consumer_cls)
        worker.consumer_cls = type(base.__name__, (Consumer, base), {})
