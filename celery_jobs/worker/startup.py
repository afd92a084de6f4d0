"""What a worker checks as it starts."""

import logging
from contextlib import suppress
from typing import Any

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.job import Job
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import require_full

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 2.0
_POOLS_WITHOUT_LIMITS = (
    "celery.concurrency.solo",
    "celery.concurrency.thread",
    "celery.concurrency.eventlet",
)


def own_jobs(app: Any) -> list[Any]:
    return [task for task in app.tasks.values() if isinstance(task, Job) and not task.is_internal]


def check_storage(runtime: Runtime) -> bool:
    """Whether there is a storage to use. An app with only plain tasks works without one."""
    jobs = own_jobs(runtime.app)
    try:
        storage = runtime.lasting_storage
        with suppress(QueueUnavailable):  # The worker waits for it.
            storage.check()
            for task in jobs:
                if task.flow_rules:
                    require_full(storage, f"{task.name}'s {task.flow_rules.features}")
                    runtime.flow_salt  # noqa: B018  (so that a new key can open it from now on)
    except ConfigurationError as error:
        if jobs or runtime.broker is Broker.STORAGE or runtime.settings.database_url:
            raise
        logger.warning("Failed tasks will not be kept. %s", error)
        return False
    return True


def warn_of_storage(runtime: Runtime, consumer: Any) -> None:
    """Log what `doctor` would say of the storage: now, or once the storage answers."""
    with suppress(ConfigurationError):  # `check_storage` has reported it.
        storage = runtime.lasting_storage
        if not (consumer.fetcher and consumer.fetcher.claims.health.is_down):
            with suppress(QueueUnavailable):
                for warning in storage.warnings():
                    logger.warning("%s", warning)
                return
        consumer.timer.call_after(RECHECK_SECONDS, warn_of_storage, (runtime, consumer))


def add_to_banner(runtime: Runtime, banner: str) -> str:
    """Beside a stock broker, Celery's banner would not say where the jobs are."""
    with suppress(ConfigurationError):
        if (path := runtime.storage_file) and str(path) not in banner:
            return f"{banner}[jobs]\n  . storage: {path}\n"
    return banner


def warn_of_limits(app: Any, pool: Any) -> None:
    names = [task.name for task in own_jobs(app) if task.timeout and not task.is_async]
    if names and type(pool).__module__ in _POOLS_WITHOUT_LIMITS:
        logger.warning(
            "This pool cannot enforce the timeout of %s; use the prefork pool or celery_jobs:Pool",
            ", ".join(sorted(names)),
        )
